"""The headline: every method on the trained view and across views."""

from collections.abc import Iterator
from statistics import fmean, stdev

from tmask_cache.errors import some
from tmask_cache.report.experiment import Experiment, Scope, masked_percent
from tmask_cache.report.methods import Method, grouped, listed, values_of
from tmask_cache.report.render.document import Block, Cell, Number, Table

NEXT_TO_NOTHING = 1.0
"""Percent of the tokens."""


def accuracy_section(experiment: Experiment) -> Iterator[Block]:
    methods, cross = experiment.headline, experiment.cross
    rows = [
        [
            method.setup,
            method.name,
            *experiment.scores(method.runs),
            method.first.parameters,
            masked_percent(method.runs, experiment.scopes[0]) if method.mask != "none" else None,
            len(method.runs),
        ]
        for method in methods
    ]
    yield Table(
        "accuracy",
        "Accuracy on test clips",
        "In percent. "
        + (f"Cross-view is the mean over {', '.join(cross.views)}. " if cross else "")
        + "Where there are several runs: mean ± standard deviation over seeds and splits. Learning rate and threshold "
        "are chosen on the training view's validation clips. The masked share is "
        + ("the trained view's." if experiment.trained else "the unseen views'."),
        ["Setup", "Method", *experiment.score_columns(), "Parameters", "Masked %", "Runs"],
        rows,
    )
    yield from _setups(methods)
    yield from _caveats(experiment)
    if any(len(method.runs) > 1 for method in methods):
        yield Table(
            "spread",
            "Spread over seeds and over splits",
            "Standard deviation of balanced accuracy: between the seeds of a split, and between the splits' means.",
            [
                "Setup",
                "Method",
                "On split",
                "With seed",
                *((scope.name, over) for scope in experiment.scopes for over in ("Over seeds", "Over splits")),
            ],
            [
                [
                    method.setup,
                    method.name,
                    *(listed(values_of(method.runs, name)) for name in ("split", "seed")),
                    *(cell for scope in experiment.scopes for cell in _spreads(method, scope)),
                ]
                for method in methods
            ],
            folded=True,
        )
    else:
        yield (
            "Each figure comes from one seed on one split, so there is no spread. Add runs with "
            "`tmask-cache paper --seeds 3` or the same option of sweep."
        )


def _setups(methods: list[Method]) -> Iterator[str]:
    for setup, own in grouped((m for m in methods if m.first.kind == "probe"), lambda method: method.setup).items():
        settings, size = own[0].first.settings, (own[0].first.cache_identity or {}).get("image_size")
        rate = f" at {settings['fps']:g} fps" * (settings["sampling"] == "window")
        yield (
            f"{setup}: {settings['frames']} frames of {size} px, {settings['sampling']} sampling{rate}, "
            f"{settings['epochs']:,} epochs, split {listed(values_of(own[0].runs, 'split'))}."
        )


def _spreads(method: Method, scope: Scope) -> list[Cell]:
    if not all(map(scope.covers, method.runs)):
        return [None, None]
    splits = grouped(method.runs, lambda run: run.settings["split"]).values()
    scores = [[scope.score(run, "balanced") or 0 for run in runs] for runs in splits]
    variances = [stdev(own) ** 2 for own in scores if len(own) > 1]
    return [
        Number(fmean(variances) ** 0.5) if variances else None,
        Number(stdev(map(fmean, scores))) if len(scores) > 1 else None,
    ]


def _thin_views(experiment: Experiment) -> Iterator[str]:
    run = experiment.headline[0].first
    own = experiment.outcomes(run)
    labels = {view: own.labels[own.views == view] for view in experiment.views}
    thin = [
        f"{view} ({len(set(found)):,} classes, {len(found):,} clips)"
        for view, found in labels.items()
        if 0 < len(set(found)) < len(set(own.labels))
    ]
    if thin:
        yield (
            f"In split {run.settings['split']}, some views lack test clips of some classes: {some(thin)}. Their "
            "balanced accuracy is over the classes that they have, and each weighs as much as any other view."
        )


def _caveats(experiment: Experiment) -> Iterator[str]:
    methods = experiment.headline
    classes = max(len(method.first.classes) for method in methods)
    yield (
        f"With {classes:,} classes, guessing gives a balanced accuracy of {100 / classes:.1f}%."
        + " Top-5 holds every class, and so says nothing." * (classes <= 5)
    )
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
    yield from _thin_views(experiment)
    counts = {
        (run.settings["split"], view, own.clips)
        for method in methods
        for run in method.runs
        if run.test
        for view, own in run.test.views.items()
    }
    if uneven := sorted({key[1] for key, own in grouped(counts, lambda count: count[:2]).items() if len(own) > 1}):
        yield (
            f"The methods were not all scored on the same clips of {some(uneven)}, so their rows are not like for "
            "like. The clip counts are under Views."
        )
    for method in (method for method in methods if method.mask == "tmask"):
        shares = [share.value for scope in experiment.scopes if (share := masked_percent(method.runs, scope))]
        if shares and max(shares) < NEXT_TO_NOTHING:
            yield f"{method.title}: this threshold masks next to nothing, so the row says little about T-Mask."
