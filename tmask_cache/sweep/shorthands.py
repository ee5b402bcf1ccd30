"""Words in a pipeline that stand for several values, which only the workspace can tell."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow.compute as pc

from tmask_cache.cache.choice import NotExtracted, cached_layers
from tmask_cache.data.selection import training_views
from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import ALL_VIEWS, Manifest
from tmask_cache.settings import CacheChoice, DataSettings, Task
from tmask_cache.workspace import Workspace

EACH, ALL_BUT_EACH = TURNS = ("each", "all-but-each")
DOUBLING = "doubling"


class Turns(NamedTuple):
    """Some views, each of which is in turn the one to train on, or the one to leave out."""

    word: str
    among: Sequence[str] = ()

    def views(self, manifest: Manifest, task: str, split: int) -> list[tuple[str, ...]]:
        views = training_views(manifest, task, split, self.among or [ALL_VIEWS])
        if len(views) < 2:
            raise UserError(
                f"views take turns, so at least two need training clips, and here there is only {views[0]}. "
                + ("Give --train-view for each, or leave it out." if self.among else "Use `train-probe` for one view.")
            )
        return [tuple(view for view in views if (view == turn) == (self.word == EACH)) for turn in views]


def spelt_out(values: dict[str, Any], manifest: Manifest, workspace: Workspace | None) -> Iterator[dict[str, Any]]:
    """A run's values, once for each split, layer, training view and number of shots that they stand for."""
    asked, view = Task(**_picked(values, "task", "split")), values.get("train_view")
    task, splits = manifest.resolve_all(asked.task, asked.split)
    turns = Turns(view) if view in TURNS else view
    runs = [values | {"split": split} for split in splits] if "split" in values else [values]
    if isinstance(turns, Turns):
        by_split = zip(runs, splits, strict=True)
        runs = [run | {"train_view": views} for run, split in by_split for views in turns.views(manifest, task, split)]
    every: dict[str, Sequence[int | None]] = {}
    if values.get("layer") == "all":
        every["layer"] = [None]
        with contextlib.suppress(NotExtracted):  # Planning says what to extract.
            choice = CacheChoice(**_picked(values, "cache", "backbone"))
            every["layer"] = cached_layers(workspace, choice) if workspace else [None]
    if values.get("shots") == DOUBLING:
        # The same points in every split, so that each can be averaged.
        most = max(_largest_class(manifest, run) for run in runs)
        every["shots"] = [*(2**power for power in range((most - 1).bit_length())), most]
    return (
        run | dict(zip(every, chosen, strict=True)) for run in runs for chosen in itertools.product(*every.values())
    )


def _picked(values: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: values[name] for name in names if name in values}


def _largest_class(manifest: Manifest, run: dict[str, Any]) -> int:
    settings = DataSettings(**_picked(run, "task", "split", "train_view"))
    task, split = manifest.resolve(settings.task, settings.split)
    clips = manifest.select(task, split, training_views(manifest, task, split, settings.train_view), ["train"])
    return pc.max(pc.value_counts(clips["label"]).field("counts")).as_py()
