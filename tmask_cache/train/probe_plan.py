"""A probe that is to be trained from a cache."""

from collections.abc import Hashable, Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch

from tmask_cache.data.batches import clip_source
from tmask_cache.data.clip_set import ClipSet
from tmask_cache.data.clips import CachedClips
from tmask_cache.probes.base import Shape
from tmask_cache.probes.catalogue import build_probe, probe_class
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.record import Run
from tmask_cache.runs.thresholds import Threshold
from tmask_cache.system.files import digest
from tmask_cache.system.hardware import DTYPES
from tmask_cache.system.memory import Budget
from tmask_cache.tmask.rules import Mask, supplied
from tmask_cache.train.cache_plan import CachePlan
from tmask_cache.train.learner import Learner
from tmask_cache.train.loading import load_probe
from tmask_cache.train.memory import plan_pace, weight_bytes
from tmask_cache.train.model import Model, needs_of
from tmask_cache.train.thresholds import middle_windows
from tmask_cache.train.trainer import Lesson
from tmask_cache.train.typical_motion import searches_by_motion, typical_motion

_CLIPS_FOR_RMS = 4
# Weak, since clips that stay alive keep their cache from being removed.
_SHAPES: WeakKeyDictionary[CachedClips, Shape] = WeakKeyDictionary()
_BYTES: dict[tuple[str, Shape], int] = {}


class ProbePlan(CachePlan):
    def __init__(
        self, identity: RunIdentity, data: CachedClips, tau: float | None, threshold: Threshold | None
    ) -> None:
        super().__init__(identity, data, tau)
        self.threshold, s = threshold, identity
        kind = probe_class(identity.probe)
        self.heavy = kind.attends_between_tokens
        schedule = s.seed, s.epochs, s.batch_size, s.precision
        self.batch_key = data.settings, s.shots, *schedule, s.augment, s.flip, s.test_view, kind.reads_patches

    @property
    def score_key(self) -> Hashable:
        """A batch has the random draws of one seed. Users' code may draw, and of the built-in code only a mask does."""
        s, kind = self.identity, probe_class(self.identity.probe)
        if ":" in s.probe + s.mask or "seeds" in supplied(s.mask, s.mask_option):
            return self.batch_key
        return self.data.cache.path, self.data.sampling, self.test.digest, s.precision, kind.reads_patches

    def load(self, run: Run, device: torch.device) -> Model:
        return load_probe(run, device)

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
        """The runs of a sweep have few sizes, and building a probe draws all its weights."""
        kind = digest([self.identity.probe, self._code, self.identity.probe_option]), self._shape
        if kind not in _BYTES:
            _BYTES[kind] = weight_bytes(self.model())
        return _BYTES[kind]

    def training_clips(self) -> ClipSet:
        return self.data.augmented(self.identity.augment, self.identity.flip)

    def prepare(self, plans: Sequence[Self], budget: Budget) -> tuple[list[Model], Lesson]:
        data, s, models = self.data, self.identity, [plan.model() for plan in plans]
        pace = plan_pace(models, self._shape, s.batch_size, budget)
        how = needs_of(models), DTYPES[s.precision], budget.device, budget
        clips = self.training_clips()
        training = clip_source(data.cache, clips, *how)
        validation = clip_source(data.cache, data.val.clips, *how) if len(data.val.clips) else None
        self.announce(budget.device, f"tokens {training.place}")
        return models, Lesson(training, data.labels(clips), pace, validation, data.labels(data.val.clips))

    def record(self, learner: Learner) -> tuple[Run, dict[str, Any], list[str]]:
        run, weights, written = super().record(learner)
        update = {"threshold": self.threshold.name if self.threshold else None, "token_rms": self._shape.token_rms}
        if searches_by_motion(self.identity, self.data.cache.identity):
            update["typical_motion"] = typical_motion(self.data, self._shape.token_rms)
        return run.model_copy(update=update), weights, written


def data_shape(data: CachedClips) -> Shape:
    clips = np.linspace(0, len(data.train.clips) - 1, _CLIPS_FOR_RMS).astype(int)
    rms = np.mean([np.square(tokens.numpy(), dtype=np.float64).mean() for tokens in middle_windows(data, clips)]) ** 0.5
    identity, steps = data.cache.identity, data.train.clips.pools.window
    return Shape(steps, identity.patches, identity.dim, len(data.classes), float(rms) or 1.0)
