"""Each method at a size that runs in a moment."""

import json

import torch
from safetensors.torch import save_file

from tests.backbones.tiny import MEAN, STD, scrambled

CLASSES = ["moving_left", "MovingRight", "sit-down"]


def tiny_clip(folder, size=32, patch=8, text_width=16):
    """With a text side that CLIP's tokeniser fits."""
    import open_clip

    vision = {"image_size": size, "patch_size": patch, "width": 32, "head_width": 16, "layers": 3}
    text = {"width": text_width, "heads": 2, "layers": 2}
    config = {"embed_dim": 16, "quick_gelu": True, "vision_cfg": vision, "text_cfg": text}
    model = scrambled(open_clip.CLIP(**config))
    for part in model.modules():
        if isinstance(part, torch.nn.LayerNorm):  # Else little of the pixels would reach the CLS token.
            part.weight.data.mul_(0.3).add_(1.5)
            part.bias.data.mul_(0.3)
    model.logit_scale.data.fill_(2.5)
    described = {"model_cfg": config, "preprocess_cfg": {"mean": MEAN, "std": STD}}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps(described))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return model.requires_grad_(False)


def clips(count, frames=4, size=32, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, frames, size, size, 3), generator=random, dtype=torch.uint8)


def images(pixels, mean=MEAN, std=STD):
    """Every frame, as an image model takes it."""
    return ((pixels / 255 - torch.tensor(mean)) / torch.tensor(std)).flatten(0, 1).permute(0, 3, 1, 2)


def stirred(network):
    """Adapters start at zero, which would hide most faults."""
    random = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=random), alpha=0.1)
    return network
