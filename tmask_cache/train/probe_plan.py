"""A probe that is to be trained from a cache."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from tmask_cache.data.batches import clip_source
from tmask_cache.data.clips import CachedClips
from tmask_cache.probes.base import Shape
from tmask_cache.probes.catalogue import build_probe, probe_class
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.record import Run
from tmask_cache.runs.scores import Tested
from tmask_cache.runs.thresholds import Threshold
from tmask_cache.system.hardware import DTYPES
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.tmask.rules import Mask
from tmask_cache.train.learner import Learner, Recipe
from tmask_cache.train.loading import code_of, load_probe
from tmask_cache.train.memory import plan_pace, weight_bytes
from tmask_cache.train.model import Model, needs_of
from tmask_cache.train.plan import Plan
from tmask_cache.train.scoring import score_runs, tested_on
from tmask_cache.train.thresholds import middle_windows
from tmask_cache.train.trainer import Lesson

_CLIPS_FOR_RMS = 4
# Weak, since clips that stay alive keep their cache from being removed.
_SHAPES: WeakKeyDictionary[CachedClips, Shape] = WeakKeyDictionary()


class ProbePlan(Plan):
    def __init__(
        self, identity: RunIdentity, data: CachedClips, tau: float | None, threshold: Threshold | None
    ) -> None:
        assert identity.lr is not None
        self.identity, self.data, self.tau, self.threshold = identity, data, tau, threshold
        self.test, self._code, s = data.scored("test", identity.test_view), code_of(identity), identity
        self.folder = data.workspace.runs / identity.probe_name(data.training_digest, tau, self._code)
        self.recipe = Recipe(
            s.seed, s.epochs, s.batch_size, identity.lr, s.weight_decay, s.balance, s.keep_epoch == "last"
        )
        kind = probe_class(identity.probe)
        self.heavy = kind.attends_between_tokens
        schedule = s.seed, s.epochs, s.batch_size, s.precision
        self.batch_key = data.settings, s.shots, *schedule, s.augment, s.flip, s.test_view, kind.reads_patches

    def tested(self) -> Tested:
        return tested_on(self.data, self.test)

    @property
    def _shape(self) -> Shape:
        if self.data not in _SHAPES:
            _SHAPES[self.data] = data_shape(self.data)
        return _SHAPES[self.data]

    def model(self) -> Model:
        s = self.identity
        probe = build_probe(s.probe, self._shape, s.seed, s.probe_option)
        return Model(probe, Mask.of(s.mask, s.mask_option, self.tau), s.train_queries, s.seed, s.precision)

    def model_bytes(self) -> int:
        return weight_bytes(self.model())

    def prepare(self, plans: Sequence[Self], budget: Budget) -> tuple[list[Model], Lesson]:
        data, s, models = self.data, self.identity, [plan.model() for plan in plans]
        pace = plan_pace(models, self._shape, s.batch_size, budget)
        how = needs_of(models), DTYPES[s.precision], budget.device, budget
        training = clip_source(data.cache, data.augmented(s.augment, s.flip), *how)
        validation = clip_source(data.cache, data.val.clips, *how) if len(data.val.clips) else None
        log.info(
            f"Training on {len(data.train.clips):,} clips of {', '.join(data.train_views)} in {len(data.classes)} "
            f"classes, on {budget.device} in {s.precision}, with tokens {training.place}."
        )
        return models, Lesson(training, data.labels(data.train.clips), pace, validation, data.labels(data.val.clips))

    def record(self, learner: Learner) -> tuple[Run, dict[str, Any], list[str]]:
        data, probe = self.data, learner.model.probe
        run = Run(
            settings={},
            classes=data.classes,
            class_counts=np.bincount(data.labels(data.train.clips)).tolist(),
            manifest=data.annotations(),
            cache_fingerprint=data.cache.identity.fingerprint,
            cache_identity=asdict(data.cache.identity),
            training_data=data.training_digest,
            tau=self.tau,
            threshold=self.threshold.name if self.threshold else None,
            code=self._code,
            token_rms=self._shape.token_rms,
            **clip_lengths(data),
            parameters=sum(parameter.numel() for parameter in probe.parameters()),
            left_out={"train": data.train.total_left_out, "val": data.val.total_left_out},
        )
        return run, probe.state_dict(), []

    def score(self, runs: Sequence[Run], budget: Budget) -> None:
        score_runs(runs, [load_probe(run, budget.device) for run in runs], self.data, self.test, budget)


def data_shape(data: CachedClips) -> Shape:
    clips = np.linspace(0, len(data.train.clips) - 1, _CLIPS_FOR_RMS).astype(int)
    rms = np.mean([np.square(tokens.numpy(), dtype=np.float64).mean() for tokens in middle_windows(data, clips)]) ** 0.5
    identity = data.cache.identity
    return Shape(data.sampling.frames, identity.patches, identity.dim, len(data.classes), float(rms) or 1.0)


def clip_lengths(data: CachedClips) -> dict[str, Any]:
    """`clip_seconds` and `clip_range`, for a run's record."""
    clips = data.train.clips
    names = clips.table["video"].to_pylist()
    times = {name: data.cache.videos[name].microseconds for name in set(names)}
    frame_seconds = np.array([times[name][-1] / max(len(times[name]) - 1, 1) / 1e6 for name in names])
    low, median, high = np.quantile((clips.ends - clips.starts) * frame_seconds, [0.02, 0.5, 0.98]).tolist()
    return {"clip_seconds": median, "clip_range": (low, high)}
