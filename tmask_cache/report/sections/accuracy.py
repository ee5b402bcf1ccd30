"""The headline: every method on the trained view and across views."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, stdev

from tmask_cache.errors import some
from tmask_cache.report.experiment import METRIC_NAMES, Experiment, Scope, masked_percent
from tmask_cache.report.methods import Method, by_split, grouped, listed, splits_of
from tmask_cache.report.render.document import Block, Cell, Number
from tmask_cache.report.render.polish import polished
from tmask_cache.report.suggestions import training
from tmask_cache.runs.identity import ZERO_SHOT

NEXT_TO_NOTHING = 1.0
"""Percent of the tokens."""
_TOP5_CLASSES = 10
"""With fewer, guessing alone gives a top-5 above 50%."""


def accuracy_section(experiment: Experiment) -> Iterator[Block]:
    methods, cross = experiment.headline, experiment.cross

    metrics = {
        metric: name
        for metric, name in METRIC_NAMES.items()
        if metric != "top5" or _classes(experiment) >= _TOP5_CLASSES
    }

    def cells(method: Method) -> list[Cell]:
        share = masked_percent(method.runs, experiment.scopes[0]) if method.masked else None
        scores = experiment.scores(method.runs, metrics, interval=True)
        return [*scores, method.first.trainable_parameters, share, len(method.runs)]

    pooled = any(len(method.runs) > 1 for method in methods)
    sentences = [
        "In percent" + ", with folds pooled and seeds averaged" * pooled + ".",
        f"Trained on {', '.join(experiment.train_views)}.",
        f"Cross-view is the mean over {', '.join(cross.views)}." if cross else "",
        setups_note(methods),
        "Learning rate and threshold are chosen on the training view's validation clips.",
        f"The masked share is the {'trained view' if experiment.trained else 'cross-view'}'s."
        * any(method.masked for method in methods),
        lacking_classes(experiment).strip(),
    ]
    columns = [*experiment.score_columns(metrics.values()), "Parameters", "Masked %", "Runs"]
    yield polished(
        experiment.by_method("accuracy", "Accuracy on test clips", " ".join(filter(None, sentences)), columns, cells)
    )
    yield from _caveats(experiment)
    if pooled:
        caption = (
            "Balanced accuracy: the mean of the splits' own scores, and the standard deviation between the seeds of a "
            "split and between the splits' means."
        )
        columns = ["On split", "With seed", *experiment.score_columns(("Mean of splits", "Over seeds", "Over splits"))]
        spreads = partial(_spreads, experiment.scopes)
        yield replace(
            experiment.by_method("spread", "Spread over seeds and over splits", caption, columns, spreads), folded=True
        )
    else:
        run = experiment.lead.first
        more = training(experiment, run, "train-probe", seed=run.identity.seed + 1)
        yield f"Each figure comes from one seed on one split, so there is no spread.{more}"


def setups_note(methods: Sequence[Method]) -> str:
    """For a caption: the size, frames and epochs that all setups share, and those that a setup's name leaves out."""
    found = {method: _setup_words(method) for method in methods if method.first.cache_identity}
    first = next(iter(found.values()), {})
    shared = {fact: text for fact, text in first.items() if all(other[fact] == text for other in found.values())}
    said = ", ".join(shared.values()).replace(" frames, ", " frames of ", int("image_size" in shared))
    unsaid = {
        method: ", ".join(text for fact, text in words.items() if fact not in shared and fact not in method.facts)
        for method, words in found.items()
    }
    names: dict[str, dict[str, None]] = {}
    for backbone, same in grouped(unsaid, lambda method: method.facts["backbone"]).items():
        alike = len({unsaid[method] for method in same}) == 1
        for method in same:
            names.setdefault(unsaid[method], {})[backbone if alike else method.setup] = None
    sentences = [said, *(f"{' / '.join(setups)}: {text}" for text, setups in names.items() if text)]
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def _setup_words(method: Method) -> dict[str, str]:
    """By the names that they have in `Method.facts`."""
    s, size = method.identity, (method.first.cache_identity or {}).get("image_size")
    return {
        "frames": f"{s.frames} frames",
        "image_size": f"{size} px",
        "sampling": f"{s.sampling} sampling" + f" at {s.fps:g} fps" * (s.sampling == "window"),
        "epochs": "no training" if s.kind == ZERO_SHOT else f"{s.epochs:,} epoch{'s' * (s.epochs > 1)}",
        "splits": f"split{'s' * (len(by_split(method.runs)) > 1)} {splits_of(method.runs)}",
    }


def _classes(experiment: Experiment) -> int:
    return max(len(run.classes) for method in experiment.headline for run in method.runs)


def _spreads(scopes: list[Scope], method: Method) -> Iterator[Cell]:
    yield from (splits_of(method.runs), listed(sorted({run.identity.seed for run in method.runs})))
    for scope in scopes:
        splits = by_split(method.runs) if all(map(scope.covers, method.runs)) else []
        scores = [[scope.score(run, "balanced") or 0 for run in runs] for runs in splits]
        variances = [stdev(seeds) ** 2 for seeds in scores if len(seeds) > 1]
        yield Number(fmean(map(fmean, scores))) if scores else None
        yield Number(fmean(variances) ** 0.5) if variances else None
        yield Number(stdev(map(fmean, scores))) if len(scores) > 1 else None


def lacking_classes(experiment: Experiment) -> str:
    """For a caption. It goes by the clips that were scored, which may be fewer than the manifest has."""
    gaps: dict[str, set[str]] = {view: set() for view in experiment.views}
    for method in experiment.headline:
        pairs = experiment.pool(method.runs).table.group_by(["view", "label"]).aggregate([]).to_pylist()
        for view, tested in grouped(pairs, lambda pair: pair["view"]).items():
            gaps[view] |= {pair["label"] for pair in pairs} - {pair["label"] for pair in tested}
    lacking = [f"{view} ({some(sorted(classes), 3)})" for view, classes in gaps.items() if classes]
    note = "Their balanced accuracy is over the classes that they have."
    return f" Some views lack test clips of some classes: {some(lacking, 12, '; ')}. {note}" * bool(lacking)


def _caveats(experiment: Experiment) -> Iterator[str]:
    methods = experiment.headline
    tested = [(run, run.test.views) for method in methods for run in method.runs if run.test]
    classes = _classes(experiment)
    yield f"With {classes:,} classes, guessing gives a balanced accuracy of {100 / classes:.1f}%."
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
