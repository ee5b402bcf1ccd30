"""What a run got right and wrong, clip by clip."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from tmask_cache.data.selection import label_numbers
from tmask_cache.manifest.clips import codes, distinct
from tmask_cache.runs.metrics import label_ranks
from tmask_cache.runs.predictions import vectors
from tmask_cache.runs.record import Run
from tmask_cache.runs.scores import part_of

_NAMING = ("video", "start_frame", "end_frame", "view", "label")
_KEPT = (*_NAMING, "subject", "event", "short", "masked_share")
COLUMNS = [*_KEPT, "part", "logits"]
"""Of the predictions. The embeddings are most of their size."""


@dataclass(frozen=True)
class Outcomes:
    """One entry per clip of one part."""

    table: pa.Table
    """The predictions without their vectors."""
    classes: Sequence[str]
    choices: np.ndarray
    """The number of the predicted class."""
    ranks: np.ndarray
    """How many classes were preferred to the clip's own."""

    @classmethod
    def of(cls, predictions: pa.Table, classes: Sequence[str]) -> "Outcomes":
        logits, labels = vectors(predictions, "logits"), predictions["label"]
        ranks = label_ranks(logits, label_numbers(distinct(labels), classes)[codes(labels)])
        table = predictions.select([name for name in _KEPT if name in predictions.column_names])
        return cls(table, classes, logits.argmax(1), ranks)

    @classmethod
    def read(cls, run: Run, part: str = "test") -> "Outcomes":
        return cls.of(part_of(run.predictions(COLUMNS), part), run.classes)

    def __getitem__(self, rows: np.ndarray) -> "Outcomes":
        return Outcomes(self.table.take(rows), self.classes, self.choices[rows], self.ranks[rows])

    def of_view(self, view: str) -> "Outcomes":
        return self[np.flatnonzero(self.views == view)]

    @property
    def clips(self) -> pa.Table:
        """What names each clip."""
        return self.table.select(_NAMING)

    @cached_property
    def views(self) -> np.ndarray:
        return texts(self.table["view"])

    @cached_property
    def labels(self) -> np.ndarray:
        return texts(self.table["label"])

    @property
    def predicted(self) -> np.ndarray:
        return np.array(self.classes)[self.choices]

    @property
    def correct(self) -> np.ndarray:
        return self.ranks == 0

    def within(self, views: Sequence[str]) -> np.ndarray:
        return np.isin(self.views, views)

    def mean(self, values: np.ndarray, chosen: np.ndarray, views: Sequence[str], pooled: bool) -> float | None:
        """Of `values` over the chosen clips: of all these views together, or in each view and then over the views."""
        groups = [self.within(views)] if pooled else [self.views == view for view in views]
        means = [values[clips].mean() for group in groups if (clips := group & chosen).any()]
        return float(np.mean(means)) if means else None


def texts(column: pa.ChunkedArray) -> np.ndarray:
    """With empty text for null."""
    return np.array([*distinct(column), ""], str)[codes(column)]


def row_numbers(table: pa.Table) -> np.ndarray:
    """Equal for equal rows."""
    numbers = np.zeros(len(table), np.int64)
    for column in table.columns:
        numbers = np.unique(numbers * (len(table) + 1) + codes(column) + 1, return_inverse=True)[1]
    return numbers


def on_shared_clips(runs: Sequence[Outcomes]) -> list[Outcomes]:
    """Each cut down to the clips that all have, in one order.

    A span that is listed several times is paired in its order, and only where all have it equally often.
    """
    if all(run.clips.equals(runs[0].clips) for run in runs):
        return list(runs)
    names = pa.concat_tables([run.clips for run in runs], promote_options="default")
    if names["start_frame"].null_count or names["end_frame"].null_count:
        # Another model's outputs were scored without the videos, so spans in seconds were never turned into frames.
        names = names.drop_columns(["start_frame", "end_frame"])
    keys = np.split(row_numbers(names), np.cumsum([len(run.table) for run in runs[:-1]]))
    counts = np.stack([np.bincount(of_run, minlength=len(names)) for of_run in keys])
    shared, orders = (counts == counts[0]).all(0), (np.argsort(of_run, kind="stable") for of_run in keys)
    return [run[order[shared[of_run[order]]]] for run, of_run, order in zip(runs, keys, orders, strict=True)]
