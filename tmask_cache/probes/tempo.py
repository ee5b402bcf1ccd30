"""tempo: attention pooling in each frame, less the clip's own background, then a few cosine terms over time.

Tokens never attend to each other, so the cost is linear in their number. Pooling is linear too, so the background is
pooled with the same weights and subtracted afterwards, and no token needs a gradient.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.probes.base import Clips, Probe, Shape

_COSINE_TERMS = 5
# Added to the mean square before normalising, so that a still clip's noise is not blown up into motion.
_NOISE_FLOOR = 1e-2


class TempoProbe(Probe):
    learning_rate = 1e-3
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

    def embed(self, clips: Clips) -> Tensor:
        x = clips.tokens
        count, frames, patches, _ = x.shape
        directions = (self.directions / self.token_rms).to(x.dtype)
        scores = torch.bmm(directions.expand(count * frames, -1, -1), x.flatten(0, 1).mT).float()
        if clips.keep is not None:
            scores = scores.masked_fill(~pooled_tokens(clips.keep).view(-1, 1, patches), -torch.inf)
        weights = scores.softmax(-1).to(x.dtype).unflatten(0, (count, frames))
        background = torch.bmm(x.new_full((count, 1, frames), 1 / frames), x.flatten(2)).view(count, patches, -1)
        pooled = weights @ x
        moving = pooled - torch.bmm(weights.flatten(1, 2), background).view_as(pooled)
        return self.finish(pooled.mean(1), moving)

    def finish(self, appearance: Tensor, moving: Tensor) -> Tensor:
        """From each head's pooled tokens: [clips, heads, dim] over the clip, and [clips, frames, heads, dim]."""
        weight = (self.value_weight / self.token_rms).to(moving.dtype)
        appearance, moving = (torch.einsum("...hd,hde->...he", own, weight).flatten(-2) for own in (appearance, moving))
        motion = (self.cosines @ F.gelu(moving.float())).flatten(1)
        appearance = appearance.float()
        return torch.cat([F.rms_norm(own, own.shape[1:], eps=_NOISE_FLOOR) for own in (appearance, motion)], dim=1)


def pooled_tokens(keep: Tensor) -> Tensor:
    """A frame whose tokens are all masked is pooled whole."""
    return keep | ~keep.any(-1, keepdim=True)
