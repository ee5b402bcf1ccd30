"""One clip's attention on a CPU, a block of the attention matrix at a time."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from tmask_cache.system.buffers import Buffers

# A block that stays in the processor's cache.
_BLOCK_BYTES = 2**21


def blocks_bytes(heads: int, queries: int, keys: int, dtype: torch.dtype) -> int:
    """At most what the blocks at hand take: scores, their softmax, and its gradient."""
    return 3 * min(heads * queries * keys * dtype.itemsize, _BLOCK_BYTES * side_by_side(heads, dtype))


def side_by_side(products: int, dtype: torch.dtype) -> int:
    """How many of these to compute at once. In float32 it is quickest when each thread has whole ones to itself."""
    return math.gcd(products, torch.get_num_threads()) if dtype == torch.float32 else 1


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where the total is float32."""
    if left.dtype != total.dtype:
        total += left @ right
    elif total.ndim == 2:
        total.addmm_(left, right)
    else:
        total.baddbmm_(left, right)


class AttentionMatrix:
    """softmax(queries @ keys.mT), for contiguous [heads, tokens, width], with the queries already scaled.

    With a flat `store` the blocks are computed once and kept there. Without one they are computed for each use.
    The last `padding` keys get no attention.
    """

    def __init__(
        self, queries: Tensor, keys: Tensor, buffers: Buffers, store: Tensor | None = None, padding: int = 0
    ) -> None:
        self._queries, self._keys, self._padding = queries, keys, padding
        self._buffers, self._store, self._stored = buffers, store, False

    def column_means(self) -> Tensor:
        """How much attention each key gets on average, float32 [heads, keys]."""
        total = torch.zeros(self._keys.shape[:2])
        for heads, _, block in self.blocks():
            total[heads] += block.sum(1)
        return total / self._queries.shape[1]

    def column_means_backward(self, gradient: Tensor, to_queries: Tensor, to_keys: Tensor) -> None:
        # Every row of the matrix receives this same gradient. A softmax ignores its mean.
        shared = ((gradient - gradient.mean(-1, keepdim=True)) / self._queries.shape[1]).to(self._keys.dtype)
        repeated = shared

        def to_block(heads: slice, rows: slice, block: Tensor) -> Tensor:
            nonlocal repeated
            if rows.start == 0 or repeated.shape != block.shape:
                repeated = self._like(block, "block's gradient").copy_(shared[heads, None])
            return repeated

        self.backward(to_block, to_queries, to_keys)

    def backward(self, to_block: Callable[[slice, slice, Tensor], Tensor], to_queries: Tensor, to_keys: Tensor) -> None:
        """Fill in the gradients of the queries and keys, from each block's gradient."""
        for heads, rows, block in self.blocks():
            keys, to_scores = self._keys[heads], self._like(block, "scores")
            torch._softmax_backward_data(to_block(heads, rows, block), block, -1, block.dtype, grad_input=to_scores)
            to_queries[heads, rows] = torch.bmm(to_scores, keys)
            if rows.start == 0:
                total = self._buffers.get("keys' total", torch.float32, *keys.shape).zero_()
            add_product(total, to_scores.mT, self._queries[heads, rows])
            if rows.stop >= self._queries.shape[1]:
                to_keys[heads] = total

    def blocks(self) -> Iterator[tuple[slice, slice, Tensor]]:
        """Some heads, some rows, and that block."""
        start = 0
        for heads, rows in self._places():
            queries, keys = self._queries[heads, rows], self._keys[heads]
            shape = (*queries.shape[:2], keys.shape[1])
            if self._store is None:
                block = self._buffers.get("block", keys.dtype, *shape)
            else:
                block = self._store[start : start + math.prod(shape)].view(shape)
                start += block.numel()
            if not self._stored:
                scores = torch.bmm(queries, keys.mT, out=self._like(block, "scores"))
                if self._padding:
                    scores[..., -self._padding :] = -torch.inf
                torch.softmax(scores, -1, out=block)
            yield heads, rows, block
        self._stored = self._store is not None

    def _places(self) -> Iterator[tuple[slice, slice]]:
        heads, count, _ = self._queries.shape
        most_rows = max(16, _BLOCK_BYTES // self._keys.element_size() // self._keys.shape[1] // 16 * 16)
        # Equal blocks: STEP's one extra token must not get a block of its own.
        height = math.ceil(count / math.ceil(count / most_rows) / 16) * 16
        together = max(1, most_rows // count) * side_by_side(heads, self._keys.dtype)
        for head in range(0, heads, together):
            for row in range(0, count, height):
                yield slice(head, head + together), slice(row, row + height)

    def _like(self, block: Tensor, name: str) -> Tensor:
        return self._buffers.get(name, block.dtype, *block.shape)


def attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """softmax(queries @ keys.mT) @ values. In bfloat16 without AMX this is twice as fast as PyTorch's fused kernel."""
    return _Attention.apply(queries.contiguous(), keys.contiguous(), values.contiguous())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        context.save_for_backward(queries, keys, values)
        attended = torch.empty_like(queries)
        for heads, rows, block in AttentionMatrix(queries, keys, Buffers()).blocks():
            attended[heads, rows] = torch.bmm(block, values[heads])
        return attended

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = context.saved_tensors
        gradient = gradient.contiguous()
        to_queries, to_keys, to_values = torch.empty_like(queries), torch.empty_like(keys), torch.zeros(values.shape)

        def to_block(heads: slice, rows: slice, block: Tensor) -> Tensor:
            add_product(to_values[heads], block.mT, gradient[heads, rows])
            return torch.bmm(gradient[heads, rows], values[heads].mT)

        AttentionMatrix(queries, keys, Buffers()).backward(to_block, to_queries, to_keys)
        return to_queries, to_keys, to_values.to(values.dtype)
