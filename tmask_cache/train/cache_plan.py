"""A model that is to be trained from a cache, whether of tokens or of pixels."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch

from tmask_cache.data.clips import CachedClips
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.record import Run
from tmask_cache.runs.scores import Tested
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.train.learner import Learner, Recipe
from tmask_cache.train.loading import code_of
from tmask_cache.train.model import Model
from tmask_cache.train.plan import Plan
from tmask_cache.train.scoring import Trained, score_runs, tested_on


class CachePlan(Plan):
    def __init__(self, identity: RunIdentity, data: CachedClips, tau: float | None = None) -> None:
        assert identity.lr is not None
        self.identity, self.data, self.tau = identity, data, tau
        self.test, self._code, s = data.scored("test", identity.test_view), code_of(identity), identity
        self.folder = data.workspace.runs / identity.probe_name(data.training_digest, tau, self._code)
        self.recipe = Recipe(
            s.seed, s.epochs, s.batch_size, identity.lr, s.weight_decay, s.balance, s.keep_epoch == "last"
        )

    @abstractmethod
    def load(self, run: Run, device: torch.device) -> Model: ...

    def tested(self) -> Tested:
        return tested_on(self.data, self.test)

    def announce(self, device: torch.device, reading: str) -> None:
        data = self.data
        log.info(
            f"Training on {len(data.train.clips):,} clips of {', '.join(data.train_views)} in {len(data.classes)} "
            f"classes, on {device} in {self.identity.precision}, with {reading}."
        )

    def record(self, learner: Learner) -> tuple[Run, dict[str, Any], list[str]]:
        probe = learner.model.probe
        count = sum(parameter.numel() for parameter in probe.parameters())
        run = unscored_run(self.data, settings={}, tau=self.tau, code=self._code, parameters=count)
        return run, probe.state_dict(), []

    def score(self, runs: Mapping[Self, Run], budget: Budget) -> None:
        trained = [Trained(run, plan.load(run, budget.device), plan.data) for plan, run in runs.items()]
        score_runs(trained, self.test, budget)


def unscored_run(data: CachedClips, **fields: Any) -> Run:
    """The record of a model on these clips, with these further fields."""
    return Run(
        **fields,
        classes=data.classes,
        class_counts=np.bincount(data.labels(data.train.clips)).tolist(),
        manifest=data.annotations(),
        cache_fingerprint=data.cache.identity.fingerprint,
        cache_identity=asdict(data.cache.identity),
        training_data=data.training_digest,
        **clip_lengths(data),
        left_out={"train": data.train.total_left_out, "val": data.val.total_left_out},
    )


def clip_lengths(data: CachedClips) -> dict[str, Any]:
    """`clip_seconds` and `clip_range`, for a run's record."""
    clips = data.train.clips
    names = clips.table["video"].to_pylist()
    times = {name: data.cache.videos[name].microseconds for name in set(names)}
    frame_seconds = np.array([times[name][-1] / max(len(times[name]) - 1, 1) / 1e6 for name in names])
    low, median, high = np.quantile((clips.ends - clips.starts) * frame_seconds, [0.02, 0.5, 0.98]).tolist()
    return {"clip_seconds": median, "clip_range": (low, high)}
