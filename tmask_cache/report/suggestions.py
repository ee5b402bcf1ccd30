"""Commands that the report suggests. Each runs as printed, on the clips and the cache of the run that it names."""

import shlex
from typing import Any

from tmask_cache.cache.identity import Identity
from tmask_cache.runs.record import Run, read_run
from tmask_cache.settings import ProbeSettings
from tmask_cache.system.command_line import command_line
from tmask_cache.workspace import Workspace


def in_workspace(workspace: Workspace, text: str) -> str:
    """The text, with its commands naming the workspace unless that is the default."""
    option = "" if workspace.root == Workspace().root else f"--workspace {shlex.quote(str(workspace.root))} "
    return text.replace("`tmask-cache ", f"`tmask-cache {option}")


def suggested(workspace: Workspace, *command: str, **options: Any) -> str:
    words = command_line(*command, **options).removeprefix("tmask-cache ")
    return f"{in_workspace(workspace, '`tmask-cache ')}{words}`"


def has_cache(workspace: Workspace, run: Run) -> bool:
    return bool(run.identity.cache and (workspace.caches / run.identity.cache).is_dir())


def extraction(workspace: Workspace, run: Run) -> str:
    """The commands that encode a run's clips, and not the training clips of unseen views."""
    s, encoding = run.identity, Identity(**run.cache_identity).encoding.model_dump() if run.cache_identity else {}
    options = ({"cache": s.cache} if has_cache(workspace, run) else encoding) | s.canonical().given()
    views = {("train", "val"): s.train_view, ("test",): tuple(run.test.views) if run.test else ()}
    return " and ".join(
        suggested(workspace, "extract", **options, task=s.task, split=s.split, view=views[p], part=p) for p in views
    )


def training(workspace: Workspace, run: Run, *command: str, **changes: Any) -> str:
    """A sentence with the command, given the run's settings but for `changes`. Empty where the run's cache is gone."""
    if run.kind != "probe" or not has_cache(workspace, run):
        return ""
    # From its folder, since the report's copy has lost `test_view`.
    settings = read_run(run.folder).identity.given(ProbeSettings) | {"backbone": None, "layer": None}
    options = {k: v for k, v in settings.items() if v != ProbeSettings.model_fields[k].default}
    # The sampling is always stated: left out, it would come from the cache and not from its defaults.
    return f" Run {suggested(workspace, *command, **options | run.identity.canonical().given() | changes)}."
