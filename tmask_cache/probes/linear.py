"""The linear probe: each frame's CLS and mean patch token, averaged over the frames."""

from torch import Tensor, nn

from tmask_cache.probes.base import Clips, Probe, Shape


class LinearProbe(Probe):
    learning_rate = 1e-2
    reads_patches = False

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.classifier = nn.Linear(2 * shape.dim, shape.classes)

    def embed(self, clips: Clips) -> Tensor:
        return clips.tokens.float().mean(1).flatten(1)
