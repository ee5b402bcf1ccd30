"""Any library's vision transformer with 16-bit matrix products and a float32 residual stream.

Autocast would do for DINOv2, but it converts the weights on every call, and with open_clip it turns the residual
stream to 16 bits too, which costs accuracy.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from tmask_cache.system.hardware import has_bfloat16


class LowPrecision(TorchFunctionMode):
    """While active, linear layers and attention run in `dtype`. Sums with float32 tensors promote by themselves."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._onednn = device.type == "cpu" and dtype == torch.bfloat16 and has_bfloat16(device)
        # Without AMX, PyTorch's fused attention runs at under half the speed of two plain bfloat16 products.
        self._unfused = self._onednn and not torch.cpu._is_amx_tile_supported()
        self._weights: dict[Tensor, tuple[Tensor, Tensor | None]] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear:
            return self._linear(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:
            return self._attention(*(tensor.to(self._dtype) for tensor in args[:3]), *args[3:], **kwargs or {})
        return func(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        prepared = self._weights.get(weight)
        if prepared is None:
            low = weight.to(self._dtype)
            packed = torch.ops.mkldnn._reorder_linear_weight(low, 1024) if self._onednn else low
            prepared = packed, None if bias is None else bias.to(self._dtype)
            if isinstance(weight, nn.Parameter):
                self._weights[weight] = prepared
        if self._onednn:
            return torch.ops.mkldnn._linear_pointwise(input.to(self._dtype), *prepared, "none", [], "")
        return F.linear(input.to(self._dtype), *prepared)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
        plain = not args and options.get("attn_mask") is None and not options.get("is_causal")
        if not (self._unfused and plain):
            return F.scaled_dot_product_attention(query, key, value, *args, **options)
        query = query * (options.get("scale") or query.shape[-1] ** -0.5)
        # Scores are rounded to 8 bits here. Centring the keys leaves the softmax as it is and keeps them small.
        key = key - key.mean(-2, keepdim=True)
        # A frame at a time, so that the scores stay in the processor's cache.
        frames = [((q @ k.mT).softmax(-1) @ v).transpose(0, 1) for q, k, v in zip(query, key, value, strict=True)]
        return torch.stack(frames).transpose(1, 2)
