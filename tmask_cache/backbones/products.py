"""A frozen linear layer, and attention, in the quickest form for each device and number type."""

import threading
from collections.abc import Callable, Hashable
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from tmask_cache.system.buffers import Buffers
from tmask_cache.system.hardware import has_bfloat16

Activation = Literal["none", "gelu", "gelu_tanh", "silu"]
Product = Callable[[Tensor], Tensor]

_ONEDNN_NAMES = {"none": ("none", ""), "gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh"), "silu": ("swish", "")}


def uses_onednn(dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cpu" and dtype == torch.bfloat16 and has_bfloat16(device)


def strassen_pays(dim: int, dtype: torch.dtype, device: torch.device) -> bool:
    """It trades products for sums, so it needs wide matrices and a processor whose products are slow."""
    slow = device.type == "cpu" and dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
    return slow and dim >= 768


def product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype, activation: Activation = "none") -> Product:
    """`activation(x @ weight.T + bias)` for `x` of this type, on the weight's device."""
    form = Packed if uses_onednn(dtype, weight.device) else Plain
    return form(weight.to(dtype), None if bias is None else bias.to(dtype), activation)


def _activate(x: Tensor, activation: Activation) -> Tensor:
    """In place."""
    if activation == "none":
        return x
    if activation == "silu":
        return F.silu(x, inplace=True)
    return torch.ops.aten.gelu_(x, approximate="tanh" if activation == "gelu_tanh" else "none")


class Plain:
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> None:
        self._weight, self._bias, self._activation = weight, bias, activation

    def __call__(self, x: Tensor) -> Tensor:
        return _activate(F.linear(x, self._weight, self._bias), self._activation)


class Packed:
    """oneDNN's product, on a weight that is laid out for it once, with the activation inside."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: Activation) -> None:
        self._weight, self._bias = torch.ops.mkldnn._reorder_linear_weight(weight, 1024), bias
        self._activation, self._algorithm = _ONEDNN_NAMES[activation]

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, self._activation, [], self._algorithm)


class ThreadBuffers(Buffers, threading.local):
    """Each thread's reused buffers. Fresh memory's page faults would cost all that `Strassen` gains."""

    def take(self, use: Hashable, *shape: int) -> Tensor:
        return self.get(use, torch.float32, *shape)


class Strassen:
    """Seven products of half the size in place of eight, in Winograd's form.

    Each even row shares its rounding errors with the next, so a frame must have an even number of rows.
    A result is overwritten by the thread's next product of the same shape and activation.
    """

    def __init__(self, weight: Tensor, bias: Tensor, activation: Activation, scratch: ThreadBuffers) -> None:
        (b11, b12), (b21, b22) = (half.chunk(2, dim=1) for half in weight.T.chunk(2))
        t1 = b12 - b11
        t2 = b22 - t1
        self._weights = b11, b21, b22, b21 - t2, t1, t2, b22 - b12
        left, right = bias.chunk(2)
        # The first product reaches all four quarters of the result, and the fifth reaches the right two.
        self._biases = left, right - left
        self._activation, self._scratch = activation, scratch

    def __call__(self, x: Tensor) -> Tensor:
        w1, w2, w3, w4, w5, w6, w7 = self._weights
        result = self._scratch.take((w1.shape, self._activation), *x.shape[:-1], 2 * w1.shape[1])
        a11, a12, a21, a22 = x.reshape(-1, 4, w1.shape[0]).unbind(1)
        c11, c12, c21, c22 = result.view(-1, 4, w1.shape[1]).unbind(1)
        torch.addmm(self._biases[0], a11, w1, out=c11)
        mixed = torch.add(a21, a22, out=self._scratch.take(w1.shape[0], *a21.shape))
        torch.addmm(self._biases[1], mixed, w5, out=c22)
        torch.addmm(c11, mixed.sub_(a11), w6, out=c21)
        c11.addmm_(a12, w2)
        torch.add(c21, c22, out=c12).addmm_(torch.sub(a12, mixed, out=mixed), w3)
        c22.add_(c21.addmm_(torch.sub(a11, a21, out=mixed), w7))
        c21.addmm_(a22, w4)
        return _activate(result, self._activation)


def attention_for(dtype: torch.dtype, device: torch.device) -> Callable[..., Tensor]:
    """Takes queries, keys and values [frames, heads, tokens, width], and `scale`."""
    # Without AMX, PyTorch's fused attention runs at under half the speed of two plain bfloat16 products.
    unfused = uses_onednn(dtype, device) and not torch.cpu._is_amx_tile_supported()
    return unfused_attention if unfused else F.scaled_dot_product_attention


def unfused_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    query = query * (scale or query.shape[-1] ** -0.5)
    # Scores are rounded to 8 bits here. Centring the keys leaves the softmax as it is and keeps them small.
    key = key - key.mean(-2, keepdim=True)
    # A frame at a time, so that the scores stay in the processor's cache.
    frames = [((q @ k.mT).softmax(-1) @ v).transpose(0, 1) for q, k, v in zip(query, key, value, strict=True)]
    return torch.stack(frames).transpose(1, 2)
