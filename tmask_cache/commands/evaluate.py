"""`evaluate`: a run scored again, from the cache or from its saved predictions."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import distinct
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.centring import centred_predictions
from tmask_cache.runs.current import Present
from tmask_cache.runs.fusion import Fused, fused_outcomes, fused_scores
from tmask_cache.runs.metrics import METRICS
from tmask_cache.runs.outcomes import COLUMNS
from tmask_cache.runs.pooling import Headline, Pool, intervals_of
from tmask_cache.runs.predictions import Results
from tmask_cache.runs.record import Run, load_run, run_workspace
from tmask_cache.runs.scores import Tested, part_of
from tmask_cache.settings import PARTS, Compute
from tmask_cache.system.command_line import command_line
from tmask_cache.system.files import PathLike
from tmask_cache.system.records import result


def evaluate_run(
    run: PathLike,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    views: Sequence[str] = (),
    part: str = "test",
    cache: str | None = None,
    exclude_missing: bool = False,
) -> Results:
    """Score a run again. Scoring all its views' test clips also brings its record up to date."""
    return scored_again(run, workspace, compute, views, part, cache, exclude_missing)[0]


@result
class Fusion:
    test: Results
    """Each view by itself."""
    fused: Fused
    intervals: Headline
    """Also for `fused`."""


def fused_results(
    run: PathLike,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    views: Sequence[str] = (),
    part: str = "test",
    cache: str | None = None,
    exclude_missing: bool = False,
) -> Fusion:
    """`evaluate_run`, and the same clips scored with the cameras of each event joined."""
    found = load_run(run, workspace)
    if not load_manifest(run_workspace(found, workspace)).table["event"].drop_null():
        raise UserError(
            "--fuse joins the clips of each event, and the manifest names none. Add a column `event` with one name "
            "for a moment on several cameras, and import it again."
        )
    results, predictions = scored_again(found, workspace, compute, views, part, cache, exclude_missing)
    scored = predictions()
    intervals = intervals_of(results, scored, found.classes) | fused_intervals([(scored, found.classes)])
    return Fusion(results, fused_scores(scored, found.classes), intervals)


def fused_intervals(folds: Iterable[tuple[pa.Table, Sequence[str]]]) -> Headline:
    """From each fold's predictions and classes."""
    events = Pool.of([fused_outcomes(*fold)[1]] for fold in folds)
    return {"fused": {metric: events.accuracy(events.views, metric, together=True) for metric in METRICS}}


def scored_again(
    run: PathLike,
    workspace: PathLike | None,
    compute: Compute | None,
    views: Sequence[str],
    part: str,
    cache: str | None,
    exclude_missing: bool,
) -> tuple[Results, Callable[[], pa.Table]]:
    """The results, and what gives the predictions that they are of."""
    if part not in PARTS:
        raise UserError(f"There is no part {part!r}. Give one of: {', '.join(PARTS)}.")
    found, compute = load_run(run, workspace), compute or Compute()
    present, views = Present(run_workspace(found, workspace)), [views] if isinstance(views, str) else views
    if found.cache_identity is None and found.status == "done":
        results, saved = _from_predictions(found, present, views, part)
        return results, lambda: saved

    # Here, so that saved predictions are scored without PyTorch.
    from tmask_cache.predict.model import load_model
    from tmask_cache.system.hardware import choose_device
    from tmask_cache.system.memory import Budget
    from tmask_cache.train.scoring import Trained, apply_models, predictions_table, score_runs, tested_on

    budget = Budget.measure(choose_device(compute.device), compute.memory_gb)
    model, data = load_model(found, budget.device), present.trained_on(found, cache, exclude_missing)
    clips = data.scored(part, views or found.identity.test_view)
    if not len(clips.clips):
        raise UserError(f"There are no extracted {part} clips to score. `tmask-cache info` shows what is missing.")
    if part == "test" and not views:
        (found,) = score_runs([Trained(found, model, data)], clips, budget)
        if found.test is None:
            raise UserError(f"The run {found.name} gives logits that are not finite. It is now marked as diverged.")
        return found.test, lambda: part_of(found.predictions(COLUMNS), part)
    (outputs,) = apply_models(found, [model], data, clips.clips, budget)
    predictions = predictions_table(clips.clips, outputs)
    return tested_on(data, clips).results(found, predictions), lambda: predictions


def centred_results(run: PathLike, workspace: PathLike | None = None) -> Results:
    """Score a run's saved test logits less their mean over each view's test clips, whose labels are not used.

    Where the last layer is linear, this is that layer, without its bias, on clip embeddings centred per camera. It
    adapts to the test clips, so it is never saved.
    """
    found = load_run(run, workspace)
    if found.test is None:
        raise UserError(
            f"The run {found.name} has no test scores to centre. Run `{command_line('evaluate', found.folder)}`."
        )
    Present(run_workspace(found, workspace)).require(found)
    return Tested.like(found).results(found, centred_predictions(found))


def _from_predictions(run: Run, present: Present, typed_views: Sequence[str], part: str) -> tuple[Results, pa.Table]:
    """A run that was made from another model's outputs has no probe to apply, so its saved logits are scored."""
    present.require(run)
    saved = part_of(run.predictions(), part) if run.test or run.validation else None
    held = distinct(saved["view"]) if saved else []
    asked = present.manifest.view_names(typed_views) if typed_views else held
    if not saved or not set(asked) & set(held):
        raise UserError(
            f"The run {run.name} was made from another model's outputs, and has saved {part} predictions for "
            f"{some(held) or 'no view'}. Give another --part or --view."
        )
    tested = Tested.like(run) if part == "test" else Tested(None, {}, {}, [])
    if typed_views:
        tested = replace(tested, skipped_views=[view for view in asked if view not in held])
    saved = saved.filter(pc.is_in(saved["view"], pa.array(asked)))
    return tested.results(run, saved), saved
