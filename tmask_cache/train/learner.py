"""One probe's progress through training, and its checkpoint."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from tmask_cache.runs.metrics import score
from tmask_cache.settings import ProbeSettings
from tmask_cache.system.files import replacing
from tmask_cache.system.progress import log
from tmask_cache.train.heads import Head
from tmask_cache.train.optimiser import AdamW

# A probe that ends with this many times the loss of guessing has blown up, even if its numbers are still finite.
_DIVERGED_LOSS = 10


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    """Over the clips whose class was trained."""
    known = labels < logits.shape[1]
    return (
        F.cross_entropy(torch.from_numpy(logits[known]), torch.from_numpy(labels[known])).item() if known.any() else 0
    )


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    with replacing(path) as partial:
        save_file(
            {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()},
            partial,
            metadata,
        )


class Learner:
    def __init__(
        self,
        head: Head,
        settings: ProbeSettings,
        class_counts: np.ndarray,
        device: torch.device,
        checkpoint: Path | None = None,
    ) -> None:
        self.head, self.settings, self.checkpoint = head, settings, checkpoint
        head.probe.to(device)
        self.optimiser = AdamW(head.probe, settings.weight_decay)
        self._chance_loss = math.log(max(len(class_counts), 2))
        prior = torch.from_numpy(class_counts / class_counts.sum()).float().to(device)
        self._adjustment = prior.log() if settings.balance else None
        self.curve: list[dict[str, Any]] = []
        self.best: dict[str, Tensor] = {}
        self.best_epoch = 0
        self.seconds = 0.0
        if checkpoint and checkpoint.exists():
            self._resume(checkpoint)

    @property
    def diverged(self) -> bool:
        last = self.curve[-1] if self.curve else {"train_loss": 0.0}
        blown_up = len(self.curve) == self.settings.epochs and last["train_loss"] > _DIVERGED_LOSS * self._chance_loss
        return blown_up or not all(math.isfinite(value) for value in last.values())

    def loss(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        """Summed over the clips. With the prior added in training, the plain logits aim at balanced accuracy."""
        logits = self.head.probe.classifier(embeddings)
        return F.cross_entropy(
            logits if self._adjustment is None else logits + self._adjustment, labels, reduction="sum"
        )

    def end_epoch(self, train_loss: float, logits: np.ndarray | None, labels: np.ndarray) -> None:
        """Keep the weights with the best balanced validation accuracy, then loss; without validation, the last."""
        entry: dict[str, Any] = {"epoch": len(self.curve) + 1, "train_loss": train_loss}
        if logits is not None:
            scores = score(logits, labels)
            entry |= {
                "val_loss": cross_entropy(logits, labels),
                "val_balanced": scores.balanced,
                "val_top1": scores.top1,
            }
        self.curve.append(entry)
        if logits is None or not self.best or _merit(entry) > _merit(self.curve[self.best_epoch - 1]):
            self.best = {name: value.clone() for name, value in self.head.probe.state_dict().items()}
            self.best_epoch = len(self.curve)

    def save_checkpoint(self) -> None:
        if self.checkpoint:
            groups = {"probe": self.head.probe.state_dict(), "optimiser": self.optimiser.state, "best": self.best}
            tensors = {f"{group}/{name}": value for group, own in groups.items() for name, value in own.items()}
            progress = {"curve": self.curve, "best_epoch": self.best_epoch, "seconds": self.seconds}
            save_tensors(self.checkpoint, tensors, {"progress": json.dumps(progress)})

    def _resume(self, checkpoint: Path) -> None:
        try:
            with safe_open(checkpoint, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
                progress = json.loads(file.metadata()["progress"])
        except SafetensorError:
            log.info(f"{checkpoint} is damaged. Training starts again, and gives the same result.")
            return
        weights = self.head.probe.state_dict()
        for group, own in (("probe", weights), ("optimiser", self.optimiser.state)):
            for name, value in own.items():
                value.copy_(tensors[f"{group}/{name}"])
        self.best = {name: tensors[f"best/{name}"].clone() for name in weights}
        self.curve, self.best_epoch, self.seconds = progress["curve"], progress["best_epoch"], progress["seconds"]
        log.info(f"Resuming {checkpoint.parent.name} after epoch {len(self.curve)}.")


def _merit(entry: dict[str, Any]) -> tuple[float, float]:
    return round(entry["val_balanced"], 9), -entry["val_loss"]
