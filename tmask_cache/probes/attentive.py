"""The attentive probe: one learned query attends to all tokens.

With a fixed query, head h scores a token by x . (Wk_h^T q_h), so no token is ever projected, and many probes share
one matrix product. LayerNorm folds in too: all that is left of it per token is one factor.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.probes.base import NORM_EPSILON, Clips, Shape, StackableProbe, inverse_norm, mlp, stacked_linear
from tmask_cache.probes.pooling import attention_pool, centred
from tmask_cache.settings import LEARNING_RATES


class AttentiveProbe(StackableProbe):
    learning_rate = LEARNING_RATES["attn"]
    uses_inverse_norm = True

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.query = nn.Parameter(0.02 * torch.randn(shape.dim))
        self.token_norm = nn.LayerNorm(shape.dim, NORM_EPSILON)
        self.attention = nn.MultiheadAttention(shape.dim, shape.heads, batch_first=True)
        self.mlp_norm = nn.LayerNorm(shape.dim, NORM_EPSILON)
        self.mlp = mlp(shape.dim)
        self.classifier = nn.Linear(shape.dim, shape.classes)

    def embed_stack(self, weights: Mapping[str, Tensor], clips: Clips, keep: Tensor | None) -> Tensor:
        by_head = (3, self.attention.num_heads, -1)
        to_query, to_key, to_value = weights["attention.in_proj_weight"].unflatten(1, by_head).unbind(1)
        query_bias, _, value_bias = weights["attention.in_proj_bias"].unflatten(1, by_head).unbind(1)
        query, scale, shift = (weights[name][:, None] for name in ("query", "token_norm.weight", "token_norm.bias"))

        # The key bias and LayerNorm's shift add the same to every score, so they drop out.
        projected = (
            (query @ to_query.flatten(1, 2).mT).view_as(query_bias) + query_bias
        ) * self.attention.head_dim**-0.5
        directions = centred((projected[:, :, None] @ to_key)[:, :, 0] * scale)
        factor = inverse_norm(clips.tokens) if clips.inverse_norm is None else clips.inverse_norm
        pooled = attention_pool(
            directions, clips.tokens.flatten(1, 2), factor.flatten(1), None if keep is None else keep.flatten(2)
        )

        # The attention weights sum to 1, so the value projection comes after the pooling, once for each head.
        normed = torch.addcmul(shift[:, None], pooled, scale[:, None])
        values = (to_value @ normed.mT + value_bias[..., None]).flatten(1, 2).mT
        attended = query + stacked_linear(weights, "attention.out_proj", values)
        normed = F.layer_norm(attended, attended.shape[-1:], eps=NORM_EPSILON)
        normed = torch.addcmul(weights["mlp_norm.bias"][:, None], normed, weights["mlp_norm.weight"][:, None])
        return attended + stacked_linear(weights, "mlp.2", F.gelu(stacked_linear(weights, "mlp.0", normed)))
