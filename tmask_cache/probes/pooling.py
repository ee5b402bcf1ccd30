"""Attention pooling with fixed directions, whose backward pass keeps one weight for each head and token."""

from typing import Any

import torch
from torch import Tensor

_CPU_SCORES_AT_ONCE = 2**16


def attention_pool(directions: Tensor, tokens: Tensor, factor: Tensor, keep: Tensor | None) -> Tensor:
    """softmax(directions . y) @ y over each clip's kept y = tokens * factor, as [probes, heads, clips, dim].

    `directions` is [probes, heads, dim], `tokens` [clips, tokens, dim] and `keep` [probes or 1, clips, tokens].
    """
    bias = factor.new_zeros(1, *factor.shape) if keep is None else torch.where(keep, 0.0, -torch.inf)
    return _Pool.apply(directions, tokens, factor[:, None], bias.transpose(0, 1)[:, :, None])


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, directions: Tensor, tokens: Tensor, factor: Tensor, bias: Tensor) -> Tensor:
        rows = directions.flatten(0, 1).to(tokens.dtype)
        # On a CPU, few enough clips that their scores and tokens stay in the processor's cache.
        at_once = max(1, _CPU_SCORES_AT_ONCE // (len(rows) * tokens.shape[1])) if tokens.is_cpu else len(tokens)
        context.pieces, pooled = [], []
        for x, scale, masked in zip(*(tensor.split(at_once) for tensor in (tokens, factor, bias)), strict=True):
            scores = torch.bmm(rows.expand(len(x), -1, -1), x.mT).float().unflatten(1, (masked.shape[1], -1))
            weights = torch.addcmul(masked, scores, scale[:, None], out=scores).softmax(-1).flatten(1, 2)
            weights = weights.mul_(scale).to(x.dtype)
            pooled.append(torch.bmm(weights, x))
            context.pieces.append((x, scale, weights, pooled[-1]))
        return torch.cat(pooled).float().transpose(0, 1).unflatten(0, directions.shape[:2])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        total = gradient.new_zeros(gradient.shape[0] * gradient.shape[1], gradient.shape[3])
        by_clip = gradient.flatten(0, 1).transpose(0, 1).split(len(context.pieces[0][0]))
        for upstream, (x, scale, weights, pooled) in zip(by_clip, context.pieces, strict=True):
            upstream = upstream.to(x.dtype)
            # The softmax's gradient: each token's gain, less the gain of what was pooled, times its weight.
            gains = torch.bmm(upstream, x.mT).float()
            usual = (upstream.float() * pooled).sum(-1, keepdim=True)
            total += torch.bmm(torch.addcmul(-usual, gains, scale, out=gains).mul_(weights).to(x.dtype), x).sum(0)
        del context.pieces
        return total.unflatten(0, gradient.shape[:2]), None, None, None
