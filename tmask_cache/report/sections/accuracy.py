"""The headline: every method on the trained view and across views."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from statistics import fmean, stdev

import pyarrow as pa

from tmask_cache.errors import some
from tmask_cache.manifest.checks import lacking_classes_note
from tmask_cache.report.experiment import Experiment, Scope, masked_percent
from tmask_cache.report.methods import Method, by_split, grouped, listed, splits_of
from tmask_cache.report.render.document import Block, Cell, Number
from tmask_cache.report.suggestions import training

NEXT_TO_NOTHING = 1.0
"""Percent of the tokens."""


def accuracy_section(experiment: Experiment) -> Iterator[Block]:
    methods, cross = experiment.headline, experiment.cross

    def cells(method: Method) -> list[Cell]:
        share = masked_percent(method.runs, experiment.scopes[0]) if method.masked else None
        return [*experiment.scores(method.runs), method.first.parameters, share, len(method.runs)]

    yield experiment.by_method(
        "accuracy",
        "Accuracy on test clips",
        "In percent. "
        + (f"Cross-view is the mean over {', '.join(cross.views)}. " if cross else "")
        + "Where there are several runs: mean ± standard deviation over seeds and splits. Learning rate and threshold "
        "are chosen on the training view's validation clips. The masked share is "
        + ("the trained view's." if experiment.trained else "the unseen views'.")
        + lacking_classes(experiment),
        [*experiment.score_columns(), "Parameters", "Masked %", "Runs"],
        cells,
    )
    yield from _setups(methods)
    yield from _caveats(experiment)
    if any(len(method.runs) > 1 for method in methods):
        caption = (
            "Standard deviation of balanced accuracy: between the seeds of a split, and between the splits' means."
        )
        columns = ["On split", "With seed", *experiment.score_columns(("Over seeds", "Over splits"))]
        spreads = partial(_spreads, experiment.scopes)
        yield replace(
            experiment.by_method("spread", "Spread over seeds and over splits", caption, columns, spreads), folded=True
        )
    else:
        run = experiment.lead.first
        more = training(experiment.workspace, run, "train-probe", seed=run.identity.seed + 1)
        yield f"Each figure comes from one seed on one split, so there is no spread.{more}"


def _setups(methods: list[Method]) -> Iterator[str]:
    for setup, (method, *_) in grouped((m for m in methods if m.first.kind == "probe"), lambda m: m.setup).items():
        s, size = method.identity, (method.first.cache_identity or {}).get("image_size")
        rate = f" at {s.fps:g} fps" * (s.sampling == "window")
        yield (
            f"{setup}: {s.frames} frames of {size} px, {s.sampling} sampling{rate}, {s.epochs:,} epochs, "
            f"split {splits_of(method.runs)}."
        )


def _spreads(scopes: list[Scope], method: Method) -> Iterator[Cell]:
    yield from (splits_of(method.runs), listed(sorted({run.identity.seed for run in method.runs})))
    for scope in scopes:
        splits = by_split(method.runs) if all(map(scope.covers, method.runs)) else []
        scores = [[scope.score(run, "balanced") or 0 for run in runs] for runs in splits]
        variances = [stdev(seeds) ** 2 for seeds in scores if len(seeds) > 1]
        yield Number(fmean(variances) ** 0.5) if variances else None
        yield Number(stdev(map(fmean, scores))) if len(scores) > 1 else None


def lacking_classes(experiment: Experiment) -> str:
    """For a caption. It goes by the clips that were scored, which may be fewer than the manifest has."""
    scored = [(run.identity.split, experiment.outcomes(run)) for method in experiment.headline for run in method.runs]
    found = {(split, *clip) for split, o in scored for clip in zip(o.views.tolist(), o.labels.tolist(), strict=True)}
    rows = [{"split": s, "view": view, "label": k, "part": "test", "task": experiment.task} for s, view, k in found]
    note = lacking_classes_note(replace(experiment.manifest, table=pa.Table.from_pylist(rows)), experiment.task)
    return f" {note}" if note else ""


def _caveats(experiment: Experiment) -> Iterator[str]:
    methods = experiment.headline
    tested = [(run, run.test.views) for method in methods for run in method.runs if run.test]
    classes = max(len(run.classes) for run, _ in tested)
    yield f"With {classes:,} classes, guessing gives a balanced accuracy of {100 / classes:.1f}%."
    if classes <= 5 and any(scores.unknown_labels for _, views in tested for scores in views.values()):
        yield "Top-5 holds every trained class. It is below 100 only for test clips of classes that training lacks."
    elif classes <= 5:
        yield "Top-5 holds every class, and so says nothing."
    if experiment.cross is None:
        yield "No view outside training was scored, so there are no cross-view figures."
    if experiment.trained is None:
        yield "No test clip of a training view was scored, so there are no trained-view figures."
    for scope in experiment.scopes:
        if lacking := [method.title for method in methods if not all(map(scope.covers, method.runs))]:
            yield (
                f"{scope.name} figures are left out for methods that were not scored on all of "
                f"{', '.join(scope.views)}: {some(lacking, separator=' / ')}. Their single views are shown below."
            )
    counts = {(run.identity.split, view, scores.clips) for run, views in tested for view, scores in views.items()}
    if uneven := sorted({key[1] for key, found in grouped(counts, lambda count: count[:2]).items() if len(found) > 1}):
        yield (
            f"The methods were not all scored on the same clips of {some(uneven)}, so their rows are not like for "
            "like. The clip counts are under Views."
        )
    for method in (method for method in methods if method.masked):
        shares = [share.value for scope in experiment.scopes if (share := masked_percent(method.runs, scope))]
        if shares and max(shares) < NEXT_TO_NOTHING:
            yield f"{method.title}: this masks next to nothing, so the row says little about the mask."
