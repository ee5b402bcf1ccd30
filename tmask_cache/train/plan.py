"""A run that is to be made, whatever its model. `execution` carries it out."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from tmask_cache.errors import DamagedFile
from tmask_cache.runs.current import scored_on
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.record import RECORD, Run, read_run
from tmask_cache.runs.scores import Tested
from tmask_cache.system.memory import Budget
from tmask_cache.train.learner import Learner, Recipe
from tmask_cache.train.model import Model
from tmask_cache.train.trainer import Lesson


class Plan(ABC):
    folder: Path
    identity: RunIdentity
    recipe: Recipe
    batch_key: Hashable
    """Equal for runs that can share every batch."""
    heavy = False
    """Whether computing so outweighs reading that sharing batches gains little."""
    base: "Plan | None" = None
    """A run that must be finished first."""

    @property
    def score_key(self) -> Hashable:
        """Equal for runs that can share their test batches, whatever they were trained on."""
        return self.batch_key

    def trained(self) -> Run | None:
        """A run whose record is damaged is of no use, so it is trained again."""
        try:
            return read_run(self.folder) if (self.folder / RECORD).exists() else None
        except DamagedFile:
            return None

    def finished(self) -> Run | None:
        """The run, if it has been trained and has been scored on the test clips as they are now."""
        run = self.trained()
        return run if run and scored_on(run, self.tested()) else None

    @abstractmethod
    def tested(self) -> Tested: ...

    def model_bytes(self) -> int:
        """What this run adds to those that it trains with."""
        return 0

    @abstractmethod
    def prepare(self, plans: Sequence[Self], budget: Budget) -> tuple[list[Model], Lesson]:
        """For plans with this one's `batch_key`: a fresh model for each, and what they are all trained on."""

    @abstractmethod
    def record(self, learner: Learner) -> tuple[Run, dict[str, Any], list[str]]:
        """The run without its scores, the weights to store, and the names of any files that were written for it."""

    @abstractmethod
    def score(self, runs: Mapping[Self, Run], budget: Budget) -> None:
        """Score and save the trained runs of plans that share this one's `batch_key` or `score_key`."""
