"""What a run got right and wrong, clip by clip."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from tmask_cache.runs.chance import lead_over_guessing
from tmask_cache.runs.predictions import vectors
from tmask_cache.runs.record import Run
from tmask_cache.runs.scores import part_of


@dataclass(frozen=True)
class Outcomes:
    """One entry per clip of one part."""

    clips: pa.Table
    """What names each clip."""
    views: np.ndarray
    labels: np.ndarray
    predicted: np.ndarray
    subjects: np.ndarray
    """Empty text where the manifest names none."""
    short: np.ndarray | None
    masked_share: np.ndarray | None

    @classmethod
    def read(cls, run: Run, part: str) -> "Outcomes":
        table = part_of(run.predictions(), part)

        def optional(name: str) -> np.ndarray | None:
            return table[name].to_numpy() if name in table.column_names else None

        views, labels, subjects = (
            np.array(table[name].fill_null("").to_pylist(), str) for name in ("view", "label", "subject")
        )
        predicted = np.array(run.classes)[vectors(table, "logits").argmax(1)]
        clips = table.select(["video", "start_frame", "end_frame", "view", "label"])
        return cls(clips, views, labels, predicted, subjects, optional("short"), optional("masked_share"))

    @property
    def correct(self) -> np.ndarray:
        return self.predicted == self.labels

    @cached_property
    def leads(self) -> dict[str, float]:
        """Over guessing, by view."""
        views = {view: self.views == view for view in set(self.views)}
        return {view: lead_over_guessing(self.predicted[clips], self.labels[clips]) for view, clips in views.items()}

    def within(self, views: Sequence[str]) -> np.ndarray:
        return np.isin(self.views, views)

    def mean(self, values: np.ndarray, chosen: np.ndarray, views: Sequence[str], pooled: bool) -> float | None:
        """Of `values` over the chosen clips: of all these views together, or in each view and then over the views."""
        groups = [self.within(views)] if pooled else [self.views == view for view in views]
        means = [values[clips].mean() for group in groups if (clips := group & chosen).any()]
        return float(np.mean(means)) if means else None
