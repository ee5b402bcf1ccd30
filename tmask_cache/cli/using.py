"""`list` and `remove`."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from statistics import mode
from typing import TYPE_CHECKING, Annotated

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import DryRun, Outcome, command
from tmask_cache.errors import UserError
from tmask_cache.workspace import Workspace

if TYPE_CHECKING:
    from tmask_cache.commands.list import ListedRun, Stored
    from tmask_cache.commands.remove import Removal

app = typer.Typer()

_KINDS = ("runs", "caches", "thresholds")
_SCOPES = ("trained_view", "cross_view")


def _names_in(*folders: str) -> Callable[[typer.Context], list[str]]:
    def complete(context: typer.Context) -> list[str]:
        workspace = Workspace(context.params.get("workspace") or context.find_root().params.get("workspace"))
        paths = (path for folder in folders for path in getattr(workspace, folder).glob("[!.]*"))
        return sorted({path.name if path.is_dir() else path.stem for path in paths})

    return complete


RunName = Annotated[str, typer.Argument(help="A run's folder or name.", autocompletion=_names_in("runs"))]


def file_size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


def _show_stored(stored: Iterable["Stored"]) -> None:
    rows = ([item.kind, item.name, item.status, item.summary, file_size(item.bytes)] for item in stored)
    show.table(["kind", "name", "status", "", "size"], rows, names=4)


def _show_runs(runs: list["ListedRun"]) -> None:
    """Settings that do not fit beside the names go under them, so that a name stays whole and can be copied."""
    varied, scored = list(runs[0].differing), ["validation", "trained view", "cross-view"]
    settings = [{"status": run.status} | {name: run.differing.get(name, "") for name in varied} for run in runs]
    scores = [
        [show.percent(one) for one in (run.validation, *(getattr(run.test, s, None) for s in _SCOPES))] for run in runs
    ]
    headers = ["run", *settings[0], *scored]
    rows = [[run.name, *own.values(), *cells] for run, own, cells in zip(runs, settings, scores, strict=True)]
    if show.fits([headers, *rows]):
        show.table(headers, rows, len(varied) + 2)
        return
    usual = {name: mode(own[name] for own in settings) for name in settings[0]}
    rows = []
    for run, own, cells in zip(runs, settings, scores, strict=True):
        unusual = " ".join(f"{name}={value}" for name, value in own.items() if value not in (usual[name], ""))
        rows.append([f"{run.name}\n{unusual}".strip(), *cells])
    show.table(["run", *scored], rows)
    stated = " ".join(f"{name}={value}" for name, value in usual.items() if value not in ("", "-"))
    print(f"Where a run states no other value: {stated}.")


def _runs_outcome(runs: list["ListedRun"], workspace: str | None) -> Outcome:
    def text() -> None:
        if runs:
            _show_runs(runs)
            print("Balanced accuracy. Choose among runs by validation: a choice by test scores flatters them.")
        else:
            print(f"{Workspace(workspace).root} holds no runs.")
        show.problems((run.name, run.status, run.problem) for run in runs)

    return Outcome({"runs": runs, "bytes": sum(run.bytes for run in runs)}, text)


@command(app, "list")
def list_stored(
    workspace: str | None,
    kind: Annotated[
        str | None,
        typer.Argument(metavar=f"[{'|'.join(_KINDS)}]", help="Only these. Runs then show their scores and settings."),
    ] = None,
    sort: Annotated[
        str | None,
        typer.Option(
            metavar="cross-view|trained-view|validation|settings", help="The order of `list runs`. Default: the first."
        ),
    ] = None,
) -> Outcome:
    """List the caches, runs and thresholds, with their sizes."""
    if kind not in (None, *_KINDS) or (sort and kind != "runs"):
        raise UserError(f"`list` takes one of {', '.join(_KINDS)}, or nothing. --sort is for runs.")
    if kind == "runs":
        return _runs_outcome(tmask_cache.list_runs(workspace, **({"sort": sort} if sort else {})), workspace)
    stored = [item for item in tmask_cache.list_stored(workspace) if kind in (None, f"{item.kind}s")]
    total = sum(item.bytes for item in stored)

    def text() -> None:
        if stored:
            _show_stored(stored)
        show.problems((item.name, item.status, item.problem) for item in stored)
        held = ", ".join(f"{n:,} {kind}{'s' * (n > 1)}" for kind, n in Counter(i.kind for i in stored).items())
        held = held or f"no {kind or 'caches, runs or thresholds'}"
        print(f"{Workspace(workspace).root} holds {held}: {file_size(total)}.")

    return Outcome({"stored": stored, "bytes": total}, text)


def _show_removal(plan: "Removal") -> None:
    print(f"To remove, {file_size(plan.bytes)} in all:")
    _show_stored(plan.removed)
    if plan.dependents:
        print("These were made from a cache above. They stay, unless you add --dependents.")
        print("Such a run can still predict, but cannot be evaluated until its cache is extracted again.")
        _show_stored(plan.dependents)


@command(app, "remove")
def remove(
    names: Annotated[
        list[str],
        typer.Argument(
            help="Names as `list` shows them, paths, or patterns such as 'step-*'.",
            autocompletion=_names_in("caches", "runs", "thresholds"),
        ),
    ],
    workspace: str | None,
    dependents: Annotated[
        bool, typer.Option("--dependents", help="Also remove the runs and thresholds made from a cache.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: DryRun = False,
) -> Outcome:
    """Remove caches, runs or thresholds, after showing what will go."""
    plan = tmask_cache.remove_stored(names, workspace, dependents=dependents, dry_run=True)
    if dry_run:
        return Outcome(plan, lambda: _show_removal(plan))
    # Standard output is kept for the result.
    with redirect_stdout(sys.stderr):
        _show_removal(plan)
        if not yes:
            print("Remove them? [y/N] ", end="", flush=True)
    if not yes and sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UserError("Nothing was removed. Answer y, or add --yes.")
    # By path, so that nothing goes that has appeared since the question.
    done = tmask_cache.remove_stored([item.path for item in plan.removed], workspace)
    return Outcome(done, lambda: print(f"Removed {len(done.removed):,}, which freed {file_size(done.bytes)}."))
