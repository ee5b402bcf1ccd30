"""STEP: a learned vector per frame, a global CLS token, one self-attention layer, and the mean of its outputs.

Nothing non-linear follows the attention, so the mean is taken first: all that matters is each key's average weight.
A token is extended by a one-hot code of its frame, and the projections by the temporal vectors' images, so that no
token needs a gradient.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.probes.base import Clips, Probe, Shape, project_values
from tmask_cache.probes.blocked import key_weights
from tmask_cache.probes.tokens import kept_rows, query_rows, split_heads


class StepProbe(Probe):
    learning_rate = 1e-3
    attends_between_tokens = True
    own_tokens = 1

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.temporal = nn.Parameter(0.5 * shape.token_rms * torch.randn(shape.frames, shape.dim))
        self.cls = nn.Parameter(0.02 * torch.randn(shape.dim))
        self.attention = nn.MultiheadAttention(shape.dim, shape.heads, batch_first=True)
        self.classifier = nn.Linear(shape.dim, shape.classes)

    def embed(self, clips: Clips) -> Tensor:
        return self.embed_pooling_first(clips) if clips.tokens.is_cpu else self.embed_fused(clips)

    def embed_pooling_first(self, clips: Clips) -> Tensor:
        """Clip by clip, with the masked keys dropped."""
        extended, vectors, keep, chosen = self._extend(clips)
        (to_query, query_bias), (to_key, _), _ = self._projections(vectors, extended.dtype)
        heads, dim = self.attention.num_heads, self.attention.embed_dim
        pooled = []
        for number, x in enumerate(extended):
            kept = kept_rows(x, None if keep is None else keep[number])
            queries = F.linear(query_rows(x, None if chosen is None else chosen[number]), to_query, query_bias)
            # The key bias adds the same to every score in a row, so it drops out.
            keys = F.linear(kept, to_key)
            weights = key_weights(split_heads(queries * self.attention.head_dim**-0.5, heads), split_heads(keys, heads))
            pooled.append(weights.to(x.dtype) @ kept)
        means = torch.stack(pooled).float()
        return project_values(self.attention, means[..., :dim] + means[..., dim:] @ vectors)

    def embed_fused(self, clips: Clips) -> Tensor:
        """The whole batch through the device's fused attention kernel, with no loop and no wait for the host."""
        x, vectors, keep, chosen = self._extend(clips)
        inputs = (query_rows(x, chosen), x, x)
        projected = (
            F.linear(rows, *weights) for rows, weights in zip(inputs, self._projections(vectors, x.dtype), strict=True)
        )
        query, key, value = (split_heads(rows, self.attention.num_heads) for rows in projected)
        attended = F.scaled_dot_product_attention(query, key, value, None if keep is None else keep[:, None, None])
        return self.attention.out_proj(attended.mean(2, dtype=torch.float32).flatten(1))

    def _extend(self, clips: Clips) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Tokens with their one-hot codes and the CLS token last; the codes' vectors; the mask and queries to match."""
        count, frames, patches, dim = clips.tokens.shape
        codes = (frames + 32) // 32 * 32  # Matrix units want widths in multiples of 32.
        one_hot = torch.eye(codes, dtype=clips.tokens.dtype, device=clips.tokens.device)
        x = clips.tokens.new_empty(count, frames * patches + 1, dim + codes)
        x[:, :-1, :dim], x[:, -1, :dim] = clips.tokens.flatten(1, 2), 0
        x[:, :-1, dim:], x[:, -1, dim:] = one_hot[:frames].repeat_interleave(patches, dim=0), one_hot[frames]
        vectors = F.pad(torch.cat([self.temporal, self.cls[None]]), (0, 0, 0, codes - frames - 1))
        return (
            x,
            vectors,
            None if clips.keep is None else F.pad(clips.keep.flatten(1), (0, 1), value=True),
            clips.queries,
        )

    def _projections(self, vectors: Tensor, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        """Weight and bias for queries, keys and values, on extended tokens."""
        weight = self.attention.in_proj_weight
        weights = torch.cat([weight, weight @ vectors.T], dim=1).to(dtype).chunk(3)
        return list(zip(weights, self.attention.in_proj_bias.to(dtype).chunk(3), strict=True))
