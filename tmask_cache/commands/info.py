"""`info`: what a workspace holds, and what is still missing."""

from dataclasses import field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.choice import cache_paths
from tmask_cache.cache.reader import TokenCache
from tmask_cache.data.clip_set import locate_clips
from tmask_cache.errors import CacheError
from tmask_cache.manifest.clips import distinct
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.record import CHECKPOINT, list_runs
from tmask_cache.runs.thresholds import list_thresholds
from tmask_cache.settings import Sampling, Task
from tmask_cache.system.files import PathLike
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace

Counts = dict[str, dict[str, int]]
"""Clips by view, then by part."""


@result
class ManifestInfo:
    kind: str
    root: Path
    tasks: list[str]
    task: str
    splits: list[int]
    split: int
    classes: int
    clips: Counts
    missing_videos: int


@result
class CacheInfo:
    name: str
    summary: str = ""
    frames: int = 0
    bytes: int = 0
    ready: dict[str, Counts] = field(default_factory=dict)
    """By sampling: the clips that have all their frames."""
    damage: str | None = None


@result
class Overview:
    workspace: Path
    manifest: ManifestInfo | None
    caches: list[CacheInfo]
    thresholds: list[dict[str, Any]]
    runs: list[dict[str, Any]]
    next: str
    """The command to type."""


def workspace_info(task: Task | None = None, workspace: PathLike | None = None) -> Overview:
    task, workspace = task or Task(), Workspace(workspace)
    described, clips = None, None
    if workspace.manifest.exists():
        manifest = load_manifest(workspace)
        name, split = manifest.resolve(task.task, task.split)
        clips = manifest.select(name, split)
        missing = sum(not manifest.path(video).exists() for video in distinct(clips["video"]))
        tasks, splits, classes = manifest.tasks, manifest.splits(name), len(distinct(clips["label"]))
        described = ManifestInfo(
            manifest.kind, manifest.root, tasks, name, splits, split, classes, _counts(clips), missing
        )
    caches = [_cache_info(path, clips) for path in cache_paths(workspace)]
    thresholds = [
        threshold.model_dump(include={"name", "mode", "delta", "tau", "masked_fraction", "settings"})
        for threshold in list_thresholds(workspace)
    ]
    runs = [
        {"name": run.name, **run.model_dump(include={"status", "settings", "test"})} for run in list_runs(workspace)
    ]
    runs += [{"name": file.parent.name, "status": "unfinished"} for file in workspace.runs.glob(f"*/{CHECKPOINT}")]
    steps = {
        "import driveact ROOT  (or: import csv FILE, import folder ROOT)": described is None,
        "verify --repair": any(cache.damage for cache in caches),
        "extract": not any(counts for cache in caches for counts in cache.ready.values()),
        "fit-threshold": not thresholds and not runs,
        "train-probe --probe step": not runs,
        "report": True,
    }
    following = next(command for command, due in steps.items() if due)
    return Overview(workspace.root, described, caches, thresholds, runs, f"tmask-cache {following}")


def _counts(clips: pa.Table) -> Counts:
    counts: Counts = {}
    for row in clips.group_by(["view", "part"], use_threads=False).aggregate([([], "count_all")]).to_pylist():
        counts.setdefault(row["view"], {})[row["part"]] = row["count_all"]
    return counts


def _cache_info(path: Path, clips: pa.Table | None) -> CacheInfo:
    try:
        cache = TokenCache(path)
        cache.index.refuse_damage("Some frames are lost")
        samplings = cache.layout.samplings if clips is not None else ()
        ready = {sampling.options(): _counts(_ready(cache, clips, sampling)) for sampling in samplings}
    except CacheError as error:
        return CacheInfo(path.name, damage=str(error))
    frames = len(cache.index.used)
    return CacheInfo(path.name, cache.identity.summary(), frames, frames * cache.layout.frame_bytes, ready)


def _ready(cache: TokenCache, clips: pa.Table, sampling: Sampling) -> pa.Table:
    located, faults = locate_clips(clips, cache, sampling)
    needed, held = located.cached_frames(pc.equal(located.table["part"], "train").to_numpy())
    return located.table.filter((needed == held) & ~np.isin(np.arange(len(located)), list(faults)))
