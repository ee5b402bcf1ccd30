"""The linear probe: each frame's CLS and mean patch token, averaged over the frames."""

from collections.abc import Mapping

from torch import Tensor, nn

from tmask_cache.probes.base import Clips, Shape, StackableProbe
from tmask_cache.settings import LEARNING_RATES


class LinearProbe(StackableProbe):
    learning_rate = LEARNING_RATES["linear"]
    reads_patches = False

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.classifier = nn.Linear(2 * shape.dim, shape.classes)

    def embed_stack(self, weights: Mapping[str, Tensor], clips: Clips, keep: Tensor | None) -> Tensor:
        return clips.tokens.flatten(1).expand(len(next(iter(weights.values()))), -1, -1)
