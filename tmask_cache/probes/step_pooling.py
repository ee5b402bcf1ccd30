"""STEP's attention on a CPU: clip by clip, with the masked keys dropped and the gradients written out.

Nothing non-linear follows the attention, so the mean is taken first: all that matters is each key's average weight.
Autograd would make a gradient for every token and take fresh memory at every step. Here neither happens.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from tmask_cache.probes.base import Clips
from tmask_cache.probes.blocked import AttentionMatrix, add_product, side_by_side
from tmask_cache.probes.scratch import SCRATCH
from tmask_cache.probes.tokens import split_heads
from tmask_cache.system.buffers import Buffers

# Rows of scores then start on a cache line, and the products come in fewer shapes.
_KEYS_MULTIPLE = 16


def padded_keys(kept: int) -> int:
    """How many keys a clip with `kept` tokens has, with the CLS token and the padding."""
    return (kept // _KEYS_MULTIPLE + 1) * _KEYS_MULTIPLE


def pool(clips: Clips, attention: nn.MultiheadAttention, vectors: Tensor) -> Tensor:
    """Each head's mean of the tokens under its keys' average weights, float32 [clips, heads, dim].

    `vectors` holds what is added to each frame's tokens, and last the CLS token. The tokens get no gradient.
    """
    parameters = (vectors, attention.in_proj_weight, attention.in_proj_bias)
    if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters):
        return _Pooling.apply(attention.num_heads, clips.scratch, clips.tokens, clips.keep, clips.queries, *parameters)
    return _Pass(attention.num_heads, None, *parameters).forward(clips, for_backward=False)


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, heads: int, scratch: bool, *inputs: Any) -> Tensor:
        context.save_for_backward(*inputs)
        context.heads, context.work = heads, _Pass(heads, SCRATCH.borrow() if scratch else None, *inputs[3:])
        return context.work.forward(Clips(*inputs[:3]))

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, work, context.work = context.saved_tensors, context.work, None
        if work is None:
            # A retained graph's second backward pass. The first gave the memory away.
            work = _Pass(context.heads, None, *inputs[3:])
            work.forward(Clips(*inputs[:3]))
        return *[None] * 5, *work.backward(gradient)


class _Rows(NamedTuple):
    """The tokens that serve as a clip's queries, or as its keys, and the number of the vector in each."""

    tokens: Tensor
    vector_numbers: Tensor
    padding: int = 0


def _pieces(keys: Tensor) -> Tensor:
    """A piece for each thread. A product with as few rows as there are heads is otherwise poorly shared out."""
    return keys.unflatten(0, (side_by_side(_KEYS_MULTIPLE, keys.dtype), -1))


