"""Hard-sample mining."""

from torch import Tensor
from torch.nn import functional as F


def hard_samples(logits: Tensor, labels: Tensor, ratio: float) -> Tensor:
    """The numbers of the samples whose loss exceeds `ratio` times the mean."""
    losses = F.cross_entropy(logits, labels, reduction="none")
    return (losses > ratio * losses.mean()).nonzero()[:, 0]
