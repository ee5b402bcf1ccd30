"""uint8 tokens: token = minimum + step * code, with a minimum and a step per frame and channel."""

import torch
from torch import Tensor

_BFLOAT16_SPACING = 2**-7
_SMALLEST_STEP = 2**-14


def quantise(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """float32 [frames, patches, dim] to codes of that shape and a float16 scale [frames, 2, dim].

    Minimum and step are moved outwards to numbers that both float16 and bfloat16 hold exactly,
    so training in bfloat16 rounds each token once.
    """
    low, high = tokens.amin(-2, keepdim=True), tokens.amax(-2, keepdim=True)
    low = (low - low.abs() * _BFLOAT16_SPACING).bfloat16().half()
    step = ((high - low) * ((1 + _BFLOAT16_SPACING) / 255)).clamp(min=_SMALLEST_STEP).bfloat16().half()
    codes = (tokens - low).div_(step).round_().clamp_(0, 255).to(torch.uint8)
    return codes, torch.cat([low, step], dim=-2)


def dequantise(stored: Tensor, scale: Tensor | None, out: Tensor | None = None) -> Tensor:
    """Stored tokens [..., patches, dim] as real numbers, in `out` or else in float32. float16 tokens have no scale."""
    tokens = stored.float() if out is None else out.copy_(stored)
    if scale is None:
        return tokens
    low, step = scale.to(tokens.dtype).split(1, dim=-2)
    return torch.addcmul(low, tokens, step, out=tokens)


def to_stored(summary: Tensor, patches: Tensor, storage: str) -> dict[str, Tensor]:
    """A backbone's CLS [frames, dim] and patch tokens [frames, patches, dim] as rows of the cache's arrays."""
    pooled = torch.stack([summary, patches.mean(1)], dim=1).half()
    if storage == "float16":
        return {"tokens": patches.half(), "pooled": pooled}
    codes, scale = quantise(patches)
    return {"tokens": codes, "scale": scale, "pooled": pooled}
