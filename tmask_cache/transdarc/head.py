"""TransDARC's head, and the plain layer that it is compared with."""

import torch
from torch import Tensor, nn

from tmask_cache.probes.base import Clips, Probe
from tmask_cache.runs.record import Run
from tmask_cache.system.plugins import seeded
from tmask_cache.transdarc.settings import CalibrationSettings

WIDTH = 256


class ChannelGate(nn.Module):
    def __init__(self, dim: int, classes: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Linear(dim, WIDTH)
        self.gate = nn.Sequential(nn.Linear(WIDTH, WIDTH // 2), nn.ReLU(), nn.Linear(WIDTH // 2, WIDTH))
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(WIDTH, classes)

    def forward(self, embeddings: Tensor) -> Tensor:
        h = self.project(embeddings)
        a = self.gate(h).sigmoid()
        return self.output(self.dropout(h + a * h).relu())


class CalibratedClassifier(nn.Module):
    """Embeddings in, logits out. One shift and one scale come first, so that a learning rate suits any base model."""

    centre: Tensor
    scale: Tensor

    def __init__(self, dim: int, classes: int, head: str, dropout: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(()))
        self.layers = ChannelGate(dim, classes, dropout) if head == "attention" else nn.Linear(dim, classes)

    def measure(self, training: Tensor) -> None:
        """Take the shift and scale from the training clips' embeddings."""
        variance, mean = torch.var_mean(training.double(), dim=0, correction=0)
        self.centre.copy_(mean)
        self.scale.fill_(float(variance.mean().sqrt()) or 1.0)

    def forward(self, embeddings: Tensor) -> Tensor:
        return self.layers((embeddings - self.centre).div_(self.scale)).float()


class HeadProbe(Probe):
    """The head as a model for the trainer. Its input is the embedding."""

    reads_patches = False

    def __init__(self, classifier: CalibratedClassifier) -> None:
        super().__init__()
        self.classifier = classifier

    def embed(self, clips: Clips) -> Tensor:
        return clips.tokens


def stored_classifier(run: Run, weights: dict[str, Tensor]) -> CalibratedClassifier:
    mine = {
        name.removeprefix("classifier."): value for name, value in weights.items() if name.startswith("classifier.")
    }
    with seeded(0, torch.device("cpu")):
        classifier = CalibratedClassifier(
            len(mine["centre"]), len(run.classes), CalibrationSettings.of(run.identity).head
        )
    classifier.load_state_dict(mine)
    return classifier
