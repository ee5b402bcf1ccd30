"""uint8 tokens: token = minimum + step * code, with a minimum and a step per frame and channel."""

from collections.abc import Callable

import torch
from torch import Tensor

_BFLOAT16_SPACING = 2**-7
_SMALLEST_STEP = 2**-14


def _as_half(values: Tensor) -> Tensor:
    return values.bfloat16().half()


def quantise(tokens: Tensor, rounded: Callable[[Tensor], Tensor] = _as_half) -> tuple[Tensor, Tensor]:
    """float32 [frames, patches, dim] to codes of that shape and a float16 scale [frames, 2, dim].

    Minimum and step are moved outwards to numbers that both float16 and bfloat16 hold exactly,
    so training in bfloat16 rounds each token once.
    """
    low, high = tokens.amin(-2, keepdim=True), tokens.amax(-2, keepdim=True)
    low = rounded(low - low.abs() * _BFLOAT16_SPACING)
    step = rounded(((high - low) * ((1 + _BFLOAT16_SPACING) / 255)).clamp(min=_SMALLEST_STEP))
    codes = (tokens - low).div_(step).round_().clamp_(0, 255).to(torch.uint8)
    return codes, torch.cat([low, step], dim=-2)


def dequantise(stored: Tensor, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
    """Stored tokens [..., patches, dim] as real numbers, in `out` or else in float32. float16 tokens have no scale."""
    tokens = stored.float() if out is None else out.copy_(stored)
    if scale is None:
        return tokens
    low, step = scale.to(tokens.dtype).split(1, dim=-2)
    return torch.addcmul(low, tokens, step, out=tokens)


def as_stored(patches: Tensor, storage: str) -> Tensor:
    """float32 tokens as they come back from a cache. It uses no 16-bit type, which ONNX runtimes drop or lack."""
    if storage == "float16":
        return _to_bits(patches, 11)
    return dequantise(*quantise(patches, lambda values: _to_bits(values, 8)))


def _to_bits(values: Tensor, bits: int) -> Tensor:
    """Rounded to this many significant bits."""
    spacing = 2 ** (values.abs().clamp(min=_SMALLEST_STEP).log2().floor() + 1 - bits)
    return (values / spacing).round() * spacing


def to_stored(summary: Tensor, patches: Tensor, storage: str) -> dict[str, Tensor]:
    """A backbone's CLS [frames, dim] and patch tokens [frames, patches, dim] as rows of the cache's arrays."""
    pooled = torch.stack([summary, patches.mean(1)], dim=1).half()
    if storage == "float16":
        return {"tokens": patches.half(), "pooled": pooled}
    codes, scale = quantise(patches)
    return {"tokens": codes, "scale": scale, "pooled": pooled}
