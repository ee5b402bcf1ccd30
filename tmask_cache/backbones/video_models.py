"""The video backbones of transformers, which encode a window of frames at once."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class VideoParts(NamedTuple):
    model: nn.Module
    """Only what gives the tokens: no predictor, decoder or classifier."""
    forward: Callable[[Tensor], Any]
    layers: nn.ModuleList
    norm: nn.Module


Load = Callable[..., Any]
"""Given the name of a class of transformers and the prefixes of the weights that are used, the loaded model."""


def _vjepa2(load: Load, config: Any, image_size: int) -> VideoParts:
    # Each block takes the grid of its rotary positions from this setting, and not from its input.
    config.crop_size = image_size
    encoder = load("VJEPA2Model", "encoder.").encoder
    for block in encoder.layer:
        for linear in (block.attention.query, block.attention.key):
            # The library computes the angles in the type of these products, and 16 bits are too few for that.
            linear.register_forward_hook(lambda module, given, output: output.float())
    return VideoParts(encoder, encoder, encoder.layer, encoder.layernorm)


def _videomae(load: Load, config: Any, image_size: int) -> VideoParts:
    if config.use_mean_pooling and "VideoMAEForVideoClassification" in (config.architectures or ()):
        whole = load("VideoMAEForVideoClassification", "videomae.", "fc_norm.")
        model, norm = whole.videomae, whole.fc_norm
    else:
        model = load("VideoMAEModel", "embeddings.", "encoder.", "layernorm.")
        norm = model.layernorm or nn.Identity()
    patchify = model.embeddings.patch_embeddings.projection
    native, side = config.image_size // config.patch_size, image_size // config.patch_size

    @functools.cache
    def positions(steps: int, device: torch.device) -> Tensor:
        return sinusoid_positions(steps, native, side, config.hidden_size).to(device)

    def forward(windows: Tensor) -> Any:
        # The library's own embedding takes only the size and length that the model was trained on.
        tokens = patchify(windows.transpose(1, 2))
        return model.encoder(tokens.flatten(2).mT + positions(tokens.shape[2], tokens.device))

    return VideoParts(nn.ModuleList([model, norm]), forward, model.encoder.layer, norm)


def sinusoid_positions(steps: int, native_side: int, side: int, dim: int) -> Tensor:
    """VideoMAE's [steps * side * side, dim]. It numbers the patches of a whole window in one sequence.

    Numbering another grid that way would move every row and step, so the native grid is resized instead.
    """
    numbers, channels = torch.arange(steps * native_side**2, dtype=torch.float64), torch.arange(dim).double()
    angles = numbers[:, None] / 10000 ** ((channels - channels % 2) / dim)
    table = torch.where(channels % 2 == 0, angles.sin(), angles.cos()).float()
    if side == native_side:
        return table
    grids = table.view(steps, native_side, native_side, dim).permute(0, 3, 1, 2)
    return F.interpolate(grids, (side, side), mode="bicubic").permute(0, 2, 3, 1).flatten(0, 2)


VIDEO_MODELS: dict[str, Callable[[Load, Any, int], VideoParts]] = {"vjepa2": _vjepa2, "videomae": _videomae}
"""By `model_type`."""
