"""Tiny models of many families with random weights, saved as their libraries save them."""

import json

import torch
from safetensors.torch import save_file

from tmask_cache.backbones.catalogue import load_backbone
from tmask_cache.cache.settings import Encoding
from tmask_cache.extract.encoder import Encoder

CPU, SIZE = torch.device("cpu"), 32
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.25, 0.3]
TEXT = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
VISION = TEXT | {"image_size": SIZE, "patch_size": 8}
DECODER = {f"decoder_{name}": value for name, value in TEXT.items()}


def scrambled(model):
    """Fresh models have norms of 1 and biases of 0, which would hide a part that is skipped or swapped."""
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            spread = 0.6 if parameter.ndim < 2 else 0.5 / max(1, parameter.shape[1:].numel()) ** 0.5
            parameter.normal_(0, spread, generator=random)
    return model.eval()


def from_transformers(folder, class_name, **settings):
    import transformers

    kind = getattr(transformers, class_name)
    if "vision_config" in kind.config_class.sub_configs:
        text = TEXT | {"vocab_size": 8}
        model = kind(kind.config_class(text_config=text, vision_config=VISION | settings))
    else:
        model = kind(kind.config_class(**VISION | settings))
    scrambled(model).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return model


def vjepa2(folder, **settings):
    predictor = {"pred_hidden_size": 32, "pred_num_attention_heads": 2, "pred_num_hidden_layers": 1}
    model = from_transformers(folder, "VJEPA2Model", **{"crop_size": SIZE, "mlp_ratio": 1} | predictor | settings)
    with torch.no_grad():  # Positions count only where attention is sharp.
        for name, weight in model.named_parameters():
            weight *= 5 if name.endswith(("query.weight", "key.weight", "value.weight")) else 1
    model.save_pretrained(folder)
    return model


def from_open_clip(folder, quick_gelu=False, **settings):
    import open_clip

    vision = {"image_size": SIZE, "patch_size": 8, "width": 32, "head_width": 16, "layers": 3} | settings
    text = {"vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    config = {"embed_dim": 8, "quick_gelu": quick_gelu, "vision_cfg": vision, "text_cfg": text}
    model = scrambled(open_clip.CLIP(**config))
    described = {"model_cfg": config, "preprocess_cfg": {"mean": MEAN, "std": STD}}
    (folder / "open_clip_config.json").write_text(json.dumps(described))
    save_file(model.state_dict(), folder / "open_clip_model.safetensors")
    return model.visual


def pixels(frames, size=SIZE, seed=0):
    return torch.randint(256, (frames, size, size, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)


def normalised(pixels):
    return ((pixels / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(0, 3, 1, 2)


def encoder_of(folder, layers=(None,), precision="float32", size=SIZE, device=CPU):
    backbone = load_backbone(str(folder), size)
    encodings = (Encoding(layer=layer, precision=precision, image_size=size, storage="float16") for layer in layers)
    return Encoder(backbone, [backbone.identity(encoding) for encoding in encodings], device)


def patches(encoder, pixels):
    """For each layer."""
    return [torch.from_numpy(rows["tokens"]).float() for rows in encoder.start_all(pixels)()]


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()
