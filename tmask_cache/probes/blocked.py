"""Attention on a CPU, a block of scores at a time, so that the attention matrix is never held.

All tensors are one clip's [heads, tokens, width], and the queries are already scaled.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

# A block of scores that stays in the processor's cache.
_BLOCK_BYTES = 2**21


def key_weights(queries: Tensor, keys: Tensor) -> Tensor:
    """softmax(queries @ keys.mT).mean(1): how much attention each key gets on average, float32 [heads, keys]."""
    return _KeyWeights.apply(queries.contiguous(), keys.contiguous())


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """softmax(queries @ keys.mT) @ values. In bfloat16 without AMX this is twice as fast as PyTorch's fused kernel."""
    return _Attention.apply(queries.contiguous(), keys.contiguous(), values.contiguous())


def _blocks(queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some heads, some rows, and that block of the attention matrix."""
    count = queries.shape[1]
    height = max(16, _BLOCK_BYTES // keys.element_size() // keys.shape[1] // 16 * 16)
    together = max(1, height // count)
    for head in range(0, len(queries), together):
        for row in range(0, count, height):
            heads, rows = slice(head, head + together), slice(row, row + height)
            yield heads, rows, torch.bmm(queries[heads, rows], keys[heads].mT).softmax(-1)


class _ScoreGradients:
    """Carries each block's gradient through its softmax to the queries and keys."""

    def __init__(self, queries: Tensor, keys: Tensor) -> None:
        self._queries, self._keys = queries, keys
        self._to_queries, self._to_keys = torch.empty_like(queries), torch.zeros(keys.shape, device=keys.device)

    def add(self, heads: slice, rows: slice, block: Tensor, gradient: Tensor) -> None:
        to_scores = torch._softmax_backward_data(gradient, block, -1, block.dtype)
        self._to_queries[heads, rows] = torch.bmm(to_scores, self._keys[heads])
        self._to_keys[heads] += torch.bmm(to_scores.mT, self._queries[heads, rows])

    def totals(self) -> tuple[Tensor, Tensor]:
        return self._to_queries, self._to_keys.to(self._keys.dtype)


class _KeyWeights(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor) -> Tensor:
        context.save_for_backward(queries, keys)
        total = torch.zeros(keys.shape[:2], device=keys.device)
        for heads, _, block in _blocks(queries, keys):
            total[heads] += block.sum(1)
        return total / queries.shape[1]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = context.saved_tensors
        # Every row of the attention matrix receives this same gradient. A softmax ignores its mean.
        shared = ((gradient - gradient.mean(-1, keepdim=True)) / queries.shape[1]).to(keys.dtype)[:, None]
        gradients, repeated = _ScoreGradients(queries, keys), shared
        for heads, rows, block in _blocks(queries, keys):
            if rows.start == 0:
                repeated = shared[heads].expand_as(block).contiguous()
            gradients.add(heads, rows, block, repeated[:, : block.shape[1]])
        return gradients.totals()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        context.save_for_backward(queries, keys, values)
        attended = torch.empty_like(queries)
        for heads, rows, block in _blocks(queries, keys):
            attended[heads, rows] = torch.bmm(block, values[heads])
        return attended

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = context.saved_tensors
        gradient = gradient.contiguous()
        gradients, to_values = _ScoreGradients(queries, keys), torch.zeros(values.shape, device=values.device)
        for heads, rows, block in _blocks(queries, keys):
            to_values[heads] += torch.bmm(block.mT, gradient[heads, rows])
            gradients.add(heads, rows, block, torch.bmm(gradient[heads, rows], values[heads].mT))
        return *gradients.totals(), to_values.to(values.dtype)
