"""CLIP's own classifier: the cosine between a clip's projected mean CLS token and each class's text."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.probes.base import Clips, Probe


class ZeroShotProbe(Probe):
    """It is never trained. It is built for its weights' shapes, and they are then loaded as any probe's."""

    reads_patches = False

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        (width, dim), classes = weights["project.weight"].shape, len(weights["classifier.weight"])
        self.project, self.classifier = nn.Linear(dim, width, bias=False), nn.Linear(width, classes, bias=False)

    def embed(self, clips: Clips) -> Tensor:
        return F.normalize(self.project(clips.tokens[:, 0, 0].float()), dim=-1)
