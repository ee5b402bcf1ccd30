"""The manifest: which spans of which videos carry which label, for each task and split."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.poses import Pose
from tmask_cache.manifest.sources import SourceFile
from tmask_cache.settings import ALL_SPLITS, Split

DEFAULT = "default"
ALL_VIEWS = "all"
UNKNOWN = "unknown"
"""What `predict` calls a segment whose confidence is too low."""
MAX_ROWS = 10_000_000
Kind = Literal["driveact", "csv", "folder", "table"]

SCHEMA = pa.schema(
    [
        pa.field("video", pa.string(), nullable=False),
        pa.field("label", pa.string(), nullable=False),
        pa.field("view", pa.string(), nullable=False),
        pa.field("subject", pa.string()),
        pa.field("event", pa.string()),
        pa.field("task", pa.string(), nullable=False),
        pa.field("split", pa.int64(), nullable=False),
        pa.field("part", pa.string(), nullable=False),
        pa.field("start_frame", pa.int64()),
        pa.field("end_frame", pa.int64()),
        pa.field("start_seconds", pa.float64()),
        pa.field("end_seconds", pa.float64()),
    ]
)


class EmptyRows(NamedTuple):
    """How many annotation rows of one part held no frames."""

    task: str
    split: int
    view: str
    part: str
    rows: int


class Draw(NamedTuple):
    """How the parts were drawn."""

    seed: int
    folds: int | None


@dataclass(frozen=True)
class Manifest:
    """`table` has one row per (clip, task, split). Ends are exclusive; a null bound is the video's start or end."""

    table: pa.Table
    kind: Kind
    root: Path
    default_task: str = DEFAULT
    default_views: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    left_out: tuple[EmptyRows, ...] = ()
    poses: dict[str, Pose] = field(default_factory=dict)
    view_aliases: dict[str, str] = field(default_factory=dict)
    source: Path | None = None
    """The file or folder that was imported."""
    video_fps: float | None = None
    """The rate of those videos and image folders that state none."""
    draw: Draw | None = None
    """None where the parts were given."""
    background: str | None = None
    """The class made from gaps. Its clips only sample them: it holds for all that lies between other clips."""
    source_files: tuple[SourceFile, ...] = ()
    command: tuple[str | Path, ...] = ()
    """What follows `tmask-cache import` to import the dataset again."""
    default_train_view: str | None = None
    """The view to train on when none is named, if it has training clips."""
    absent_views: tuple[str, ...] = ()
    """Views that the dataset is known to have, and that were not imported."""
    separate_downloads: bool = False
    """Whether each view's videos are a download of their own, so that a user may lack whole views."""

    @cached_property
    def tasks(self) -> list[str]:
        """The default task first."""
        return sorted(distinct(self.table["task"]), key=lambda task: task != self.default_task)

    @cached_property
    def views(self) -> list[str]:
        """The default views first."""
        return [*self.default_views, *(view for view in distinct(self.table["view"]) if view not in self.default_views)]

    def splits(self, task: str) -> list[int]:
        return distinct(self.table["split"].filter(pc.equal(self.table["task"], task)))

    def resolve(self, task: str | None, split: Split | None) -> tuple[str, int]:
        """Fill in the default task and its first split, and refuse ones that do not exist."""
        task, splits = self.resolve_all(task, split)
        if len(splits) > 1:
            raise UserError(
                f"This works on one split at a time. Give --split one of: {some(splits, 20)}. A sweep takes all."
            )
        return task, splits[0]

    def resolve_all(self, task: str | None, split: Split | None) -> tuple[str, list[int]]:
        """The same, where `all` may stand for several splits."""
        task = self.default_task if task is None else task
        if task not in self.tasks:
            raise UserError(f"The manifest has no task {task!r}. Give --task one of: {some(self.tasks)}.")
        splits = self.splits(task)
        if split == ALL_SPLITS:
            return task, splits
        if split is not None and split not in splits:
            raise UserError(f"Task {task!r} has no split {split}. Give --split one of: {some(splits, 20)}.")
        return task, splits[:1] if split is None else [int(split)]

    def view_names(self, typed: Sequence[str]) -> list[str]:
        """The views that a user means, each once. Nothing, or "all", stands for the default views."""
        names: list[str] = []
        for name in typed or [ALL_VIEWS]:
            view = self.view_aliases.get(name, name)
            if name == ALL_VIEWS:
                names += self.default_views or self.views
            elif view in self.views:
                names.append(view)
            else:
                raise UserError(f"The manifest has no view {name!r}. Give all, or one of: {some(self.views, 20)}.")
        return list(dict.fromkeys(names))

    def select(self, task: str, split: int, views: Sequence[str] = (), parts: Sequence[str] = ()) -> pa.Table:
        """The clips of one task and split, in the order of import. Empty `views` or `parts` means every one."""
        keep = pc.and_(pc.equal(self.table["task"], task), pc.equal(self.table["split"], split))
        for column, wanted in (("view", views), ("part", parts)):
            if wanted:
                keep = pc.and_(keep, pc.is_in(self.table[column], pa.array(wanted, pa.string())))
        return self.table.filter(keep)

    def left_out_count(self, task: str, split: int, view: str, part: str) -> int:
        return sum(entry.rows for entry in self.left_out if entry[:4] == (task, split, view, part))

    def edited_sources(self) -> list[Path]:
        """The imported tables that have changed since. One that is gone is not among them."""
        return [file.path for file in self.source_files if file.edited()]

    def path(self, video: str) -> Path:
        return video_path(self.root, video)


def video_path(root: Path, video: str) -> Path:
    return root / (Path(video).expanduser() if video.startswith("~/") else video)


def distinct(column: pa.ChunkedArray | pa.Array) -> list:
    """A column's values, sorted, each once, without null."""
    return pc.unique(column).drop_null().sort().to_pylist()


def codes(column: pa.ChunkedArray) -> np.ndarray:
    """Number a column's values from 0 in sorted order, so that row order does not matter. Null is -1."""
    encoded = column.combine_chunks().dictionary_encode()
    ranks = pc.rank(encoded.dictionary, tiebreaker="first").to_numpy().astype(np.int64) - 1
    return np.append(ranks, -1)[encoded.indices.fill_null(-1).to_numpy()]


def flags(condition: pa.ChunkedArray | pa.Array) -> np.ndarray:
    """An Arrow condition as a NumPy mask, with null as false."""
    return condition.fill_null(False).to_numpy(zero_copy_only=False)
