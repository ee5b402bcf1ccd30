"""`fit-threshold`, `train-probe`, `calibrate`, `evaluate` and `sweep`."""

from collections import defaultdict
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import DryRun, Outcome, Overwrite, command, plain
from tmask_cache.errors import UserError
from tmask_cache.finetune.settings import SweepSettings
from tmask_cache.parallel.cluster import Cluster
from tmask_cache.runs.identity import PREFIX
from tmask_cache.settings import Compute, DataSettings, ProbeSettings, ThresholdSettings
from tmask_cache.transdarc.settings import CalibrationSettings

if TYPE_CHECKING:
    from tmask_cache.runs.predictions import Results
    from tmask_cache.runs.record import Run
    from tmask_cache.sweep.job import Swept

app = typer.Typer()

Seeds = Annotated[str | None, typer.Option(metavar="N|A,B,C", help="Run seeds 0 to N - 1, or the listed ones.")]
_MOST_SEEDS = 1000


@command(app, "fit-threshold")
def fit_threshold(settings: ThresholdSettings, workspace: str | None, overwrite: Overwrite = False) -> Outcome:
    """Fit T-Mask's threshold on a few training clips."""
    fitted = tmask_cache.fit_threshold(settings, workspace, overwrite=overwrite)

    def text() -> None:
        print(f"tau {fitted.tau:.4f} = mode {fitted.mode:.4f} + delta {fitted.delta:g}")
        print(f"This masks {fitted.masked_fraction:.1%} of the tokens in {fitted.clips} clips.")
        print(f"Histogram: {fitted.histogram}")
        show.next_step("train-probe --probe step", **settings.given(DataSettings))

    return Outcome(fitted, text)


def _above_guessing(run: "Run") -> dict[str, bool]:
    from tmask_cache.runs.chance import leads_over_guessing

    return {scope: lead > 0 for scope, lead in leads_over_guessing(run).items()}


def run_outcome(run: "Run") -> Outcome:
    from tmask_cache.runs.pooling import run_intervals

    above, intervals = _above_guessing(run), run_intervals([run])

    def text() -> None:
        if run.validation and run.best_epoch:
            print(f"Kept epoch {run.best_epoch}: {run.validation.balanced:.2f} balanced accuracy on validation clips.")
        for part, left_out in run.left_out.items():
            if summary := left_out.summary():
                print(f"Of the {part} clips: {summary}.")
        show.results(run.test) if run.test else print("There are no extracted test clips to score.")
        show.intervals(intervals)
        show.guessing(above)
        print(f"Run: {run.folder}")
        show.next_step("report")

    shown = {"tau", "best_epoch", "parameters", "train_clips_per_second", "left_out", "validation", "test", "settings"}
    counted = {"trainable_parameters": run.trainable_parameters} if run.kind == "finetuned" else {}
    judged = {"above_guessing": above, "intervals": intervals}
    return Outcome({"run": run.folder, **run.model_dump(mode="json", include=shown), **counted, **judged}, text)


def centred_outcome(run: "Run", results: "Results") -> Outcome:
    from tmask_cache.runs.centring import centred_predictions
    from tmask_cache.runs.pooling import intervals_of

    intervals = intervals_of(results, centred_predictions(run), run.classes)

    def text() -> None:
        print("Adapted to each view's unlabelled test clips. This is not the paper's protocol, and it is not saved.")
        show.results(results)
        show.intervals(intervals)

    return Outcome({"centred_test": results, "intervals": intervals}, text)


@command(app, "train-probe")
def train_probe(settings: ProbeSettings, compute: Compute, workspace: str | None) -> Outcome:
    """Train a probe from the cache, and score it on every view."""
    return run_outcome(tmask_cache.train_probe(settings, workspace, compute))


@command(app, "calibrate")
def calibrate(
    settings: CalibrationSettings,
    compute: Compute,
    workspace: str | None,
    run: Annotated[
        str | None, typer.Argument(help="A run's folder or name. With --embeddings: that model's name.")
    ] = None,
    cache: Annotated[str | None, typer.Option(help="The run's cache, if it is outside the workspace.")] = None,
    embeddings: Annotated[str | None, typer.Option(metavar="FILE", help="Another model's, as HDF5.")] = None,
    task: Annotated[str | None, typer.Option(help="With --embeddings: that model's task.")] = None,
    split: Annotated[int | None, typer.Option(help="With --embeddings: its split.")] = None,
    train_view: Annotated[list[str] | None, typer.Option(help="With --embeddings: its training views.")] = None,
) -> Outcome:
    """Apply TransDARC to a run's clip embeddings, or another model's, and score the result on every view."""
    how: dict[str, Any] = {"embeddings": embeddings, "task": task, "split": split, "train_view": train_view or ()}
    return run_outcome(tmask_cache.calibrate_run(run, settings, workspace, compute, cache=cache, **how))


