"""A probe that is trained on a run's own clips and on the windows that the run has labelled."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from scipy.special import softmax

from tmask_cache.data.clip_set import ClipSet, locate_clips
from tmask_cache.data.clips import CachedClips
from tmask_cache.manifest.clips import flags
from tmask_cache.manifest.draft import finished
from tmask_cache.runs.adaptation import PAIRS, name_of_adapted, write_pairs
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.predictions import vectors
from tmask_cache.runs.record import Run
from tmask_cache.system.memory import Budget
from tmask_cache.train.learner import Learner
from tmask_cache.train.model import Model
from tmask_cache.train.probe_plan import ProbePlan
from tmask_cache.train.trainer import Lesson


class AdaptationPlan(ProbePlan):
    def __init__(self, base: Run, identity: RunIdentity, data: CachedClips, windows: pa.Table | None) -> None:
        """`windows` have their `label` and `logits`. A run that is trained already needs none."""
        super().__init__(identity, data, base.tau, None)
        self._threshold_name, self._windows = base.threshold, windows
        self.folder = self.batch_key = data.workspace.runs / name_of_adapted(identity, base, self._code)

    @property
    def _inherited(self) -> pa.Table:
        assert self._windows is not None
        return self._windows.filter(~flags(self._windows["own"]))

    def training_clips(self) -> ClipSet:
        data, s = self.data, self.identity
        both = pa.concat_tables(map(finished, (super().training_clips().table, self._inherited)))
        clips = locate_clips(both, data.cache, data.sampling)[0].with_variants(data.cache, s.augment, s.flip)
        # The windows have no augmented variants, and stand in for them.
        original = np.repeat(np.arange(len(both)) < len(data.train.clips), clips.pools.sizes)
        return replace(clips, rows=np.where(original, clips.rows, clips.rows[0]))

    def announce(self, device: torch.device, reading: str) -> None:
        super().announce(device, f"the other cameras' {len(self._inherited):,} clips too, and {reading}")

    def prepare(self, plans: Sequence[Self], budget: Budget) -> tuple[list[Model], Lesson]:
        models, lesson = super().prepare(plans, budget)
        known = np.eye(len(self.data.classes))[self.data.labels(self.data.train.clips)]
        # Soft, since the run's second and third guesses are often right where its first is wrong.
        guessed = softmax(vectors(self._inherited, "logits"), axis=1)
        return models, replace(lesson, targets=np.concatenate([known, guessed], dtype=np.float32))

    def record(self, learner: Learner) -> tuple[Run, dict[str, Any], list[str]]:
        run, weights, written = super().record(learner)
        write_pairs(self.folder, self._windows)
        return run.model_copy(update={"threshold": self._threshold_name}), weights, [*written, PAIRS]
