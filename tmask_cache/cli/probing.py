"""`fit-threshold`, `train-probe`, `calibrate` and `evaluate`."""

from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import Outcome, Overwrite, command
from tmask_cache.cli.predicting import untrimmed_outcome
from tmask_cache.cli.splits import counterparts, each_split, in_turn, typed_split
from tmask_cache.cli.sweeping import Tensorboard, in_all_splits, runs_outcome
from tmask_cache.errors import UserError
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.settings import ALL_SPLITS, Compute, DataSettings, ProbeSettings, ThresholdSettings
from tmask_cache.transdarc.settings import CalibrationSettings

if TYPE_CHECKING:
    from tmask_cache.commands.evaluate import Fusion
    from tmask_cache.commands.fit_threshold import Fitted
    from tmask_cache.runs.predictions import Results
    from tmask_cache.runs.record import Run

app = typer.Typer()


@command(app, "fit-threshold")
def fit_threshold(settings: ThresholdSettings, workspace: str | None, overwrite: Overwrite = False) -> Outcome:
    """Fit T-Mask's threshold on a few training clips."""

    def fit(on_split: ThresholdSettings) -> Outcome:
        return _fitted_outcome(tmask_cache.fit_threshold(on_split, workspace, overwrite=overwrite))

    if settings.split == ALL_SPLITS:
        outcome = in_turn({split: fit(one) for split, one in each_split(settings, workspace).items()})
    else:
        outcome = fit(settings)

    def text() -> None:
        outcome.show()
        show.next_step("train-probe --probe step", **settings.given(DataSettings))

    return Outcome(outcome.result, text)


def _fitted_outcome(fitted: "Fitted") -> Outcome:
    def text() -> None:
        print(f"tau {fitted.tau:.4f} = mode {fitted.mode:.4f} + delta {fitted.delta:g}")
        print(f"This masks {fitted.masked_fraction:.1%} of the tokens in {fitted.clips} clips.")
        print(f"Histogram: {fitted.histogram}")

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
        if run.test:
            show.results(run.test, run.identity.adapted_view)
        else:
            print("There are no extracted test clips to score.")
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
        show.results(results, run.identity.adapted_view)
        show.intervals(intervals)

    return Outcome({"centred_test": results, "intervals": intervals}, text)


@command(app, "train-probe")
def train_probe(
    settings: ProbeSettings, compute: Compute, workspace: str | None, tensorboard: Tensorboard = False
) -> Outcome:
    """Train a probe from the cache, and score it on every view."""
    if settings.split == ALL_SPLITS:
        from tmask_cache.commands.train_probe import refuse_idle_options

        refuse_idle_options(settings)
        return in_all_splits(settings.given(), workspace, compute, tensorboard)
    return run_outcome(tmask_cache.train_probe(settings, workspace, compute, tensorboard=tensorboard))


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
    split: Annotated[
        str | None,
        typer.Option(metavar="N|all", help="With --embeddings: its split. With a run: all, for each split's."),
    ] = None,
    train_view: Annotated[list[str] | None, typer.Option(help="With --embeddings: its training views.")] = None,
    tensorboard: Tensorboard = False,
) -> Outcome:
    """Apply TransDARC to a run's clip embeddings, or another model's, and score the result on every view."""
    how: dict[str, Any] = {"embeddings": embeddings, "task": task, "train_view": train_view or ()}
    how |= {"cache": cache, "tensorboard": tensorboard}
    if run and not embeddings and typed_split(split) == ALL_SPLITS:
        bases = counterparts(run, workspace).values()
        return runs_outcome([tmask_cache.calibrate_run(base, settings, workspace, compute, **how) for base in bases])
    return run_outcome(tmask_cache.calibrate_run(run, settings, workspace, compute, split=typed_split(split), **how))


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
    fuse: Annotated[bool, typer.Option("--fuse", help="Also score each event, with its cameras joined.")] = False,
    untrimmed: Annotated[bool, typer.Option("--untrimmed", help="Label the whole videos, and score that.")] = False,
    min_confidence: Annotated[float | None, typer.Option(help="With --untrimmed: as for predict.")] = None,
    min_seconds: Annotated[float | None, typer.Option(help="With --untrimmed: as for predict.")] = None,
    predictions: Annotated[str | None, typer.Option(metavar="FILE", help="Score another model's logits.")] = None,
    task: Annotated[str | None, typer.Option(help="With --predictions: that model's task.")] = None,
    split: Annotated[
        str | None,
        typer.Option(metavar="N|all", help="With --predictions: its split. With a run: all, for each split's."),
    ] = None,
    train_view: Annotated[list[str] | None, typer.Option(help="With --predictions: its training views.")] = None,
) -> Outcome:
    """Score a run, or another model's predictions, on the test clips of each view."""
    cutting = PredictSettings(min_confidence=min_confidence or 0, min_seconds=min_seconds)
    if (centre or fuse or predictions) if untrimmed else (min_confidence, min_seconds) != (None, None):
        raise UserError(
            "--untrimmed takes a run, without --centre or --fuse. --min-confidence and --min-seconds go with it."
        )
    if centre and (predictions or view or cache or exclude_missing or fuse or part != "test"):
        raise UserError("--centre takes a run's test scores as they were saved. Give it a run and nothing else.")
    if predictions:
        how: dict[str, Any] = {"task": task, "split": typed_split(split), "train_view": train_view or ()}
        how |= {"views": view or (), "exclude_missing": exclude_missing}
        made = tmask_cache.score_predictions(predictions, workspace, name=run, **how)
        return (
            _with_fusion(run_outcome(made), tmask_cache.fused_results(made, workspace)) if fuse else run_outcome(made)
        )
    if not run or task or train_view or typed_split(split) not in (None, ALL_SPLITS):
        raise UserError(
            "Give a run, or --predictions FILE. --task, --train-view and a split's number go with --predictions."
        )

    def of_run(one: "Run") -> Outcome:
        if centre:
            return centred_outcome(one, tmask_cache.centred_results(one, workspace))
        how = {"views": view or (), "part": part, "cache": cache, "exclude_missing": exclude_missing}
        if untrimmed:
            scored = tmask_cache.evaluate_untrimmed(one, workspace, compute, settings=cutting, **how)  # type: ignore[arg-type]
            return untrimmed_outcome(part, scored)
        return _evaluated(one, workspace, compute, how, fuse)

    if split is None:
        return of_run(tmask_cache.load_run(run, workspace))
    runs = counterparts(run, workspace)
    outcome = in_turn({number: of_run(one) for number, one in runs.items()})
    as_saved = part == "test" and not (view or exclude_missing or centre or untrimmed)
    return _with_folds_pooled(outcome, runs.values(), fuse) if as_saved else outcome


