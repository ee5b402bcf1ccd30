"""The options that a suggested command needs in a workspace, and no others."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tmask_cache.cache.choice import cache_paths, token_cache_paths
from tmask_cache.cache.identity import Identity
from tmask_cache.cache.layout import Layout
from tmask_cache.data.selection import training_views
from tmask_cache.errors import CacheError, UserError
from tmask_cache.manifest.clips import Manifest
from tmask_cache.runs.record import Run
from tmask_cache.settings import DataSettings, ProbeSettings, Sampling
from tmask_cache.system.command_line import command_line
from tmask_cache.workspace import Workspace


def cache_options(workspace: Workspace, cache: Path, sampling: Sampling) -> dict[str, Any]:
    """Those that choose this cache, and this sampling in it."""
    options: dict[str, Any] = {}
    if token_cache_paths(workspace) != [cache]:
        options["cache"] = cache.name if cache in cache_paths(workspace) else cache
    with suppress(CacheError):
        if Layout.read(cache).samplings == (sampling.canonical(),):
            return options
    return options | sampling.canonical().given()


def task_options(manifest: Manifest, task: str | None, split: int | str | None) -> dict[str, Any]:
    splits = manifest.splits(task or manifest.default_task)
    return {"task": None if task == manifest.default_task else task, "split": None if [split] == splits[:1] else split}


def data_options(workspace: Workspace, manifest: Manifest, cache: Path, settings: DataSettings) -> dict[str, Any]:
    """For `fit-threshold` and `train-probe`. `settings` are resolved."""
    options = cache_options(workspace, cache, settings) | task_options(manifest, settings.task, settings.split)
    usual: list[str] = []
    with suppress(UserError):
        usual = training_views(manifest, *manifest.resolve(settings.task, settings.split), ())
    return options | {
        "train_view": None if list(settings.train_view) == usual else settings.train_view,
        "min_frames": settings.min_frames or None,
        "exclude_missing": settings.exclude_missing,
    }


def probe_options(workspace: Workspace, manifest: Manifest, cache: Path, run: Run) -> dict[str, Any]:
    """Those with which `train-probe` makes this run."""
    defaults = ProbeSettings().model_dump(exclude=set(DataSettings.model_fields))
    options = {name: value for name in defaults if (value := getattr(run.identity, name)) != defaults[name]}
    return options | data_options(workspace, manifest, cache, run.identity)


def extract_commands(workspace: Workspace, manifest: Manifest, cache: Path | None, run: Run) -> str:
    """They encode the run's clips, and not the training clips of unseen views; without `cache`, into a new one."""
    s, encoding = run.identity, Identity(**run.cache_identity).encoding.model_dump() if run.cache_identity else {}
    options = cache_options(workspace, cache, s) if cache else encoding | s.canonical().given()
    options |= task_options(manifest, s.task, s.split)
    views = {("train", "val"): s.train_view, ("test",): tuple(run.test.views) if run.test else ()}
    return " and ".join(f"`{command_line('extract', **options, view=views[parts], part=parts)}`" for parts in views)
