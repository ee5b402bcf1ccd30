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

from tmask_cache.backbones.products import Product, attention_for, product


class LowPrecision(TorchFunctionMode):
    """While active, linear layers and attention run in `dtype`. Sums with float32 tensors promote by themselves."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._unmasked_attention = attention_for(dtype, device)
        self._products: dict[Tensor, Product] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear:
            return self._linear(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:
            return self._attention(*(tensor.to(self._dtype) for tensor in args[:3]), *args[3:], **kwargs or {})
        if func is F.multi_head_attention_forward:
            # open_clip 3 uses it. It arrives as one call, and a mode does not see the products inside.
            with torch.autocast(self._device.type, self._dtype):
                return func(*args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        prepared = self._products.get(weight) or product(weight, bias, self._dtype)
        if isinstance(weight, nn.Parameter):
            self._products[weight] = prepared
        return prepared(input.to(self._dtype))

    def _attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **options: Any
    ) -> Tensor:
        if attn_mask is None and not args and not options.get("is_causal") and not options.get("enable_gqa"):
            return self._unmasked_attention(query, key, value, scale=options.get("scale"))
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(self._dtype)  # BEiT's position bias. CUDA's kernels want the queries' type.
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **options)
