"""`info`: what a workspace holds, and what is still missing."""

import os
from dataclasses import field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.choice import cache_paths
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.reader import TokenCache
from tmask_cache.commands.list import RunState, run_states
from tmask_cache.data.clip_set import locate_clips
from tmask_cache.errors import CacheError, UserError
from tmask_cache.manifest.clips import Manifest, distinct
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.options import cache_options, data_options, task_options
from tmask_cache.runs.thresholds import Threshold, stored_thresholds
from tmask_cache.settings import DataSettings, Sampling, Task
from tmask_cache.system.command_line import command_line, in_workspace, suggested
from tmask_cache.system.describe import describe_device
from tmask_cache.system.files import PathLike, digest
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
    edited_sources: list[Path]
    """Tables that have changed since their import."""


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
    """`problem` has the cause and the remedy for one whose `status` is outdated or damaged."""
    next: str
    """The command to type."""
    device: str
    """The one that commands will use, and why."""
    damage: list[str]
    """Of the manifest and the thresholds."""


def workspace_info(task: Task | None = None, workspace: PathLike | None = None) -> Overview:
    task, where = task or Task(), Workspace(workspace)
    manifest, described, clips, damage = None, None, None, []
    try:
        manifest = load_manifest(where) if where.manifest.exists() else None
    except UserError as error:
        damage.append(str(error))
    if manifest:
        name, split = manifest.resolve(task.task, task.split)
        clips = manifest.select(name, split)
        described = ManifestInfo(
            kind=manifest.kind,
            root=manifest.root,
            tasks=manifest.tasks,
            task=name,
            splits=manifest.splits(name),
            split=split,
            classes=len(distinct(clips["label"])),
            clips=_counts(clips),
            missing_videos=sum(not manifest.path(video).exists() for video in distinct(clips["video"])),
            edited_sources=manifest.edited_sources(),
        )
    caches = [_cache_info(path, clips) for path in cache_paths(where)]
    (thresholds, damaged), runs = stored_thresholds(where), run_states(where, manifest)
    if not manifest or not described:
        following = command_line("import driveact ROOT", replace=bool(damage))
    elif described.edited_sources:
        following = command_line("import", *manifest.command)
    elif any(cache.damage for cache in caches):
        following = command_line("verify --repair")
    else:
        following = _refresh(runs) or _onward(where, manifest, described, caches, thresholds, runs)
    shown = {"name", "mode", "delta", "tau", "masked_fraction", "settings"}
    return Overview(
        workspace=where.root,
        manifest=described,
        caches=caches,
        thresholds=[threshold.model_dump(include=shown) for threshold in thresholds],
        runs=[
            {"name": state.folder.name, "status": state.status, "problem": state.problem}
            | (state.run.model_dump(include={"settings", "test"}) if state.run else {})
            for state in runs
        ],
        next=in_workspace(following, None if workspace is None else os.fspath(workspace)),
        device=describe_device(),
        damage=[*damage, *damaged.values()],
    )


def _refresh(runs: list[RunState]) -> str | None:
    """What mends the first outdated run that has not been made again."""
    current = {digest(state.run.identity.method()) for state in runs if state.run and state.status != "outdated"}
    waiting = (s for s in runs if s.run and s.status == "outdated" and digest(s.run.identity.method()) not in current)
    return next((line for state in waiting for line in suggested(state.problem or "")), None)


def _onward(
    workspace: Workspace,
    manifest: Manifest,
    described: ManifestInfo,
    caches: list[CacheInfo],
    thresholds: list[Threshold],
    runs: list[RunState],
) -> str:
    """The first step of extract, fit-threshold, train-probe and report that has not been taken."""
    if any(state.status == "done" for state in runs):
        return command_line("report")
    task = task_options(manifest, described.task, described.split)
    layouts = {cache.name: Layout.read(workspace.caches / cache.name) for cache in caches}
    choices = [
        (layouts[cache.name], sampling, cache.ready.get(sampling.options(), {}), view)
        for cache in caches
        if not layouts[cache.name].identity.is_pixels
        for sampling in layouts[cache.name].samplings
        for view in dict.fromkeys([manifest.default_train_view or "", *manifest.views])
    ]
    steps = []
    for layout, sampling, ready, view in choices:
        if not ready.get(view, {}).get("train"):
            continue
        needed = [(view, "train"), (view, "val"), *((name, "test") for name in ready if "test" in ready[name])]
        lacking = any(ready[name].get(part) != described.clips[name].get(part) for name, part in needed)
        if lacking and not described.missing_videos:
            continue
        clips: dict[str, Any] = {"task": described.task, "split": described.split, "train_view": [view]}
        clips |= {"cache": layout.path.name, **sampling.model_dump()}
        options = data_options(workspace, manifest, layout.path, DataSettings(**clips, exclude_missing=lacking))
        if any(threshold.settings.items() >= clips.items() for threshold in thresholds):
            return command_line("train-probe --probe step", **options)
        steps.append(command_line("fit-threshold", **options))
    steps += [command_line("extract", **cache_options(workspace, c[0].path, c[1]), **task) for c in choices[:1]]
    return steps[0] if steps else command_line("extract", **task)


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
    rows, identity = len(cache.index.used), cache.identity
    return CacheInfo(path.name, identity.summary(), rows * identity.tubelet, rows * cache.layout.frame_bytes, ready)


def _ready(cache: TokenCache, clips: pa.Table, sampling: Sampling) -> pa.Table:
    located, faults = locate_clips(clips, cache, sampling)
    needed, held = located.cached_frames(pc.equal(located.table["part"], "train").to_numpy())
    return located.table.filter((needed == held) & ~np.isin(np.arange(len(located)), list(faults)))
