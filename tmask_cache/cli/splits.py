"""`--split all`, for commands that work on one split at a time."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import tmask_cache
from tmask_cache.cli.command import Outcome, plain
from tmask_cache.settings import Task, parse_split
from tmask_cache.workspace import Workspace

if TYPE_CHECKING:
    from tmask_cache.runs.record import Run

T = TypeVar("T", bound=Task)


def each_split(settings: T, workspace: str | None) -> dict[int, T]:
    from tmask_cache.manifest.store import load_manifest

    _, splits = load_manifest(Workspace(workspace)).resolve_all(settings.task, settings.split)
    return {split: settings.changed(split=split) for split in splits}


def typed_split(typed: str | None) -> Any:
    """A number, `all` or None."""
    return None if typed is None else parse_split(typed)


def counterparts(run: str, workspace: str | None) -> dict[int, "Run"]:
    from tmask_cache.runs.folds import in_every_split
    from tmask_cache.runs.record import run_workspace

    found = tmask_cache.load_run(run, workspace)
    return {one.identity.split or 0: one for one in in_every_split(found, run_workspace(found, workspace))}


def in_turn(outcomes: Mapping[int, Outcome]) -> Outcome:
    """`splits` holds what the command gives for each."""

    def text() -> None:
        for number, (split, outcome) in enumerate(outcomes.items()):
            print("\n" * bool(number) + f"Split {split}")
            outcome.show()

    return Outcome({"splits": [{"split": split} | plain(one.result) for split, one in outcomes.items()]}, text)
