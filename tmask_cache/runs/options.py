"""The options that a suggested command needs in a workspace, and no others."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from tmask_cache.cache.choice import cache_paths, token_cache_paths
from tmask_cache.cache.layout import Layout
from tmask_cache.data.selection import training_views
from tmask_cache.errors import CacheError, UserError
from tmask_cache.manifest.clips import Manifest
from tmask_cache.settings import DataSettings, Sampling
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


def task_options(manifest: Manifest, task: str | None, split: int | None) -> dict[str, Any]:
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
