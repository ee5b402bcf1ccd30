"""Attention for many clips through the device's fused kernels, with no loop and no wait for the host.

A mask rules out FlashAttention, so on CUDA the kept keys of all clips are packed end to end instead.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tmask_cache.probes.tokens import split_heads
from tmask_cache.system.fast_path import FastPath
from tmask_cache.system.hardware import has_bfloat16

Projections = Sequence[tuple[Tensor, Tensor]]
"""Weight and bias for queries, keys and values."""

# Under a mask cuDNN's gradients can be NaN, at lengths such as CLIP's 3,136 tokens (pytorch#196678).
_MASKED_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CHECKED_CLIPS = 4
_TOLERANCE = 0.05


def attend(asking: Tensor, tokens: Tensor, keep: Tensor | None, projections: Projections, heads: int) -> Tensor:
    """The heads' outputs side by side, [clips, queries, dim]. Both inputs are [clips, rows, width]."""
    if keep is not None and _can_pack(tokens):
        fast_path = _packing(tokens.device, tokens.dtype, len(projections[0][0]) // heads)
        if fast_path.usable(lambda: _agrees(asking, tokens, keep, projections, heads)):
            return attend_packed(asking, tokens, keep, projections, heads)
    return attend_masked(asking, tokens, keep, projections, heads)


def attend_masked(asking: Tensor, tokens: Tensor, keep: Tensor | None, projections: Projections, heads: int) -> Tensor:
    projected = [split_heads(rows, heads) for rows in project(asking, tokens, projections)]
    if tokens.is_cuda and tokens.dtype == torch.bfloat16 and not has_bfloat16(tokens.device):
        # An older GPU has no fused kernel for bfloat16, and would hold the whole attention matrix.
        projected = [rows.float() for rows in projected]
    query, key, value = projected
    with contextlib.nullcontext() if keep is None else sdpa_kernel(_MASKED_KERNELS):
        attended = F.scaled_dot_product_attention(query, key, value, None if keep is None else keep[:, None, None])
    return attended.transpose(1, 2).flatten(2).to(tokens.dtype)


def attend_packed(asking: Tensor, tokens: Tensor, keep: Tensor, projections: Projections, heads: int) -> Tensor:
    """The masked tokens go last, unused. To drop them the host would have to wait for their count."""
    from torch.nn.attention import varlen  # Here, because it loads the compiler, which is slow.

    clips, queries, _ = asking.shape
    masked = ~keep.flatten()
    order = masked.byte().argsort(stable=True)
    unused = masked.index_select(0, order)[:, None, None]
    packed = tokens.flatten(0, 1).index_select(0, order)
    query, key, value = (x.unflatten(1, (heads, -1)) for x in project(asking.flatten(0, 1), packed, projections))
    for rows in (key, value):
        if rows.requires_grad:
            # The kernel leaves the unused rows of these gradients uninitialised.
            rows.register_hook(lambda gradient: gradient.masked_fill(unused, 0))
    query_starts = torch.arange(clips + 1, dtype=torch.int32, device=keep.device) * queries
    key_starts = F.pad(keep.sum(1).cumsum(0), (1, 0)).int()
    attended = varlen.varlen_attn(query, key, value, query_starts, key_starts, queries, keep.shape[1])
    assert isinstance(attended, Tensor)
    return attended.reshape(clips, queries, -1)


def matrix_bytes(heads: int, dim: int, queries: int, keys: int, device: torch.device) -> int:
    """What a clip's attention matrix and its gradients take on a GPU: nothing, where a fused kernel serves."""
    unfused = device.type == "mps" or dim // heads % 8 > 0
    return 3 * 4 * heads * queries * keys * unfused


def project(asking: Tensor, tokens: Tensor, projections: Projections) -> list[Tensor]:
    return [F.linear(rows, *weights) for rows, weights in zip((asking, tokens, tokens), projections, strict=True)]


def _can_pack(tokens: Tensor) -> bool:
    return tokens.is_cuda and tokens.dtype != torch.float32


@functools.cache
def _packing(device: torch.device, dtype: torch.dtype, head_width: int) -> FastPath:
    """Each of these selects other kernels, so each has its own verdict."""
    return FastPath(f"FlashAttention over the kept tokens on {device}")


def _agrees(asking: Tensor, tokens: Tensor, keep: Tensor, projections: Projections, heads: int) -> bool:
    """In the output and the weights' gradients, on a few clips that range from much masked to little."""
    # The first caller may be scoring, and its tensors then have to be copied before they can join a graph.
    with torch.inference_mode(False), torch.enable_grad():
        clips = keep.sum(1).argsort(stable=True)[:: math.ceil(len(keep) / _CHECKED_CLIPS)]
        inputs = [x.detach().index_select(0, clips) for x in (asking, tokens, keep)]
        copies = [(weight.detach().clone().requires_grad_(), bias.detach().clone()) for weight, bias in projections]

        def results(way: Callable[..., Tensor]) -> list[Tensor]:
            attended = way(*inputs, copies, heads)
            upstream = attended.new_empty(attended.shape).normal_(generator=torch.Generator(keep.device).manual_seed(0))
            return [attended.detach(), *torch.autograd.grad(attended, [weight for weight, _ in copies], upstream)]

        pairs = zip(results(attend_packed), results(attend_masked), strict=True)
        return all((fast.float() - plain).norm() <= _TOLERANCE * plain.float().norm() for fast, plain in pairs)
