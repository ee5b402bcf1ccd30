"""The clips of an experiment as the manifest has them: one task and split, and the views to train on."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import Manifest, distinct
from tmask_cache.manifest.fingerprint import view_digests
from tmask_cache.settings import Split
from tmask_cache.system.records import Value

CLIP_COLUMNS = ("video", "start_frame", "end_frame", "view", "subject", "event", "part", "label")
"""Of a predictions table. `logits` follows; a probe adds `short`, `masked_share` and `embedding`."""


class LeftOut(Value):
    """Clips of one view and part that were not used as annotated."""

    missing: int = 0
    too_short: int = 0
    zero_length: int = 0
    trimmed: int = 0

    def __add__(self, other: "LeftOut") -> "LeftOut":
        return LeftOut(**{name: count + getattr(other, name) for name, count in self})

    def summary(self) -> str:
        words = {
            "missing": "left out as not in the cache",
            "too_short": "left out as too short",
            "zero_length": "left out as empty",
            "trimmed": "trimmed at the video's end",
        }
        return ", ".join(f"{count:,} {words[name]}" for name, count in self if count)


def label_numbers(labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Each label's place in `classes`. Labels that are not there get numbers past its end, and are never predicted."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*classes, *sorted(set(labels))]))}
    return np.array([numbers[label] for label in labels], np.int64)


def training_views(manifest: Manifest, task: str, split: int, typed: Sequence[str]) -> list[str]:
    present = distinct(manifest.select(task, split, parts=["train"])["view"])
    if not typed:
        if manifest.default_train_view and manifest.default_train_view in present:
            return [manifest.default_train_view]
        if len(present) > 1:
            raise UserError(f"Several views have training clips: {some(present, 20)}. Give --train-view NAME, or all.")
        if present:
            return present
    named = manifest.view_names(typed)
    views = [view for view in present if view in named]
    if not views or (len(views) < len(named) and "all" not in typed):
        lacking = some(view for view in named if view not in present)
        raise UserError(f"There are no training clips for {lacking}. Views that have some: {some(present) or 'none'}.")
    return views


class Selection:
    """It needs neither videos nor a cache. `CachedClips` and `FileClips` join it with a source of rows."""

    def __init__(self, manifest: Manifest, task: str | None, split: Split | None, train_view: Sequence[str]) -> None:
        self.manifest = manifest
        self.task, self.split = manifest.resolve(task, split)
        typed = [train_view] if isinstance(train_view, str) else train_view
        self.train_views = training_views(manifest, self.task, self.split, typed)
        self._view_digests: dict[str, str] = {}

    def clips(self, views: Sequence[str] = (), parts: Sequence[str] = ()) -> pa.Table:
        return self.manifest.select(self.task, self.split, views, parts)

    def scored_views(self, typed: Sequence[str] = ()) -> list[str]:
        """The named views; by default all views and the training views."""
        return self.manifest.view_names([typed] if isinstance(typed, str) else typed or ["all", *self.train_views])

    def empty_clips(self, view: str, part: str) -> int:
        return self.manifest.left_out_count(self.task, self.split, view, part)

    def annotations(self, test_views: Sequence[str] = ()) -> dict[str, str]:
        """A digest of each training view's annotations, and of these views'."""
        if not self._view_digests:
            self._view_digests.update(view_digests(self.clips()))
        return {view: self._view_digests[view] for view in (*self.train_views, *test_views)}
