"""The attentive probe: one learned query attends to all tokens.

With a fixed query, head h scores a token by x . (Wk_h^T q_h), so no token is ever projected, and many probes share
one matrix product. LayerNorm folds in too: all that is left of it per token is one factor.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tmask_cache.probes.base import NORM_EPSILON, Clips, Probe, Shape, inverse_norm, mlp, project_values

_CPU_SCORES_AT_ONCE = 2**20


class AttentiveProbe(Probe):
    learning_rate = 3e-4
    uses_inverse_norm = True

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.query = nn.Parameter(0.02 * torch.randn(shape.dim))
        self.token_norm = nn.LayerNorm(shape.dim, NORM_EPSILON)
        self.attention = nn.MultiheadAttention(shape.dim, shape.heads, batch_first=True)
        self.mlp_norm = nn.LayerNorm(shape.dim, NORM_EPSILON)
        self.mlp = mlp(shape.dim)
        self.classifier = nn.Linear(shape.dim, shape.classes)

    def embed(self, clips: Clips) -> Tensor:
        return embed_together([self], [clips])[0]

    def directions(self) -> Tensor:
        """[heads, dim]. The key bias and LayerNorm's shift add the same to every score, so they drop out."""
        attention = self.attention
        to_query, to_key, _ = attention.in_proj_weight.chunk(3)
        query = (to_query @ self.query + attention.in_proj_bias.chunk(3)[0]).view(attention.num_heads, 1, -1)
        folded = (query @ to_key.unflatten(0, (attention.num_heads, -1)))[:, 0] * attention.head_dim**-0.5
        return _centred(folded * self.token_norm.weight)

    def finish(self, pooled: Tensor) -> Tensor:
        normed = _centred(pooled) * self.token_norm.weight + self.token_norm.bias
        attended = self.query + project_values(self.attention, normed)
        return attended + self.mlp(self.mlp_norm(attended))


def embed_together(probes: Sequence[AttentiveProbe], batches: Sequence[Clips]) -> list[Tensor]:
    """Embed the same tokens with several probes, each under its own mask, in one pass over the tokens."""
    first = batches[0]
    tokens = first.tokens.flatten(1, 2)
    scale = (inverse_norm(first.tokens) if first.inverse_norm is None else first.inverse_norm).flatten(1)[:, None]
    directions = torch.cat([probe.directions() for probe in probes])
    bias = torch.zeros(len(tokens), len(probes), 1, tokens.shape[1], device=tokens.device)
    for number, batch in enumerate(batches):
        if batch.keep is not None:
            bias[:, number, 0].masked_fill_(~batch.keep.flatten(1), -torch.inf)

    at_once = max(1, _CPU_SCORES_AT_ONCE // (len(directions) * tokens.shape[1])) if tokens.is_cpu else len(tokens)
    pooled = []
    for x, factor, masked in zip(*(tensor.split(at_once) for tensor in (tokens, scale, bias)), strict=True):
        scores = torch.bmm(directions.expand(len(x), -1, -1).to(x.dtype), x.mT).float().unflatten(1, (len(probes), -1))
        weights = torch.addcmul(masked, scores, factor[:, None]).softmax(-1).flatten(1, 2)
        pooled.append(torch.bmm((weights * factor).to(x.dtype), x))
    each = torch.cat(pooled).float().chunk(len(probes), dim=1)
    return [probe.finish(own.contiguous()) for probe, own in zip(probes, each, strict=True)]


def _centred(vectors: Tensor) -> Tensor:
    return vectors - vectors.mean(-1, keepdim=True)
