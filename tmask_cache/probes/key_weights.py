"""How much attention each key gets on average over the queries, without ever holding the attention matrix."""

from typing import Any

import torch
from torch import Tensor

# A block of scores that stays in the processor's cache.
_SCORES_AT_ONCE = 2**20


def key_weights(queries: Tensor, keys: Tensor) -> Tensor:
    """softmax(queries @ keys.mT).mean(queries): [heads, n, width] and [heads, m, width] to float32 [heads, m]."""
    return _KeyWeights.apply(queries.contiguous(), keys.contiguous())


def _blocks(queries: Tensor, keys: Tensor) -> list[tuple[slice, slice]]:
    heads, count, _ = queries.shape
    rows = max(16, _SCORES_AT_ONCE // keys.shape[1] // 16 * 16)
    together = max(1, rows // count)
    return [
        (slice(head, head + together), slice(row, row + rows))
        for head in range(0, heads, together)
        for row in range(0, count, rows)
    ]


class _KeyWeights(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor) -> Tensor:
        context.save_for_backward(queries, keys)
        total = torch.zeros(keys.shape[:2], device=keys.device)
        for heads, rows in _blocks(queries, keys):
            total[heads] += torch.bmm(queries[heads, rows], keys[heads].mT).softmax(-1).sum(1)
        return total / queries.shape[1]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = context.saved_tensors
        # Every row of the attention matrix receives this same gradient. A softmax ignores its mean.
        shared = ((gradient - gradient.mean(-1, keepdim=True)) / queries.shape[1]).to(keys.dtype)[:, None]
        to_queries, to_keys = torch.empty_like(queries), torch.zeros(keys.shape, device=keys.device)
        repeated = shared
        for heads, rows in _blocks(queries, keys):
            attention = torch.bmm(queries[heads, rows], keys[heads].mT).softmax(-1)
            if rows.start == 0:
                repeated = shared[heads].expand_as(attention).contiguous()
            to_scores = torch._softmax_backward_data(repeated[:, : attention.shape[1]], attention, -1, keys.dtype)
            to_queries[heads, rows] = torch.bmm(to_scores, keys[heads])
            to_keys[heads] += torch.bmm(to_scores.mT, queries[heads, rows])
        return to_queries, to_keys.to(keys.dtype)
