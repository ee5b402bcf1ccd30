"""Common against rare classes, each class's recall, and what is mistaken for what."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from tmask_cache.manifest.clips import codes, distinct
from tmask_cache.report.experiment import Experiment, Scope, average
from tmask_cache.report.methods import NO_MASK, Method, by_split
from tmask_cache.report.render.document import Block, Number, Plot, Table
from tmask_cache.report.render.plots import MOST_NAMED, label, text_inches
from tmask_cache.runs.record import Run

ROWS_AND_COLUMNS = (
    "Rows are true classes, from most to fewest training clips; columns are predictions, in the same order. A grey row "
    "has no test clips."
)


def common_classes(run: Run) -> list[str]:
    """The half with the most training clips. An odd one out is common, and ties go by name."""
    ranked = sorted(zip(run.classes, run.class_counts, strict=True), key=lambda entry: (-entry[1], entry[0]))
    return [name for name, _ in ranked[: (len(ranked) + 1) // 2]]


def training_counts(experiment: Experiment) -> dict[str, float]:
    """Each class's training clips per split, most first. Classes that only test clips have come last."""
    runs = [run for method in experiment.headline for run in method.runs]
    splits = [max(split, key=lambda run: sum(run.class_counts)) for split in by_split(runs)]
    counts = sum((Counter(dict(zip(run.classes, run.class_counts, strict=True))) for run in splits), Counter[str]())
    names = {name for run in runs for name in (*run.classes, *distinct(experiment.outcomes(run).table["label"]))}
    return {name: counts[name] / len(splits) for name in sorted(names, key=lambda name: (-counts[name], name))}


def confusion(experiment: Experiment, method: Method, scope: Scope, classes: list[str]) -> np.ndarray:
    """[true, predicted], in percent of each row, averaged like the accuracies. NaN for a class without test clips."""
    size, numbers = len(classes), {name: number for number, name in enumerate(classes)}
    counts = np.zeros((len(scope.views), size, size))
    for seeds in by_split(method.runs):
        for run in seeds:
            scored = experiment.outcomes(run)
            labels = scored.table["label"]
            true = np.array([numbers[name] for name in distinct(labels)])[codes(labels)]
            cells = true * size + np.array([numbers[name] for name in run.classes])[scored.choices]
            for of_view, view in zip(counts, scope.views, strict=True):
                of_view += np.bincount(cells[scored.views == view], minlength=size**2).reshape(size, size) / len(seeds)
    shares = _by_row(counts.sum(0) if scope.pooled else sum(map(_by_row, counts), np.zeros(1)))
    return np.where(shares.any(1, keepdims=True), 100 * shares, np.nan)


def _by_row(counts: np.ndarray) -> np.ndarray:
    """Rows that sum to 1, or stay 0. So a sum of such matrices, put through this, is their mean where present."""
    totals = counts.sum(1, keepdims=True)
    return counts / np.where(totals > 0, totals, 1)


def common_and_rare(experiment: Experiment, runs: list[Run], scope: Scope, part: str = "test") -> list[Number | None]:
    """Top-1 on the clips of the common classes, and on those of the rare ones."""

    def top1(run: Run, common: bool) -> float | None:
        if part == "test" and not scope.covers(run):
            return None
        scored = experiment.outcomes(run, part)
        chosen = np.isin(scored.labels, common_classes(run)) == common
        return scored.mean(100.0 * scored.correct, chosen, scope.views, scope.pooled)

    return [average(runs, partial(top1, common=common)) for common in (True, False)]


def classes_section(experiment: Experiment) -> Iterator[Block]:
    methods, counts = experiment.headline, training_counts(experiment)
    classes = list(counts)
    yield experiment.by_method(
        "common-rare",
        "Common and rare classes",
        "Top-1 accuracy in percent. Common is the half of the classes with the most training clips in the split.",
        experiment.score_columns(("Common", "Rare")),
        lambda method: [
            cell for scope in experiment.scopes for cell in common_and_rare(experiment, method.runs, scope)
        ],
    )
    if max(counts.values()) - fmean(counts.values()) < 1:
        yield "The classes have about equally many training clips, so common and rare mean little here."
    for scope in experiment.scopes:
        stem = scope.name.lower().replace(" ", "-")
        covered = [method for method in methods if all(map(scope.covers, method.runs))]
        recalls = [confusion(experiment, method, scope, classes).diagonal().copy() for method in covered]
        cells = [[None if np.isnan(value) else Number(float(value), digits=1) for value in found] for found in recalls]
        yield Table(
            f"recall-{stem}",
            f"Recall by class: {scope.name.lower()}",
            "In percent. A dash is a class without test clips.",
            ["Class", "Training clips", *((method.setup, method.name) for method in covered)],
            [[name, Number(counts[name], digits=0), *row] for name, *row in zip(classes, *cells, strict=True)],
            grouped=False,
            folded=True,
        )
        best = experiment.best
        if shown := [m for m in dict.fromkeys([experiment.sibling(best, NO_MASK), best]) if m and m in covered]:
            chosen = f"{best.name} has the best balanced accuracy on validation clips. " * bool(best.first.validation)
            yield Plot(
                f"confusion-{stem}-1",
                f"Confusion, {scope.name.lower()}: {best.setup}",
                chosen * (len(methods) > 1) + ROWS_AND_COLUMNS,
                confusion_figure({m.name: confusion(experiment, m, scope, classes) for m in shown}, classes),
            )


def confusion_figure(matrices: dict[str, np.ndarray], classes: list[str]) -> Figure:
    count = len(classes)
    names = [f"{label(name)} ({number})" for number, name in enumerate(classes, 1)] if count <= MOST_NAMED else [""]
    side = float(np.clip(0.125 * count, 2.6, 0.125 * MOST_NAMED if count <= MOST_NAMED else 4.5))
    left, gap = text_inches(names) + 0.3, 0.2
    width, height = left + len(matrices) * (side + gap) + 0.8, side + 0.85
    # Placed by hand: with this many labels, an automatic layout takes longer than the drawing.
    figure = Figure(figsize=(width, height))
    for place, (title, matrix) in enumerate(matrices.items()):
        axes = figure.add_axes(((left + place * (side + gap)) / width, 0.5 / height, side / width, side / height))
        extent = (0.5, count + 0.5, count + 0.5, 0.5)
        image = axes.imshow(matrix, cmap="Blues", vmin=0, vmax=100, extent=extent, interpolation="nearest")
        axes.set(title=label(title), xlabel="Predicted class", facecolor="#dddddd")
        axes.tick_params(labelsize=7.5, length=2)
        if count <= MOST_NAMED:
            axes.set_xticks(range(1, count + 1, 1 if count <= 15 else 3))
            axes.set_yticks(range(1, count + 1), names)
        if place:
            axes.set_yticks([])
        for row, column in np.argwhere(matrix >= 0.5) if count <= 10 else ():
            colour = "white" if matrix[row, column] > 55 else "black"
            axes.text(column + 1, row + 1, f"{matrix[row, column]:.0f}", ha="center", va="center", size=7, color=colour)
    bar = figure.add_axes(((width - 0.8) / width, 0.5 / height, 0.12 / width, side / height))
    figure.colorbar(image, bar, label="% of the class's clips")
    return figure