def _with_folds_pooled(outcome: Outcome, runs: Iterable["Run"], fuse: bool) -> Outcome:
    from tmask_cache.commands.evaluate import fused_intervals
    from tmask_cache.runs.outcomes import COLUMNS
    from tmask_cache.runs.pooling import run_intervals
    from tmask_cache.runs.scores import part_of

    saved = [tmask_cache.load_run(run.folder) for run in runs]
    intervals = run_intervals(saved)
    if fuse:
        intervals |= fused_intervals((part_of(run.predictions(COLUMNS), "test"), run.classes) for run in saved)

    def text() -> None:
        outcome.show()
        print("\nAll splits, pooled")
        show.intervals(intervals)

    return Outcome(outcome.result | {"intervals": intervals}, text)


def _evaluated(run: "Run", workspace: str | None, compute: Compute, how: dict[str, Any], fuse: bool) -> Outcome:
    from tmask_cache.commands.evaluate import scored_again
    from tmask_cache.runs.pooling import intervals_of

    if fusion := tmask_cache.fused_results(run, workspace, compute, **how) if fuse else None:
        results, intervals = fusion.test, fusion.intervals
    else:
        results, scored = scored_again(run, workspace, compute, **how)
        intervals = intervals_of(results, scored(), run.classes)
    found, above = tmask_cache.load_run(run), {}
    # The test needs each clip's prediction, and those are saved only for the test scores in the run's record.
    if how["part"] == "test" and found.test and _outcomes(results) <= _outcomes(found.test):
        with suppress(UserError):
            above = _above_guessing(found.model_copy(update={"test": results}))

    def text() -> None:
        show.results(results, run.identity.adapted_view)
        show.intervals({scope: scores for scope, scores in intervals.items() if scope != "fused"})
        show.guessing(above)

    outcome = Outcome({"part": how["part"], "test": results, "above_guessing": above, "intervals": intervals}, text)
    return _with_fusion(outcome, fusion) if fusion else outcome


def _with_fusion(outcome: Outcome, fusion: "Fusion") -> Outcome:
    fused, interval = fusion.fused, fusion.intervals["fused"]

    def text() -> None:
        outcome.show()
        print(
            f"Fused: balanced {interval['balanced'].shown()}, top-1 {interval['top1'].shown()}, top-5 {fused.top5:.1f}."
        )
        print(f"That is over {fused.clips:,} events, of which several views filmed {fused.joined:,}.")
        print(f"Against the best single view, {fused.best_view}, on its clips: {fused.gain:+z.1f} points balanced.")

    return Outcome(outcome.result | {"fused": fused, "intervals": fusion.intervals}, text)


def _outcomes(results: "Results") -> set[tuple[str, int, float]]:
    return {(view, scores.clips, scores.balanced) for view, scores in results.views.items()}
