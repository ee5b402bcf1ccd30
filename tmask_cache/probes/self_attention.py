"""The self-attention probe: one pre-norm transformer block over all tokens, then their mean. It cannot see order.

The first LayerNorm's scale and shift fold into the projections, so no token needs a gradient, and the MLP's second
layer is applied after the mean.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.probes import blocked
from tmask_cache.probes.base import NORM_EPSILON, Clips, Probe, Shape, mlp
from tmask_cache.probes.tokens import kept_rows, query_rows, split_heads


class SelfAttentionProbe(Probe):
    learning_rate = 1e-3
    attends_between_tokens = True

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.token_norm = nn.LayerNorm(shape.dim, NORM_EPSILON)
        self.attention = nn.MultiheadAttention(shape.dim, shape.heads, batch_first=True)
        self.mlp_norm = nn.LayerNorm(shape.dim, NORM_EPSILON)
        self.mlp = mlp(shape.dim)
        self.classifier = nn.Linear(shape.dim, shape.classes)

    def embed(self, clips: Clips) -> Tensor:
        return self.embed_block(clips, drop_keys=clips.tokens.is_cpu)

    def embed_block(self, clips: Clips, drop_keys: bool) -> Tensor:
        """Dropping masked keys saves work but goes clip by clip, which suits a CPU. Masking them suits a GPU."""
        x, dtype = clips.tokens.flatten(1, 2), clips.tokens.dtype
        keep = None if clips.keep is None else clips.keep.flatten(1)
        normed = F.layer_norm(x, x.shape[-1:], eps=NORM_EPSILON)
        weight, bias = _folded(self.token_norm, self.attention.in_proj_weight, self.attention.in_proj_bias, dtype)
        projections = list(zip(weight.chunk(3), bias.chunk(3), strict=True))

        def project(queries: Tensor, keys: Tensor) -> list[Tensor]:
            each = zip((queries, keys, keys), projections, strict=True)
            return [split_heads(F.linear(rows, *weights), self.attention.num_heads) for rows, weights in each]

        queries = query_rows(normed, clips.queries)
        if drop_keys:
            masks = [None] * len(x) if keep is None else list(keep)
            each = zip(queries, normed, masks, strict=True)
            heads = torch.stack([_attend_one(*project(own, kept_rows(rows, mask))) for own, rows, mask in each])
        else:
            q, k, v = project(queries, normed)
            heads = F.scaled_dot_product_attention(q, k, v, None if keep is None else keep[:, None, None])
        attended = heads.transpose(1, 2).flatten(2)
        out = self.attention.out_proj
        update = F.linear(attended, out.weight.to(dtype), out.bias.to(dtype))
        stream = F.layer_norm(query_rows(x, clips.queries) + update, x.shape[-1:], eps=NORM_EPSILON)
        widen, activation, narrow = cast(tuple[nn.Linear, nn.GELU, nn.Linear], tuple(self.mlp))
        hidden = activation(F.linear(stream, *_folded(self.mlp_norm, widen.weight, widen.bias, dtype)))
        # The tokens' own mean is cheap, so it stays exact when queries are sampled.
        return x.mean(1).float() + update.mean(1).float() + narrow(hidden.mean(1).float())


def _folded(norm: nn.LayerNorm, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return (weight * norm.weight).to(dtype), (bias + weight @ norm.bias).to(dtype)


def _attend_one(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if queries.dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported():
        return blocked.attention(queries * queries.shape[-1] ** -0.5, keys, values)
    return F.scaled_dot_product_attention(queries[None], keys[None], values[None])[0]