@command(app, "evaluate")
def evaluate(
    compute: Compute,
    workspace: str | None,
    run: Annotated[
        str | None, typer.Argument(help="A run's folder or name. With --predictions: that model's name.")
    ] = None,
    view: Annotated[list[str] | None, typer.Option(help="View to score; repeatable. Default: all.")] = None,
    part: Annotated[str, typer.Option(metavar="train|val|test")] = "test",
    cache: Annotated[str | None, typer.Option(help="The run's cache, if it is outside the workspace.")] = None,
    exclude_missing: Annotated[bool, typer.Option("--exclude-missing", help="Leave out uncached clips.")] = False,
    centre: Annotated[
        bool, typer.Option("--centre", help="Adapt: take each view's mean out of the saved test scores. Not saved.")
    ] = False,
    predictions: Annotated[str | None, typer.Option(metavar="FILE", help="Score another model's logits.")] = None,
    task: Annotated[str | None, typer.Option(help="With --predictions: that model's task.")] = None,
    split: Annotated[int | None, typer.Option(help="With --predictions: its split.")] = None,
    train_view: Annotated[list[str] | None, typer.Option(help="With --predictions: its training views.")] = None,
) -> Outcome:
    """Score a run, or another model's predictions, on the test clips of each view."""
    if centre and (predictions or view or cache or exclude_missing or part != "test"):
        raise UserError("--centre takes a run's test scores as they were saved. Give it a run and nothing else.")
    if predictions:
        how: dict[str, Any] = {"task": task, "split": split, "train_view": train_view or (), "views": view or ()}
        return run_outcome(
            tmask_cache.score_predictions(predictions, workspace, name=run, exclude_missing=exclude_missing, **how)
        )
    if not run or task or train_view or split is not None:
        raise UserError("Give a run, or --predictions FILE. --task, --split and --train-view go with --predictions.")
    if centre:
        return centred_outcome(tmask_cache.load_run(run, workspace), tmask_cache.centred_results(run, workspace))
    from tmask_cache.commands.evaluate import scored_again
    from tmask_cache.runs.pooling import intervals_of

    results, scored = scored_again(run, workspace, compute, view or (), part, cache, exclude_missing)
    found, above = tmask_cache.load_run(run, workspace), {}
    intervals = intervals_of(results, scored(), found.classes)
    # The test needs each clip's prediction, and those are saved only for the test scores in the run's record.
    if part == "test" and found.test and _outcomes(results) <= _outcomes(found.test):
        with suppress(UserError):
            above = _above_guessing(found.model_copy(update={"test": results}))

    def text() -> None:
        show.results(results)
        show.intervals(intervals)
        show.guessing(above)

    return Outcome({"part": part, "test": results, "above_guessing": above, "intervals": intervals}, text)


def _outcomes(results: "Results") -> set[tuple[str, int, float]]:
    return {(view, scores.clips, scores.balanced) for view, scores in results.views.items()}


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


def _sweep_above_guessing(swept: "Swept") -> list[dict[str, bool]]:
    return [_above_guessing(tmask_cache.load_run(run)) if run.test else {} for run in swept.runs]


def show_sweep(swept: "Swept", above: list[dict[str, bool]] | None = None) -> None:
    """One row per run, with the settings in which the runs differ."""
    above = above or _sweep_above_guessing(swept)
    values: dict[str, set[str]] = defaultdict(set)
    for run in swept.runs:
        for name, value in run.settings.items():
            values[name].add(str(value))
    varied = [name for name, seen in values.items() if name == "probe" or (len(seen) > 1 and name != "cache")]

    def cell(value: object) -> str:
        if isinstance(value, dict):
            value = [f"{name}={option}" for name, option in value.items()] or None
        return "-" if value is None else ", ".join(value) if isinstance(value, list) else str(value)

    rows = []
    for run, passed in zip(swept.runs, above, strict=True):
        tests = (
            "? " * (passed.get(scope) is False) + show.percent(getattr(run.test, scope, None))
            for scope in ("trained_view", "cross_view")
        )
        rows.append(
            [
                *(cell(run.settings.get(name)) for name in varied),
                run.status + " *" * run.chosen,
                show.percent(run.validation),
                *tests,
            ]
        )
    headers = [name.replace(PREFIX, "cal. ") for name in varied]
    show.table([*headers, "status", "validation", "trained view", "cross-view"], rows, names=len(varied) + 1)
    if any(run.validation or run.test for run in swept.runs):
        print(
            "Balanced accuracy. * marks each method's layer, learning rate and threshold, chosen on validation clips."
        )
    if not all(all(passed.values()) for passed in above):
        print("? marks a score that is not above guessing (one-sided test at 5%).")
    for message in swept.missing:
        print(message)


@command(app, "sweep")
def sweep(
    pipeline: Annotated[list[str], typer.Argument(help="A TOML file, or the name of a shipped pipeline.")],
    overrides: SweepSettings,
    compute: Cluster,
    workspace: str | None,
    seeds: Seeds = None,
    dry_run: DryRun = False,
) -> Outcome:
    """Train every run of a pipeline, sharing each read. Options replace the pipeline's values."""
    swept = tmask_cache.run_sweep(
        pipeline, workspace, compute, overrides=overrides, seeds=seed_list(seeds), dry_run=dry_run
    )
    above = _sweep_above_guessing(swept)
    runs = [plain(run) | {"above_guessing": passed} for run, passed in zip(swept.runs, above, strict=True)]

    def text() -> None:
        show_sweep(swept, above)
        if not dry_run:
            show.next_step("report")

    return Outcome(plain(swept) | {"runs": runs}, text)
