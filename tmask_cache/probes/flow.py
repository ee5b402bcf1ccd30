"""flow: tempo's embedding, and beside it a description of the motion that does not depend on appearance."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.errors import UserError
from tmask_cache.probes.base import Clips, Shape
from tmask_cache.probes.motion import describe_motion, describe_overlapping, motion_widths
from tmask_cache.probes.tempo import TempoProbe

GAINS = (1.5, 2.25, 2.25)
"""The RMS of each part, where tempo's have 1. They have fewer entries, and would else have less say."""
# Added to each part's mean square, so that a still clip's noise is not blown up.
MOTION_FLOOR = 1e-4


class FlowProbe(TempoProbe):
    uses_motion = True

    def __init__(self, shape: Shape) -> None:
        if shape.frames < 2:
            raise UserError("The probe flow compares time steps, and this cache gives it one. Use more --frames.")
        super().__init__(shape)
        self._widths = motion_widths(shape.frames)
        self.classifier = nn.Linear((1 + len(self.cosines)) * shape.dim + sum(self._widths), shape.classes)
        nn.init.zeros_(self.classifier.weight)

    def embed_stack(self, weights: Mapping[str, Tensor], clips: Clips, keep: Tensor | None) -> Tensor:
        learned = super().embed_stack(weights, clips, keep)
        motion = describe_motion(clips.tokens.detach()) if clips.motion is None else clips.motion
        return torch.cat([learned, self._scaled(motion).expand(learned.shape[0], -1, -1)], dim=2)

    def embed_pooled(self, tokens: Tensor, places: Tensor, attention: Tensor, pooled: Tensor) -> Tensor:
        learned = super().embed_pooled(tokens.to(pooled.dtype), places, attention, pooled)
        return torch.cat([learned, self._scaled(describe_overlapping(tokens, places))], dim=1)

    def _scaled(self, motion: Tensor) -> Tensor:
        return scaled_motion(motion / self.token_rms, self._widths)


def scaled_motion(motion: Tensor, widths: list[int]) -> Tensor:
    """[clips, width], from a description in units of the tokens' RMS."""
    parts = zip(GAINS, motion[:, 0].split(widths, dim=1), strict=True)
    return torch.cat([gain * F.rms_norm(part, part.shape[1:], eps=MOTION_FLOOR) for gain, part in parts], dim=1)
