"""One model's progress through training, and its checkpoint."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tmask_cache.errors import DamagedFile
from tmask_cache.runs.metrics import cross_entropy, score
from tmask_cache.system.progress import log
from tmask_cache.system.tensors import load_tensors, save_tensors
from tmask_cache.train.model import Model
from tmask_cache.train.optimiser import OPTIMISERS, fresh_state

# A model that ends with this many times the loss of guessing has blown up, even if its numbers are still finite.
_DIVERGED_LOSS = 10


@dataclass(frozen=True)
class Recipe:
    """Models that train together agree in the first three."""

    seed: int
    epochs: int
    batch_size: int
    lr: float
    weight_decay: float
    balance: bool = False
    keep_last: bool = False
    optimiser: str = "adamw"


class Learner:
    def __init__(
        self,
        model: Model,
        recipe: Recipe,
        class_counts: np.ndarray,
        device: torch.device,
        checkpoint: Path | None = None,
    ) -> None:
        self.model, self.recipe, self._checkpoint = model, recipe, checkpoint
        parameters = dict(model.probe.to(device).named_parameters())
        self._frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
        trained = {name: parameter for name, parameter in parameters.items() if name not in self._frozen}
        self.optimiser_state = fresh_state(trained, OPTIMISERS[recipe.optimiser].STATE)
        self._chance_loss = math.log(max(len(class_counts), 2))
        self.prior = np.log(class_counts / class_counts.sum()) * recipe.balance
        """Added to the logits in training, so that the plain logits aim at balanced accuracy."""
        self.curve: list[dict[str, Any]] = []
        self.best: dict[str, Tensor] = {}
        self.best_epoch = 0
        self.seconds = 0.0
        if checkpoint and checkpoint.exists():
            self._resume(checkpoint)

    @property
    def diverged(self) -> bool:
        last = self.curve[-1] if self.curve else {"train_loss": 0.0}
        blown_up = len(self.curve) == self.recipe.epochs and last["train_loss"] > _DIVERGED_LOSS * self._chance_loss
        return blown_up or not all(math.isfinite(value) for value in last.values())

    def end_epoch(self, entry: dict[str, Any], logits: np.ndarray | None, labels: np.ndarray) -> None:
        """Keep the weights with the best balanced validation accuracy, then loss; or else the last."""
        entry = {"epoch": len(self.curve) + 1, **entry}
        if logits is not None:
            scores, loss = score(logits, labels), cross_entropy(logits, labels)
            entry |= {"val_loss": loss, "val_balanced": scores.balanced, "val_top1": scores.top1}
        self.curve.append(entry)
        if (
            logits is None
            or self.recipe.keep_last
            or not self.best
            or _merit(entry) > _merit(self.curve[self.best_epoch - 1])
        ):
            self.best = {name: value.clone() for name, value in self._trained().items()}
            self.best_epoch = len(self.curve)

    def take_best(self) -> None:
        self.model.probe.eval().load_state_dict(self.best, strict=False)

    def save_checkpoint(self) -> None:
        if self._checkpoint:
            groups = {"probe": self._trained(), "optimiser": self.optimiser_state, "best": self.best}
            tensors = {f"{group}/{name}": value for group, values in groups.items() for name, value in values.items()}
            progress = {"curve": self.curve, "best_epoch": self.best_epoch, "seconds": self.seconds}
            save_tensors(self._checkpoint, tensors, progress=progress)

    def _trained(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.model.probe.state_dict().items() if name not in self._frozen}

    def _resume(self, checkpoint: Path) -> None:
        try:
            tensors, (progress,) = load_tensors(checkpoint, "pt", "progress")
        except DamagedFile:
            log.info(f"{checkpoint} is damaged. Training starts again, and gives the same result.")
            return
        for group, values in (("probe", self._trained()), ("optimiser", self.optimiser_state)):
            for name, value in values.items():
                # The first release counted the steps once for all weights.
                value.copy_(tensors[key if (key := f"{group}/{name}") in tensors else "optimiser/updates"])
        self.best = {name: tensors[f"best/{name}"] for name in self._trained()}
        self.curve, self.best_epoch, self.seconds = progress["curve"], progress["best_epoch"], progress["seconds"]
        log.info(f"Resuming {checkpoint.parent.name} after epoch {len(self.curve)}.")


def _merit(entry: dict[str, Any]) -> tuple[float, float]:
    return round(entry["val_balanced"], 9), -entry["val_loss"]
