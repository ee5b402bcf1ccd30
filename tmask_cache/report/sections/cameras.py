"""Each method trained on every camera and tested on every other: tables, heat maps and their means."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tmask_cache.report.experiment import METRIC_NAMES, PART_METRICS, Scope, one_view
from tmask_cache.report.matrix import Matrix, Row
from tmask_cache.report.render.document import Block, Cell, Number, Plot, Table
from tmask_cache.report.render.plots import label, text_inches
from tmask_cache.report.render.polish import polished
from tmask_cache.report.sections.accuracy import lacking_classes, setups_note
from tmask_cache.report.sections.classes import ROWS_AND_COLUMNS, confusion, confusion_figure, training_counts
from tmask_cache.runs.pooling import caution

_MOST_MAPS = 6
_MEANS = {
    "Same camera": "Same camera is the mean of the diagonal.",
    "Another camera": "Another camera is the mean of the scores of single cameras on each other one.",
    "Leave one camera out": "Leave one camera out trains on all the others, and tests on that one.",
}


def cameras_section(matrices: Sequence[Matrix]) -> Iterator[Block]:
    rows = [row for matrix in matrices for row in matrix.rows]
    about = f"{setups_note([row.method for row in rows])}{lacking_classes(rows[0].experiment)}"
    if means := [name for name in _MEANS if any(name in matrix.protocols for matrix in matrices)]:
        yield polished(
            Table(
                "cameras",
                "Accuracy across cameras",
                f"In percent, with any folds pooled. {' '.join(_MEANS[name] for name in means)} {about}",
                ["Setup", "Method", *((name, METRIC_NAMES[metric]) for name in means for metric in PART_METRICS)],
                [[m.setup, m.name, *(m.mean(n, metric) for n in means for metric in PART_METRICS)] for m in matrices],
            )
        )
    drawn = sorted(matrices, key=lambda matrix: -matrix.validated)[:_MOST_MAPS]
    caption = "Balanced accuracy in percent, with any folds pooled. Rows are trained on, and columns are tested on."
    for number, matrix in enumerate(matrices, 1):
        name, cells = "matrix" + f"-{number}" * (number > 1), _cells(matrix)
        title = f"Train by test: {matrix.title}"
        if matrix in drawn:
            yield Plot(name, title, f"{caption} A frame marks a view that was trained on.", _heat_map(matrix, cells))
        scores = (cell for _, found in cells for cell in found if isinstance(cell, Number))
        note = caution(score.interval for score in scores if score.interval)
        yield Table(
            name,
            title,
            f"{caption}{_unknown_classes(matrix)} In brackets is the 95% interval over people. {note}",
            ["Trained on", *matrix.views, "Mean, trained", "Mean, unseen"],
            [[name, *found] for name, found in cells],
            grouped=False,
        )
    yield from _confusion(drawn[0])


def _unknown_classes(matrix: Matrix) -> str:
    def lacks(row: Row) -> bool:
        return any(view.unknown_labels for run in row.method.runs if run.test for view in run.test.views.values())

    names = [row.name for row in matrix.rows if lacks(row)]
    return f" Training on {'; '.join(names)} lacks a class, whose test clips count as errors." * bool(names)


def _bare(score: Number | None) -> Number | None:
    return score and replace(score, spread=None, interval=None)


def _cells(matrix: Matrix) -> list[tuple[str, list[Cell]]]:
    """A score for each view, and then the means over the trained and the unseen views."""
    found: list[tuple[str, list[Cell]]] = []
    for row in matrix.rows:
        seen, unseen = ([v for v in matrix.views if (v in row.trained) == trained] for trained in (True, False))
        accuracy = partial(row.experiment.accuracy, row.method.runs, metric="balanced")
        by_view = [accuracy(one_view(view)) for view in matrix.views]
        means = [accuracy(Scope("", tuple(views), False), interval=True) if views else None for views in (seen, unseen)]
        found.append((row.name, [*map(_bare, by_view), *means]))
    for name in matrix.protocols:
        by_view, mean = [matrix.mean(name, view=view) for view in matrix.views], matrix.mean(name)
        found.append((name, [*map(_bare, by_view), *([mean, None] if name == "Same camera" else [None, mean])]))
    return found


def _heat_map(matrix: Matrix, cells: list[tuple[str, list[Cell]]]) -> Figure:
    """A gap parts the single cameras from the other rows, those from the means, and the views from their mean."""
    cells = [(name, found) for name, found in cells if name != "Same camera"]
    count, names = len(matrix.views), [label(name) for name, _ in cells]
    heads = [*map(label, matrix.views), "Mean, unseen"]
    starts = {len(matrix.singles), len(matrix.rows)} - {0}
    ys = [n + 0.3 * sum(n >= start for start in starts) for n in range(len(cells))]
    xs = [*range(count), count + 0.3]
    figure = Figure(
        figsize=(text_inches(names) + 0.62 * len(xs) + 1.7, 0.33 * len(ys) + 0.6 * text_inches(heads) + 0.6),
        layout="constrained",
    )
    axes = figure.add_subplot()
    # Every other row and column of the mesh lies between two cells, and stays empty.
    scores = np.full((2 * len(ys) - 1, 2 * len(xs) - 1), np.nan)
    for n, (y, (_, found)) in enumerate(zip(ys, cells, strict=True)):
        for m, (x, score) in enumerate(zip(xs, [*found[:count], found[-1]], strict=True)):
            if isinstance(score, Number):
                scores[2 * n, 2 * m], colour = score.value, "white" if score.value > 60 else "black"
                axes.text(x, y, f"{score.value:.0f}", ha="center", va="center", color=colour)
            if n < len(matrix.rows) and m < count and matrix.views[m] in matrix.rows[n].trained:
                axes.add_patch(Rectangle((x - 0.45, y - 0.42), 0.9, 0.84, fill=False, color="#e08a1e", linewidth=1.5))
    edges = (np.add.outer(places, (-0.49, 0.49)).ravel() for places in (xs, ys))
    mesh = axes.pcolormesh(*edges, scores, cmap="Blues", vmin=0, vmax=100, zorder=0)
    axes.set_xticks(xs, heads, rotation=30, ha="left", rotation_mode="anchor")
    axes.set_yticks(ys, names)
    axes.set(xlabel="Tested on", ylabel="Trained on", ylim=(ys[-1] + 0.5, -0.5))
    axes.tick_params(length=0, labeltop=True, labelbottom=False)
    axes.xaxis.set_label_position("top")
    axes.spines[:].set_visible(False)
    figure.colorbar(mesh, label="Balanced accuracy (%)")
    return figure


def _confusion(matrix: Matrix) -> Iterator[Block]:
    classes = list(dict.fromkeys(name for row in matrix.rows for name in training_counts(row.experiment)))
    panels = {}
    for name, by_view in matrix.protocols.items():
        found = np.ma.masked_invalid(
            [confusion(r.experiment, r.method, one_view(view), classes) for view, rows in by_view.items() for r in rows]
        )
        panels[name] = found.mean(0).filled(np.nan)
    if panels:
        caption = f"The method with the best balanced accuracy on validation clips. {ROWS_AND_COLUMNS}"
        yield Plot("confusion", f"Confusion: {matrix.title}", caption, confusion_figure(panels, classes))
