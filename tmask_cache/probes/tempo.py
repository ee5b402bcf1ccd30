"""tempo: attention pooling in each frame, less the clip's own background, then a few cosine terms over time.

Tokens never attend to each other, so the cost is linear in their number. Pooling is linear too, so the background is
pooled with the same weights and subtracted afterwards, and no token needs a gradient.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.probes.base import Clips, Shape, StackableProbe

_COSINE_TERMS = 5
# Added to the mean square before normalising, so that a still clip's noise is not blown up into motion.
NOISE_FLOOR = 1e-2


class TempoProbe(StackableProbe):
    cosines: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.token_rms, terms = shape.token_rms, min(_COSINE_TERMS, shape.frames)
        self.directions = nn.Parameter(0.02 * torch.randn(shape.heads, shape.dim))
        self.value_weight = nn.Parameter(torch.randn(shape.heads, shape.dim, shape.dim // shape.heads) / shape.dim**0.5)
        self.classifier = nn.Linear((1 + terms) * shape.dim, shape.classes)
        nn.init.zeros_(self.classifier.weight)
        cosines = torch.cos(torch.pi * torch.arange(terms)[:, None] * (torch.arange(shape.frames) + 0.5) / shape.frames)
        self.register_buffer("cosines", F.normalize(cosines, dim=1) / shape.frames**0.5, persistent=False)

    def embed_stack(self, weights: Mapping[str, Tensor], clips: Clips, keep: Tensor | None) -> Tensor:
        x, probes_and_heads = clips.tokens, weights["directions"].shape[:2]
        count, frames, patches, _ = x.shape
        directions = (weights["directions"] / self.token_rms).flatten(0, 1).to(x.dtype)
        scores = torch.bmm(directions.expand(count * frames, -1, -1), x.flatten(0, 1).mT).float()
        if keep is not None:
            masked = ~pooled_tokens(keep).flatten(1, 2).transpose(0, 1)[:, :, None]
            scores = scores.unflatten(1, probes_and_heads).masked_fill(masked, -torch.inf).flatten(1, 2)
        attention = scores.softmax(-1).to(x.dtype).unflatten(0, (count, frames))
        background = torch.bmm(x.new_full((count, 1, frames), 1 / frames), x.flatten(2)).view(count, patches, -1)
        return self._describe(weights["value_weight"], attention, attention @ x, background)

    def pool_frames(self, tokens: Tensor, frames: Tensor, keep: Tensor | None) -> tuple[Tensor, Tensor]:
        """For windows that overlap: the attention and pooled rows of `tokens[frames]`, each under its own mask."""
        scores = (tokens @ (self.directions / self.token_rms).to(tokens.dtype).T).mT[frames].float()
        if keep is not None:
            scores = scores.masked_fill(~pooled_tokens(keep)[:, None], -torch.inf)
        attention = scores.softmax(-1).to(tokens.dtype)
        pieces = zip(*(rows.split(max(1, len(tokens) // 4)) for rows in (attention, frames)), strict=True)
        return attention, torch.cat([some @ tokens.index_select(0, numbers) for some, numbers in pieces])

    def embed_pooled(self, tokens: Tensor, places: Tensor, attention: Tensor, pooled: Tensor) -> Tensor:
        """`embed` of `tokens[places]`, given what `pool_frames` made of each of those frames. No token is copied."""
        shares = F.one_hot(places, len(tokens)).sum(1) / places.shape[1]
        background = (shares.to(tokens.dtype) @ tokens.flatten(1)).unflatten(1, tokens.shape[1:])
        return self._describe(self.value_weight[None], attention, pooled, background)[0]

    def _describe(self, value_weight: Tensor, attention: Tensor, pooled: Tensor, background: Tensor) -> Tensor:
        moving = pooled - torch.bmm(attention.flatten(1, 2), background).view_as(pooled)
        to_value, probes_and_heads = (value_weight / self.token_rms).to(pooled.dtype), value_weight.shape[:2]
        appearance, moving = (
            torch.einsum("...phd,phde->p...he", rows.unflatten(-2, probes_and_heads), to_value).flatten(-2).float()
            for rows in (pooled.mean(1), moving)
        )
        motion = (self.cosines @ F.gelu(moving)).flatten(2)
        return torch.cat([F.rms_norm(part, part.shape[2:], eps=NOISE_FLOOR) for part in (appearance, motion)], dim=2)

    def clip_bytes(self, shape: Shape, dtype: torch.dtype, device: torch.device, queries: int | None) -> int:
        return super().clip_bytes(shape, dtype, device, queries) + 5 * 4 * shape.frames * shape.heads * shape.dim


def pooled_tokens(keep: Tensor) -> Tensor:
    """A frame whose tokens are all masked is pooled whole."""
    return keep | ~keep.any(-1, keepdim=True)
