"""The self-attention probe: one pre-norm transformer block over all tokens, then their mean. It cannot see order.

The first LayerNorm's scale and shift fold into the projections, so no token needs a gradient, and the MLP's second
layer is applied after the mean.
"""

from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.probes import blocked, fused
from tmask_cache.probes.base import NORM_EPSILON, Clips, Probe, Shape, mlp
from tmask_cache.probes.tokens import clips_per_pass, kept_rows, query_rows, split_heads

# The C library maps a tensor of over 32 MB afresh each time, and its page faults then cost more than the GELU.
_MLP_ROWS_ON_CPU = 1024


class SelfAttentionProbe(Probe):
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
        normed = F.layer_norm(x, x.shape[-1:], eps=NORM_EPSILON).to(dtype)  # CUDA's autocast gives float32.
        weight, bias = _folded(self.token_norm, self.attention.in_proj_weight, self.attention.in_proj_bias, dtype)
        projections = list(zip(weight.chunk(3), bias.chunk(3), strict=True))
        attend = _attend_clip_by_clip if drop_keys else fused.attend
        attended = attend(query_rows(normed, clips.queries), normed, keep, projections, self.attention.num_heads)
        out = self.attention.out_proj
        update = F.linear(attended, out.weight.to(dtype), out.bias.to(dtype))
        stream = F.layer_norm(query_rows(x, clips.queries) + update, x.shape[-1:], eps=NORM_EPSILON)
        widen, activation, narrow = cast(tuple[nn.Linear, nn.GELU, nn.Linear], tuple(self.mlp))
        widened, count = _folded(self.mlp_norm, widen.weight, widen.bias, dtype), stream.shape[1]
        pieces = stream.split(max(1, _MLP_ROWS_ON_CPU // len(x)) if x.is_cpu else count, dim=1)
        # A sum's gradient is a view, where a mean's is written out for every token.
        hidden = torch.stack([activation(F.linear(rows, *widened)).sum(1).float() for rows in pieces]).sum(0)
        # The tokens' mean is cheap, so it stays exact when queries are sampled.
        return x.mean(1).float() + update.sum(1).float() / count + narrow(hidden / count)

    def clips_per_pass(self, tokens: int, device: torch.device, queries: int | None) -> int:
        return clips_per_pass(tokens, queries, device, tokens_on_cpu=8192)

    def clip_bytes(self, shape: Shape, dtype: torch.dtype, device: torch.device, queries: int | None) -> int:
        keys = shape.frames * shape.patches
        asking = min(queries or keys, keys)
        rows = shape.dim * dtype.itemsize * (16 * asking + 7 * keys)
        if device.type == "cpu":
            return rows + blocked.blocks_bytes(shape.heads, asking, keys, dtype) * (dtype == torch.bfloat16)
        return rows + fused.matrix_bytes(shape.heads, shape.dim, asking, keys, device)


def _folded(norm: nn.LayerNorm, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return (weight * norm.weight).to(dtype), (bias + weight @ norm.bias).to(dtype)


def _attend_clip_by_clip(
    asking: Tensor, tokens: Tensor, keep: Tensor | None, projections: fused.Projections, heads: int
) -> Tensor:
    attended = []
    for number, (queries, rows) in enumerate(zip(asking, tokens, strict=True)):
        kept = kept_rows(rows, None if keep is None else keep[number])
        query, key, value = (split_heads(x, heads) for x in fused.project(queries, kept, projections))
        if query.dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported():
            by_head = blocked.attention(query * query.shape[-1] ** -0.5, key, value)
        else:
            by_head = F.scaled_dot_product_attention(query[None], key[None], value[None]).squeeze(0)
        attended.append(by_head.transpose(0, 1))
    return torch.stack(attended).flatten(2)