class _Pass:
    """A few clips forward and back. With borrowed buffers it keeps their attention matrices in between."""

    def __init__(self, heads: int, borrowed: Buffers | None, vectors: Tensor, weight: Tensor, bias: Tensor) -> None:
        self._heads, self._borrowed, self._buffers = heads, borrowed, borrowed or Buffers()
        # The key bias adds the same to every score in a row, so it drops out.
        self._vectors, self._weights, self._query_bias = vectors, weight.chunk(3)[:2], bias.chunk(3)[0]
        self._scale = (vectors.shape[1] // heads) ** -0.5
        self._saved: list[tuple[_Rows, _Rows, AttentionMatrix, Tensor]] = []

    def forward(self, clips: Clips, for_backward: bool = True) -> Tensor:
        dtype, scale = clips.tokens.dtype, self._scale
        (to_query, to_key), bias = (weight.to(dtype).T for weight in self._weights), self._query_bias.to(dtype)
        pooled = torch.empty(len(clips), self._heads, len(bias))
        most_keys = padded_keys(clips.tokens.shape[1] * clips.tokens.shape[2])
        for number in range(len(clips)):
            slot = number if for_backward else 0
            asking, kept = self._rows(clips, number, slot)
            queries = self._room("query rows", asking.tokens)
            torch.addmm(bias, asking.tokens, to_query, beta=scale, alpha=scale, out=queries)
            keys = torch.mm(kept.tokens, to_key, out=self._room("key rows", kept.tokens, most_keys))
            entries = self._heads * len(queries) * most_keys
            matrix = AttentionMatrix(
                self._by_head(f"queries {slot}", queries),
                self._by_head(f"keys {slot}", keys, most_keys),
                self._buffers,
                self._borrowed.get(f"matrix {slot}", dtype, entries) if self._borrowed else None,
                kept.padding,
            )
            weights = matrix.column_means()
            pieces = _pieces(kept.tokens)
            pooled[number] = (split_heads(weights.to(dtype), len(pieces)) @ pieces).sum(0)
            if for_backward:
                self._saved.append((asking, kept, matrix, weights))
        return pooled

    def backward(self, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of the vectors, the projections' weight and their bias."""
        (vectors, dim), heads = self._vectors.shape, self._heads
        to_vectors, to_weight, to_bias = torch.zeros(vectors, dim), torch.zeros(3, dim, dim), torch.zeros(3, dim)
        # The gradients of the queries and of the keys, summed over the rows that contain each vector.
        sums = torch.zeros(2, vectors, dim)
        for (asking, kept, matrix, weights), to_pooled in zip(self._saved, gradient, strict=True):
            to_vectors += torch.zeros(heads, vectors).index_add_(1, kept.vector_numbers, weights).T @ to_pooled
            to_queries, to_keys = self._room("query rows", asking.tokens), self._room("key rows", kept.tokens)
            pieces = _pieces(kept.tokens).mT
            to_means = torch.bmm(to_pooled.to(pieces.dtype).expand(len(pieces), -1, -1), pieces)
            to_means = to_means.transpose(0, 1).flatten(1).float()
            matrix.column_means_backward(to_means, split_heads(to_queries, heads), split_heads(to_keys, heads))
            for side, (rows, to_rows) in enumerate(((asking, to_queries), (kept, to_keys))):
                add_product(to_weight[side], to_rows.T, rows.tokens)
                sums[side].index_add_(0, rows.vector_numbers, to_rows.float())
        if self._borrowed:
            SCRATCH.give_back(self._borrowed)
        to_weight[0] *= self._scale
        sums[0] *= self._scale
        to_bias[0] = sums[0].sum(0)
        to_vectors += sums[0] @ self._weights[0] + sums[1] @ self._weights[1]
        return to_vectors, to_weight.flatten(0, 1), to_bias.flatten()

    def _rows(self, clips: Clips, number: int, slot: int) -> tuple[_Rows, _Rows]:
        """A clip's queries and keys, before their projections."""
        tokens, vectors = clips.tokens[number], self._vectors.to(clips.tokens.dtype)
        frames, patches, dim = tokens.shape
        places = torch.arange(frames * patches + 1)
        # Where the queries are picked out too, all clips can take turns in one buffer.
        x = self._buffers.get(f"tokens {slot if clips.queries is None else 0}", tokens.dtype, len(places), dim)
        torch.add(tokens, vectors[:-1, None], out=x[:-1].view(tokens.shape))
        x[-1] = vectors[-1]

        def picked(name: str, some: Tensor, most: int, padding: int = 0) -> _Rows:
            room = self._buffers.get(f"{name} {slot}", x.dtype, most, dim)[: len(some)]
            return _Rows(torch.index_select(x, 0, some, out=room), some // patches, padding)

        asking = _Rows(x, places // patches)
        if clips.queries is not None:
            asking = picked("asking", clips.queries[number], clips.queries.shape[1])
        kept = places[:-1] if clips.keep is None else places[:-1][clips.keep[number].flatten()]
        # Copies of the CLS token follow it as padding.
        added = padded_keys(len(kept)) - len(kept)
        return asking, picked("kept", F.pad(kept, (0, added), value=len(x) - 1), padded_keys(len(x) - 1), added - 1)

    def _by_head(self, name: str, rows: Tensor, most: int = 0) -> Tensor:
        return self._room(name, rows, most).view(self._heads, len(rows), -1).copy_(split_heads(rows, self._heads))

    def _room(self, name: str, like: Tensor, most: int = 0) -> Tensor:
        """With space for `most` rows, so that the buffer need not grow when a later clip keeps more."""
        return self._buffers.get(name, like.dtype, max(most, len(like)), like.shape[1])[: len(like)]
