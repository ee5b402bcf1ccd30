"""TransDARC's head, and the plain layer that it is compared with."""

import torch
from torch import Tensor, nn

WIDTH = 256
_ROWS_AT_ONCE = 4096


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

    @torch.no_grad()
    def logits(self, embeddings: Tensor) -> Tensor:
        """For any number of embeddings, without dropout, on the device where they are."""
        self.eval()
        pieces = [self(rows.to(self.centre.device)) for rows in embeddings.split(_ROWS_AT_ONCE)]
        return torch.cat(pieces).to(embeddings.device)
