"""Picking, reshaping and batching rows of tokens, for the probes that attend between them."""

import torch
from torch import Tensor


def kept_rows(tokens: Tensor, keep: Tensor | None) -> Tensor:
    """One clip's [tokens, dim] without its masked ones."""
    return tokens if keep is None else tokens.index_select(0, keep.nonzero()[:, 0])


def query_rows(tokens: Tensor, queries: Tensor | None) -> Tensor:
    """[clips, tokens, dim] at the places [clips, n]."""
    if queries is None:
        return tokens
    starts = torch.arange(len(tokens), device=tokens.device)[:, None] * tokens.shape[1]
    return tokens.flatten(0, 1).index_select(0, (starts + queries).flatten()).unflatten(0, queries.shape)


def split_heads(rows: Tensor, heads: int) -> Tensor:
    """[..., tokens, dim] to [..., heads, tokens, dim / heads]."""
    return rows.unflatten(-1, (heads, -1)).transpose(-3, -2)


def clips_per_pass(tokens: int, queries: int | None, device: torch.device, tokens_on_cpu: int) -> int:
    """A GPU wants large passes. MPS holds the whole attention matrix, and on a CPU small passes are the fastest."""
    if device.type == "cpu":
        return max(1, min(tokens_on_cpu // tokens, 4096 // min(queries or tokens, tokens)))
    return max(1, (4096 if device.type == "mps" else 131072) // tokens)
