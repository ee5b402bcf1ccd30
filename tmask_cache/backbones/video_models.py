"""The video backbones of transformers, which encode a window of frames at once."""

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
    rotate = _tabled(encoder.layer[0].attention.apply_rotary_embeddings)
    for block in encoder.layer:
        block.attention.apply_rotary_embeddings = rotate
    return VideoParts(encoder, encoder, encoder.layer, encoder.layernorm)


def _tabled(rotate: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Any], Tensor]:
    """The library's rotation in two steps, from a float32 table.

    The library takes some thirty, and computes the angles anew in the queries' type, which may have 16 bits. It is
    linear in each pair of channels, so what it makes of (1, 0) and (0, 1) says all.
    """
    tables: dict[object, Tensor] = {}

    def tabled(heads: Tensor, positions: Any) -> Tensor:
        tokens, width = heads.shape[-2:]

        def table() -> Tensor:
            units = torch.eye(2, device=heads.device).repeat(1, width // 2)[:, None, None].expand(2, 1, tokens, width)
            return rotate(units, positions).unflatten(-1, (-1, 2))

        (first, second), pairs = _kept(tables, (tokens, heads.device), table), heads.unflatten(-1, (-1, 2))
        return torch.addcmul(pairs[..., :1] * first, pairs[..., 1:], second).flatten(-2)

    return tabled


def _kept(tables: dict[object, Tensor], key: object, make: Callable[[], Tensor]) -> Tensor:
    """Made once. While the model is traced for export its tensors hold no values, and must not be kept."""
    if torch.compiler.is_compiling():
        return make()
    if key not in tables:
        tables[key] = make()
    return tables[key]


def _videomae(load: Load, config: Any, image_size: int) -> VideoParts:
    if config.use_mean_pooling and "VideoMAEForVideoClassification" in (config.architectures or ()):
        whole = load("VideoMAEForVideoClassification", "videomae.", "fc_norm.")
        model, norm = whole.videomae, whole.fc_norm
    else:
        model = load("VideoMAEModel", "embeddings.", "encoder.", "layernorm.")
        norm = model.layernorm or nn.Identity()
    patchify, dim = model.embeddings.patch_embeddings.projection, config.hidden_size
    native, side = config.image_size // config.patch_size, image_size // config.patch_size
    tables: dict[object, Tensor] = {}

    def forward(windows: Tensor) -> Any:
        # The library's own embedding takes only the size and length that the model was trained on.
        tokens = patchify(windows.transpose(1, 2))
        steps, device = tokens.shape[2], tokens.device
        table = _kept(tables, (steps, device), lambda: sinusoid_positions(steps, native, side, dim).to(device))
        return model.encoder(tokens.flatten(2).mT + table)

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
