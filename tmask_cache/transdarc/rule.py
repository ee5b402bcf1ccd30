"""Latent space calibration: new samples for each class, moved channel by channel along the way to a common class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tmask_cache.transdarc.settings import CalibrationSettings


@dataclass(frozen=True)
class Samples:
    embeddings: Tensor
    """[samples, dim]: the plain clips, their variants, then what was generated."""
    labels: Tensor
    real: int
    """How many of them come from the base model."""


def common_threshold(counts: Tensor, eta: int) -> int:
    """`eta`, or where no class reaches it, the count that makes the more frequent half common, with its ties."""
    return eta if counts.max() >= eta else int(counts.sort(descending=True).values[(len(counts) - 1) // 2])


def quotas(common: Tensor, settings: CalibrationSettings) -> Tensor:
    """How many samples one branch generates for each class."""
    return torch.where(common, settings.common_samples, settings.rare_samples)


def calibrate(x: Tensor, mu: Tensor, generator: torch.Generator) -> Tensor:
    omega = torch.randn(x.shape, generator=generator)
    omega /= omega.abs().amax(1, keepdim=True)
    return x + omega * (mu - x)


def generate(
    embeddings: Tensor, labels: Tensor, common: Tensor, settings: CalibrationSettings, seed: int, out: Tensor
) -> None:
    """Fill `out` with one branch's samples, class by class."""
    means = torch.stack([embeddings[labels == label].mean(0) for label in common.nonzero()[:, 0]])
    # Centred, because cdist expands the square and would lose the distances to a large shared offset.
    distances = torch.cdist(embeddings - means.mean(0), means - means.mean(0))
    nearest = distances.topk(min(settings.neighbours, len(means)), largest=False).indices
    seeds = torch.randint(2**32, (len(common),), generator=torch.Generator().manual_seed(seed)).tolist()
    for label, rows in enumerate(out.split(quotas(common, settings).tolist())):
        # A stream for each class, so that turning one component off leaves the other's samples as they were.
        generator = torch.Generator().manual_seed(seeds[label])
        members = (labels == label).nonzero()[:, 0]
        drawn = members[torch.randint(len(members), (len(rows),), generator=generator)]
        towards = nearest[drawn, torch.randint(nearest.shape[1], (len(rows),), generator=generator)]
        rows.copy_(calibrate(embeddings[drawn], means[towards], generator))


def sample_count(clips: int, variants: int, common: Tensor, settings: CalibrationSettings) -> int:
    return clips * (1 + variants) + int(quotas(common, settings).sum()) * (2 if variants else 1)


def training_samples(
    embeddings: Tensor, labels: Tensor, common: Tensor, settings: CalibrationSettings, seed: int
) -> Samples:
    """From the training clips' embeddings [1 + variants, clips, dim], of which the first are the plain ones."""
    variants, clips, dim = len(embeddings) - 1, *embeddings.shape[1:]
    branches = [(embeddings[0], labels), (embeddings[1:].flatten(0, 1), labels.repeat(variants))][: 1 + bool(variants)]
    real, generated = clips * (1 + variants), torch.repeat_interleave(quotas(common, settings))
    rows = torch.empty(sample_count(clips, variants, common, settings), dim)
    rows[:real] = embeddings.flatten(0, 1)
    seeds = torch.randint(2**32, (2,), generator=torch.Generator().manual_seed(seed)).tolist()
    for branch, branch_seed, out in zip(branches, seeds, rows[real:].tensor_split(len(branches)), strict=False):
        generate(*branch, common, settings, branch_seed, out)
    return Samples(rows, torch.cat([labels.repeat(1 + variants), generated.repeat(len(branches))]), real)
