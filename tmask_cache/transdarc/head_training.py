"""Training TransDARC's head on samples that lie in memory."""

import math
import time

import numpy as np
import torch
from torch import Tensor

from tmask_cache.probes.base import Probe
from tmask_cache.settings import ProbeSettings
from tmask_cache.system.progress import progress
from tmask_cache.train.heads import Head
from tmask_cache.train.learner import Learner
from tmask_cache.train.optimiser import schedule
from tmask_cache.transdarc.head import CalibratedClassifier
from tmask_cache.transdarc.mining import hard_samples
from tmask_cache.transdarc.rule import Samples
from tmask_cache.transdarc.settings import CalibrationSettings


def train_head(
    samples: Samples,
    clips: int,
    validation: Tensor,
    validation_labels: np.ndarray,
    settings: CalibrationSettings,
    device: torch.device,
) -> Learner:
    """The first `clips` samples are the plain training clips. The learner's `best` holds the chosen epoch's weights."""
    assert settings.seed is not None
    counts = torch.bincount(samples.labels).numpy()
    embeddings, labels, validation = samples.embeddings.to(device), samples.labels.to(device), validation.to(device)
    per_epoch = math.ceil(len(labels) / settings.batch_size)
    updates = settings.epochs * per_epoch

    def train_on(rows: Tensor, first_update: int, advancing: bool) -> float:
        classifier.train()
        losses = []
        for number, batch in enumerate(rows[torch.randperm(len(rows)).to(device)].split(settings.batch_size)):
            with torch.autocast(device.type, torch.bfloat16, enabled=settings.precision == "bfloat16"):
                loss = learner.loss(embeddings.index_select(0, batch), labels[batch])
            (loss / len(batch)).backward()
            learner.optimiser.step(settings.lr * schedule(first_update + number * advancing, updates))
            losses.append(loss.detach())
        return torch.stack(losses).sum().item() / len(rows)

    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        progress("Training TransDARC's head", settings.epochs * len(labels), "samples") as advance,
    ):
        torch.manual_seed(settings.seed)
        probe = Probe()
        probe.classifier = classifier = CalibratedClassifier(
            embeddings.shape[1], len(counts), settings.head, settings.dropout
        )
        classifier.measure(samples.embeddings[:clips])
        own = ProbeSettings(epochs=settings.epochs, weight_decay=settings.weight_decay)
        learner, began = Learner(Head(probe), own, counts, device), time.perf_counter()
        for epoch in range(settings.epochs):
            loss = train_on(torch.arange(len(labels), device=device), epoch * per_epoch, advancing=True)
            hard = labels[:0]
            if settings.mine_every and (epoch + 1) % settings.mine_every == 0:
                hard = hard_samples(classifier.logits(embeddings), labels, settings.hard_ratio)
            if len(hard):
                train_on(hard, epoch * per_epoch, advancing=False)
            logits = classifier.logits(validation).cpu().numpy() if len(validation) else None
            learner.end_epoch(loss, logits, validation_labels)
            learner.curve[-1]["hard_samples"] = len(hard)
            advance(len(labels))
            if learner.diverged:
                break
        learner.seconds = time.perf_counter() - began
    return learner
