"""`sweep`, and the summary of any command that makes several runs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import DryRun, Outcome, command, plain
from tmask_cache.errors import UserError, some
from tmask_cache.finetune.settings import SweepSettings
from tmask_cache.parallel.cluster import Cluster
from tmask_cache.settings import Compute

if TYPE_CHECKING:
    from tmask_cache.runs.record import Run
    from tmask_cache.sweep.job import SweepRun
    from tmask_cache.sweep.summary import Summaries, Summary

app = typer.Typer()

Seeds = Annotated[str | None, typer.Option(metavar="N|A,B,C", help="Run seeds 0 to N - 1, or the listed ones.")]
Tensorboard = Annotated[bool, typer.Option("--tensorboard", help="Write each run's curves for TensorBoard, live.")]
_MOST_SEEDS = 1000
_WIDE_POINTS = 10


def seed_list(typed: str | None) -> list[int]:
    words = [word.strip() for word in (typed or "").split(",") if word.strip()]
    if typed is None:
        return []
    if (
        not words
        or not all(word.isdecimal() for word in words)
        or ("," not in typed and not 0 < int(typed) <= _MOST_SEEDS)
    ):
        raise UserError(
            f"--seeds is {typed!r}. Give a count from 1 to {_MOST_SEEDS}, such as 3, or a list, such as 0,1,2."
        )
    return [int(word) for word in words] if "," in typed else list(range(int(typed)))


def show_summary(summaries: "Summaries") -> None:
    """One row for each method, after one for each of the values that validation chose between."""
    from tmask_cache.runs.pooling import caution

    tried, methods = summaries.tried, summaries.methods
    if tried:
        _table(tried, "chosen", [_chosen(row) for row in tried])
        print("* marks each method's layer, learning rate and threshold, chosen on validation clips. With those:\n")
    statuses = [", ".join(f"{count:,} {status}" for status, count in row.statuses.items()) for row in methods]
    _table(methods, "runs", statuses)
    if intervals := [scores["balanced"] for row in (*tried, *methods) for scores in row.intervals.values()]:
        spread = any(value is not None for row in methods for value in row.spread.values())
        deviation = " ± standard deviation over splits and seeds" * spread
        print(f"Balanced accuracy{deviation} (95% interval). {caution(intervals)}".rstrip())
    if any(not row.runs and row.statuses.keys() & {"done", "reused"} for row in methods):
        print("Where a method has no scores, there are no validation clips to choose its values by.")
    if lacking := summaries.lacking_classes:
        print(f"Training on {some(lacking, separator=' or ')} lacks a class, whose test clips count as errors.")
    if not all(all(row.above_guessing.values()) for row in (*tried, *methods)):
        print("? marks a score that is not above guessing (one-sided test at 5%).")


def _chosen(row: "Summary") -> str:
    if "diverged" in row.statuses:
        return "diverged"
    return "*" + f" in {row.chosen} of {len(row.runs)}" * (row.chosen < len(row.runs)) if row.chosen else ""


def _table(rows: Sequence["Summary"], header: str, cells: Sequence[str]) -> None:
    from tmask_cache.runs.differences import differing
    from tmask_cache.sweep.summary import REPEATS

    means = [scores["balanced"] for row in rows for scores in row.intervals.values()]
    decimals = int(any(mean.high - mean.low < _WIDE_POINTS for mean in means))

    def score(row: "Summary", scope: str) -> str:
        if scope not in row.intervals:
            return "-"
        mean, spread = row.intervals[scope]["balanced"], row.spread[scope]
        value = f"{mean.value:.1f}" + ("" if spread is None else f" ± {spread:.1f}")
        return "? " * (not row.above_guessing[scope]) + f"{value} ({mean.low:.{decimals}f} to {mean.high:.{decimals}f})"

    settings = differing([row.settings for row in rows], without=REPEATS)
    scores = {
        "validation": ["-" if row.validation is None else f"{row.validation:.1f}" for row in rows],
        "trained view": [score(row, "trained_view") for row in rows],
        "cross-view": [score(row, "cross_view") for row in rows],
    }
    scores = {name: column for name, column in scores.items() if set(column) != {"-"}}
    lines = ([*words.values(), *rest] for words, *rest in zip(settings, cells, *scores.values(), strict=True))
    show.table([*settings[0], header, *scores], lines, names=len(settings[0]) + 1)


def sweep_outcome(listed: Sequence["SweepRun"], missing: Sequence[str] = (), dry_run: bool = False) -> Outcome:
    from tmask_cache.sweep.summary import Summaries

    summaries = Summaries(listed)

    def text() -> None:
        show_summary(summaries)
        for message in missing:
            print(message)
        if not dry_run:
            print(f"Run: {listed[0].run}" if len(listed) == 1 else "`tmask-cache list runs` names the runs.")
            show.next_step("report")

    runs = [plain(run) | {"above_guessing": summaries.above_guessing(run)} for run in listed]
    methods = [plain(row) | {"settings": row.shared_settings} for row in summaries.methods]
    return Outcome({"runs": runs, "methods": methods, "missing": missing}, text)


def runs_outcome(runs: Sequence["Run"]) -> Outcome:
    from tmask_cache.sweep.job import as_listed

    return sweep_outcome(as_listed(runs))


def in_all_splits(settings: dict[str, Any], workspace: str | None, compute: Compute, tensorboard: bool) -> Outcome:
    """One model's runs. As a sweep, so that every split is checked before any is trained."""
    swept = tmask_cache.run_sweep({"base": settings}, workspace, compute, tensorboard=tensorboard)
    if diverged := [run.name for run in swept.runs if run.status == "diverged"]:
        raise UserError(f"Training diverged in {some(diverged)}. Try again with a lower --lr.")
    return sweep_outcome(swept.runs)


@command(app, "sweep")
def sweep(
    pipeline: Annotated[list[str], typer.Argument(help="A TOML file, or the name of a shipped pipeline.")],
    overrides: SweepSettings,
    compute: Cluster,
    workspace: str | None,
    seeds: Seeds = None,
    dry_run: DryRun = False,
    tensorboard: Tensorboard = False,
) -> Outcome:
    """Train every run of a pipeline, sharing each read. Options replace the pipeline's values."""
    swept = tmask_cache.run_sweep(
        pipeline,
        workspace,
        compute,
        overrides=overrides,
        seeds=seed_list(seeds),
        dry_run=dry_run,
        tensorboard=tensorboard,
    )
    return sweep_outcome(swept.runs, swept.missing, dry_run)
