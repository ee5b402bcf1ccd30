"""torchvision's attention in shifted 3D windows, through the fused kernels and with one copy each way."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tmask_cache.finetune.networks.base import for_products
from tmask_cache.finetune.networks.frozen import Frozen

_APART = -100.0


class WindowAttention(Frozen):
    """Takes over the weights of a `ShiftedWindowAttention3d`, for one grid of steps, rows and columns."""

    order: Tensor
    """The padded grid's tokens, by their place in a window and then by window."""
    places: Tensor
    """Where each token of the grid is in `order`."""
    offsets: Tensor
    """[window, window]: rows of the table of biases."""
    regions: Tensor | None
    """[windows, window]: which axes each token was shifted round the edge of. Only like tokens see each other."""

    def __init__(self, plain: Any, grid: Sequence[int]) -> None:
        super().__init__()
        self.qkv, self.proj, self._heads = plain.qkv, plain.proj, plain.num_heads
        self.relative_position_bias_table = plain.relative_position_bias_table
        spans = [min(length, span) for length, span in zip(grid, plain.window_size, strict=True)]
        shifts = [shift * (length > span) for length, span, shift in zip(grid, spans, plain.shift_size, strict=True)]
        counts = [-(-length // span) for length, span in zip(grid, spans, strict=True)]
        padded = [count * span for count, span in zip(counts, spans, strict=True)]
        self._padding = [0, 0, *(end for axis in (2, 1, 0) for end in (0, padded[axis] - grid[axis]))]
        self._window = math.prod(spans)

        def windowed(values: Tensor) -> Tensor:
            split = [size for pair in zip(counts, spans, strict=True) for size in pair]
            rolled = values.roll([-shift for shift in shifts], (0, 1, 2))
            return rolled.reshape(split).permute(1, 3, 5, 0, 2, 4).reshape(self._window, -1)

        steps, rows, columns = (torch.arange(length) < shift for length, shift in zip(padded, shifts, strict=True))
        order = windowed(torch.arange(math.prod(padded)).view(padded)).flatten()
        self.hold(
            order=order,
            places=order.argsort().view(padded)[: grid[0], : grid[1], : grid[2]].flatten(),
            offsets=plain.relative_position_index[: self._window, : self._window],
            regions=windowed(4 * steps[:, None, None] + 2 * rows[:, None] + columns).T if any(shifts) else None,
        )

    def forward(self, stream: Tensor) -> Tensor:
        """[clips, steps, rows, columns, dim]. Windows count as further heads, so all clips share one bias."""
        tokens, dim = for_products(stream), stream.shape[-1]
        tokens = F.pad(tokens, self._padding) if any(self._padding) else tokens
        tokens = tokens.flatten(1, 3).index_select(1, self.order)
        # With each head's query, key and value side by side, windows and heads make one axis without a copy.
        by_head = (p.unflatten(0, (3, self._heads, -1)).transpose(0, 1).flatten(0, 2) for p in self.qkv.parameters())
        qkv = F.linear(tokens, *by_head).view(tokens.shape[0], self._window, -1, 3, dim // self._heads)
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(3))
        attended = F.scaled_dot_product_attention(query, key, value, self._bias(qkv.dtype))
        projected = self.proj(attended.transpose(1, 2).reshape(tokens.shape))
        return projected.index_select(1, self.places).view(stream.shape)

    def _bias(self, dtype: torch.dtype) -> Tensor:
        """[1, windows * heads, window, window]."""
        bias = self.relative_position_bias_table.T[:, self.offsets].to(dtype, memory_format=torch.contiguous_format)
        if self.regions is None:
            return bias.repeat(1, len(self.order) // self._window, 1, 1)
        apart = self.regions[:, None, :, None] != self.regions[:, None, None, :]
        return torch.add(bias, apart, alpha=_APART).flatten(0, 1)[None]
