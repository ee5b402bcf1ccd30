"""Attention pooling with fixed directions, whose backward pass keeps one weight for each head and token."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_CPU_VALUES_AT_ONCE = 2**21
# With this many heads in all, copying the tokens that any probe keeps is quicker than multiplying the others.
_ROWS_WORTH_A_COPY = 96


def attention_pool(directions: Tensor, tokens: Tensor, factor: Tensor, keep: Tensor | None) -> Tensor:
    """softmax(directions . y) @ y over each clip's kept y = centred(tokens) * factor: [probes, heads, clips, dim].

    The directions are centred, so the tokens need not be until they are pooled.
    `directions` is [probes, heads, dim], `tokens` [clips, tokens, dim] and `keep` [probes or 1, clips, tokens].
    """
    bias = factor.new_zeros(1, *factor.shape) if keep is None else torch.where(keep, 0.0, -torch.inf)
    if tokens.requires_grad:  # A subclass has learned something in front of the probe.
        normed = centred(tokens.float()) * factor[..., None]
        weights = (torch.einsum("phd,ctd->phct", directions, normed) + bias[:, None]).softmax(-1)
        return torch.einsum("phct,ctd->phcd", weights, normed)
    return _Pool.apply(directions, tokens, factor[:, None], bias.transpose(0, 1)[:, :, None])


def centred(vectors: Tensor) -> Tensor:
    return vectors - vectors.mean(-1, keepdim=True)


def _pieces(
    tokens: Tensor, factor: Tensor, bias: Tensor, rows: int
) -> Iterator[tuple[Tensor, Tensor | None, Tensor, Tensor]]:
    """Some clips' tokens, the places of those that are needed if not all are, and their factors and biases.

    A CPU takes as many clips as leave their tokens in its cache.
    """
    at_once = max(1, _CPU_VALUES_AT_ONCE // tokens[0].numel())
    for x, scale, masked in zip(
        *(t.split(at_once if t.is_cpu else len(t)) for t in (tokens, factor, bias)), strict=True
    ):
        if not x.is_cpu or rows < _ROWS_WORTH_A_COPY or (needed := masked.amax(1)[:, 0] == 0).all():
            yield x, None, scale, masked
            continue
        places = needed.argsort(dim=1, descending=True, stable=True)[
            :, : _parts() * math.ceil(needed.sum(1).max() / _parts())
        ]
        scale, masked = scale.take_along_dim(places[:, None], -1), masked.take_along_dim(places[:, None, None], -1)
        yield x, places + x.shape[1] * torch.arange(len(x))[:, None], scale, masked


def _needed(x: Tensor, places: Tensor | None) -> Tensor:
    return x if places is None else x.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, places.shape)


def _parts() -> int:
    """One clip's thin products keep a CPU's threads busy only if its tokens are cut into this many parts."""
    return 2 << (torch.get_num_threads() - 1).bit_length()


def _in_parts(x: Tensor) -> Tensor:
    return x.unflatten(1, (math.gcd(x.shape[1], _parts() if x.is_cpu and len(x) == 1 else 1), -1))


def _scores(rows: Tensor, x: Tensor) -> Tensor:
    """rows @ x.mT for each clip, in float32."""
    return (rows[:, None] @ _in_parts(x).mT).transpose(1, 2).flatten(2).float()


def _weighted(weights: Tensor, x: Tensor) -> Tensor:
    """weights @ x for each clip, in float32."""
    parts = _in_parts(x)
    return (weights.unflatten(2, parts.shape[1:3]).transpose(1, 2) @ parts).sum(1, dtype=torch.float32)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, directions: Tensor, tokens: Tensor, factor: Tensor, bias: Tensor) -> Tensor:
        rows = directions.flatten(0, 1).to(tokens.dtype)
        context.pieces, pooled = [], []
        for whole, places, scale, masked in _pieces(tokens, factor, bias, len(rows)):
            x = _needed(whole, places)
            scores = _scores(rows.expand(len(x), -1, -1), x).unflatten(1, (masked.shape[1], -1))
            weights = torch.addcmul(masked, scores, scale[:, None], out=scores).softmax(-1).flatten(1, 2)
            weights = weights.mul_(scale).to(x.dtype)
            pooled.append(centred(_weighted(weights, x)))
            context.pieces.append((whole, places, scale, weights, pooled[-1]))
        return torch.cat(pooled).transpose(0, 1).unflatten(0, directions.shape[:2])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        total = gradient.new_zeros(gradient.shape[0] * gradient.shape[1], gradient.shape[3])
        by_clip = gradient.flatten(0, 1).transpose(0, 1).split(len(context.pieces[0][0]))
        # From the last clips, which may still be in the processor's cache.
        for upstream in reversed(by_clip):
            whole, places, scale, weights, pooled = context.pieces.pop()
            x, upstream = _needed(whole, places), centred(upstream).to(whole.dtype)
            # The softmax's gradient: each token's gain, less the gain of what was pooled, times its weight.
            gains = _scores(upstream, x)
            usual = (upstream.float() * pooled).sum(-1, keepdim=True)
            total += _weighted(torch.addcmul(-usual, gains, scale, out=gains).mul_(weights).to(x.dtype), x).sum(0)
        return total.unflatten(0, gradient.shape[:2]), None, None, None
