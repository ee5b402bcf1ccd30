"""How much a stretch of video moves as a whole clip does, whatever its class. A piece of two actions does not.

Appearance is left out: it would reward a stretch for showing someone who looks like the people in the clips.
"""

import numpy as np
import torch
from torch import Tensor

from tmask_cache.data.batches import Rows
from tmask_cache.predict.embedding import describe_windows
from tmask_cache.predict.model import Card
from tmask_cache.probes.flow import scaled_motion
from tmask_cache.probes.motion import motion_widths
from tmask_cache.probes.tempo import TempoProbe
from tmask_cache.train.model import Model


class Likeness:
    """A model has two measures, one or none."""

    def __init__(self, card: Card, model: Model, device: torch.device) -> None:
        self._model, self._dim, self._rms = model, card.backbone.dim, card.token_rms or 1
        self._embedding = torch.tensor(card.typical_embedding, device=device)
        self._motion = torch.tensor(np.frombuffer(bytes.fromhex(card.typical_motion), np.int8), device=device).float()
        self._widths = motion_widths(card.sampling.frames)
        by_frame = not (card.backbone.is_pixels or card.backbone.by_window)
        self.in_embeddings = isinstance(model.probe, TempoProbe)
        self.in_tokens = by_frame and len(self._motion) == sum(self._widths) and card.sampling.frames > 1

    def of_embeddings(self, embeddings: Tensor) -> np.ndarray:
        if self._embedding.shape == embeddings.shape[1:]:
            # All that follows the first part of this embedding is motion.
            return _cosines(embeddings[:, self._dim :], self._embedding[self._dim :])
        # Without validation clips. Training pushes all the logits of a typical clip down, which is a rougher sign.
        return -self._model.logits(embeddings).mean(1).numpy()

    def of_tokens(self, held: Rows, places: np.ndarray) -> np.ndarray:
        return _cosines(scaled_motion(describe_windows(held, places) / self._rms, self._widths), self._motion)


def _cosines(rows: Tensor, typical: Tensor) -> np.ndarray:
    return torch.cosine_similarity(rows, typical[None]).cpu().numpy()
