"""A run's counterparts in the other splits."""

import contextlib

from tmask_cache.errors import UserError, some
from tmask_cache.runs.current import Present
from tmask_cache.runs.record import RECORD, Run, read_run
from tmask_cache.workspace import Workspace


def in_every_split(run: Run, workspace: Workspace) -> list[Run]:
    """The run, and for each other split the one with its settings: a current one, and of those the latest."""
    # `auto` may keep another epoch in a split with more validation clips.
    method, present, alike = run.identity.method("split", "keep_epoch"), Present(workspace), []
    for record in workspace.runs.glob(f"*/{RECORD}"):
        with contextlib.suppress(UserError):
            other = read_run(record.parent)
            alike += [other] * (other.identity.method("split", "keep_epoch") == method and other.code == run.code)

    def precedence(other: Run) -> tuple[bool, bool, str]:
        return not present.outdated(other), other.identity.keep_epoch == run.identity.keep_epoch, other.finished

    found = {other.identity.split: other for other in (*sorted(alike, key=precedence), run)}
    _, splits = present.manifest.resolve_all(run.identity.task, "all")
    if lacking := [split for split in splits if split not in found]:
        remedy = "Repeat the command that made it, with --split all."
        remedy = "Adapt each split's run, with pairs that lack its test people." if run.kind == "adapted" else remedy
        raise UserError(f"There is no run with the settings of {run.name} in split {some(lacking)}. {remedy}")
    return [found[split] for split in splits]
