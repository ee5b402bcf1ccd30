"""Commands that the report suggests. Each runs as printed, on the clips and the cache of the run that it names."""

from pathlib import Path
from typing import Any

from tmask_cache.report.experiment import Experiment
from tmask_cache.runs.options import probe_options
from tmask_cache.runs.record import Run, read_run
from tmask_cache.system.command_line import command_line, with_workspace
from tmask_cache.workspace import Workspace


def in_workspace(workspace: Workspace, text: str) -> str:
    """The text, with its commands naming the workspace unless that is the default."""
    return with_workspace(text, None if workspace.root == Workspace().root else workspace.root)


def suggested(workspace: Workspace, *command: str, **options: Any) -> str:
    return in_workspace(workspace, f"`{command_line(*command, **options)}`")


def cache_of(workspace: Workspace, run: Run) -> Path | None:
    return path if run.identity.cache and (path := workspace.caches / run.identity.cache).is_dir() else None


def training(experiment: Experiment, run: Run, *command: str, **changes: Any) -> str:
    """A sentence with the command, given the run's settings but for `changes`. Empty where the run's cache is gone."""
    workspace = experiment.workspace
    if run.kind != "probe" or not (cache := cache_of(workspace, run)):
        return ""
    # From its folder, since the report's copy has lost `test_view`.
    options = probe_options(workspace, experiment.manifest, cache, read_run(run.folder))
    return f" Run {suggested(workspace, *command, **options | changes)}."
