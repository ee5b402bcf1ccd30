"""Calibrated runs beside the probes that they were made from: TransDARC's experiments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tmask_cache.errors import some
from tmask_cache.report.components import COMPONENTS, HEAD
from tmask_cache.report.experiment import (
    METRIC_NAMES,
    MOST_FEATURED,
    PART_METRICS,
    Experiment,
    accuracy,
    minus,
    one_view,
    validation,
)
from tmask_cache.report.methods import Method, grouped, in_order, listed, values_of
from tmask_cache.report.render.document import Block, Cell, Heading, Number, Plot, Table
from tmask_cache.report.render.tsne import CAVEAT, FEWEST_POINTS, MOST_POINTS, Map, map_figure, tsne
from tmask_cache.report.sections.classes import common_and_rare, training_counts
from tmask_cache.report.sections.differences import compare, verdict_blocks
from tmask_cache.runs.record import RECORD, Run, read_run
from tmask_cache.transdarc.record import read_calibration, read_embedding_sample

_AVERAGED = (
    "In percent: the mean over splits, ± the standard deviation where there are several runs. Validation clips chose "
    "the epoch, so their figures are optimistic."
)


@dataclass(frozen=True)
class Calibrated:
    before: list[Run]
    """The very runs that were calibrated. Empty for embeddings from a file, or where one of them is gone."""
    after: Method

    @property
    def sides(self) -> dict[str, list[Run]]:
        return {"before": self.before, "after": self.after.runs}


def _bases(experiment: Experiment, method: Method) -> list[Run]:
    """Read from their folders: a base may be in no other table, as when a run on more views supersedes it."""
    names = {read_calibration(run).base_run for run in method.runs}
    folders = [experiment.workspace.runs / name for name in names if name]
    runs = [read_run(folder) for folder in folders if (folder / RECORD).exists()]
    return in_order(runs) if len(runs) == len(names) and all(run.test for run in runs) else []


def transdarc_section(experiment: Experiment) -> Iterator[Block]:
    calibrated = [Calibrated(_bases(experiment, m), m) for m in experiment.headline if m.first.kind == "calibrated"]
    if not calibrated:
        return
    yield _before_and_after(experiment, calibrated)
    if alone := [own.after.title for own in calibrated if not own.before]:
        yield (
            f"There are no figures from before calibration for {some(alone, separator=' / ')}: the embeddings came "
            "from a file, or the base run is removed. `tmask-cache evaluate --predictions FILE` "
            "adds such a model's own figures."
        )
    compared = []
    for own in calibrated:
        compared += compare(experiment, own.after, *experiment.matched(own.before, own.after.runs))
    if compared:
        yield from verdict_blocks(compared, "transdarc-differences", "TransDARC")
    yield from _components(experiment)
    yield from _heads(experiment)
    yield _common_and_rare(experiment, calibrated)
    if len(experiment.views) > 1:
        yield _sensors(experiment, calibrated)
    yield _samples(calibrated)
    for number, own in enumerate(calibrated[:MOST_FEATURED], 1):
        yield from _maps(experiment, own.after, number)


def _columns(experiment: Experiment) -> list[Heading]:
    parts = ["Validation", *(f"Test, {scope.name.lower()}" for scope in experiment.scopes)]
    return [(part, METRIC_NAMES[metric]) for part in parts for metric in PART_METRICS]


def _scores(experiment: Experiment, runs: Sequence[Run]) -> list[Number | None]:
    return [*(validation(runs, metric) for metric in PART_METRICS), *experiment.scores(runs, PART_METRICS)]


def _with_change(own: Calibrated, before: list[Number | None], after: list[Number | None]) -> Iterator[list[Cell]]:
    if own.before:
        yield [own.after.title, "before", *before]
    yield [own.after.title, "after", *after]
    if own.before:
        yield [own.after.title, "change", *map(minus, after, before)]


def _before_and_after(experiment: Experiment, calibrated: list[Calibrated]) -> Table:
    splits = listed(values_of((run for own in calibrated for run in own.after.runs), "split"))
    return Table(
        "transdarc",
        "Before and after calibration",
        f"{_AVERAGED} Splits: {splits}.",
        ["Method", "Calibration", *_columns(experiment)],
        [
            row
            for own in calibrated
            for row in _with_change(own, *(_scores(experiment, runs) for runs in own.sides.values()))
        ],
    )


def _switches(method: Method) -> tuple[int, ...]:
    return tuple(method.first.settings[name] for name in COMPONENTS)


def _components(experiment: Experiment) -> Iterator[Block]:
    rows: list[list[Cell]] = []
    for variants in experiment.variants:
        if len({_switches(method) for method in variants}) < 2:
            continue
        fullest = variants[-1]
        if base := _bases(experiment, fullest):
            rows.append([fullest.title, "the probe's own", *[None] * len(COMPONENTS), *_scores(experiment, base)])
        for method in variants:
            switches = (f"{value:,}" if value else "off" for value in _switches(method))
            rows.append([fullest.title, method.first.settings[HEAD], *switches, *_scores(experiment, method.runs)])
    if not rows:
        yield "No calibration has run with a component on and off. `tmask-cache sweep transdarc-components` does that."
        return
    yield Table(
        "transdarc-components",
        "Each component on and off",
        f"{_AVERAGED} A component that is on shows its setting: samples per class and branch, variants per clip, or "
        "epochs between passes over hard samples. Mining changes nothing where an earlier epoch is kept.",
        ["Method", "Head", *(("Component", name) for name in COMPONENTS.values()), *_columns(experiment)],
        rows,
    )


def _heads(experiment: Experiment) -> Iterator[Block]:
    rows: list[list[Cell]] = []
    for variants in experiment.variants:
        for same in grouped(variants, lambda method: _switches(method)).values():
            if len(same) == 2:
                plain, attention = (_scores(experiment, method.runs) for method in same)
                named = {"plain layer": plain, "attention": attention, "change": list(map(minus, attention, plain))}
                rows += [[same[-1].title, name, *cells] for name, cells in named.items()]
    if not rows:
        yield "No calibration has run with both heads. `tmask-cache sweep transdarc-head` does that."
        return
    yield Table(
        "transdarc-heads",
        "Attention head against a plain layer",
        f"{_AVERAGED} Both heads have the same settings for calibration.",
        ["Method", "Head", *_columns(experiment)],
        rows,
    )


def _common_and_rare(experiment: Experiment, calibrated: list[Calibrated]) -> Table:
    places = {f"Test, {scope.name.lower()}": (scope, "test") for scope in experiment.scopes}
    places = {"Validation": (experiment.validated, "val"), **places}

    def cells(runs: list[Run]) -> list[Number | None]:
        return [cell for scope, part in places.values() for cell in common_and_rare(experiment, runs, scope, part)]

    return Table(
        "transdarc-common-rare",
        "Common and rare classes, before and after",
        "Top-1 accuracy in percent. As under Classes, common is the half of the classes with the most training clips, "
        "whichever the calibration treated as common.",
        ["Method", "Calibration", *((place, kind) for place in places for kind in ("Common", "Rare"))],
        [row for own in calibrated for row in _with_change(own, *map(cells, own.sides.values()))],
    )


def _sensors(experiment: Experiment, calibrated: list[Calibrated]) -> Table:
    def cells(own: Calibrated, view: str, metric: str) -> list[Cell]:
        before, after = (accuracy(runs, one_view(view), metric) for runs in own.sides.values())
        return [before, after, minus(after, before)]

    steps = ("Before", "After", "Change")
    return Table(
        "transdarc-sensors",
        "Every sensor, before and after",
        f"In percent, on test clips. Trained on {', '.join(experiment.train_views)}.",
        ["Method", "View", *((METRIC_NAMES[metric], step) for metric in PART_METRICS for step in steps)],
        [
            [own.after.title, view, *(cell for metric in PART_METRICS for cell in cells(own, view, metric))]
            for own in calibrated
            for view in experiment.views
            if all(map(one_view(view).covers, own.after.runs))
        ],
    )


def _samples(calibrated: list[Calibrated]) -> Table:
    def cells(run: Run) -> list[Cell]:
        made = read_calibration(run)
        counts = len(made.common), len(made.rare), made.real_samples, made.generated_samples
        return [run.settings["split"], run.settings["seed"], made.eta, *counts]

    return Table(
        "transdarc-samples",
        "What each head was trained on",
        "A class with at least eta training clips was common. Where no class reached the setting, eta was lowered so "
        "that the more frequent half was.",
        [
            *("Method", "Split", "Seed", "eta"),
            *(("Classes", kind) for kind in ("Common", "Rare")),
            *(("Samples", kind) for kind in ("Real", "Generated")),
        ],
        [[own.after.title, *cells(run)] for own in calibrated for run in own.after.runs],
        folded=True,
    )


def calibration_maps(run: Run) -> tuple[Map, Map] | None:
    """Before and after, from one fit, so that a place means the same in both."""
    sample, random = read_embedding_sample(run), np.random.default_rng(0)
    before, after = (random.permutation(len(rows))[:MOST_POINTS] for rows in (sample.before, sample.after))
    if len(before) < FEWEST_POINTS:
        return None
    points, classes = tsne(np.concatenate([sample.before[before], sample.after[after]])), np.array(run.classes)
    return (
        Map(points[: len(before)], classes[sample.before_labels[before]]),
        Map(points[len(before) :], classes[sample.after_labels[after]]),
    )


def _maps(experiment: Experiment, method: Method, number: int) -> Iterator[Block]:
    if maps := calibration_maps(method.first):
        before, after = maps
        titled = {
            f"Before: {len(before.points):,} training clips": before,
            f"After: {len(after.points):,} of the head's samples": after,
        }
        yield Plot(
            f"transdarc-tsne-{number}",
            f"t-SNE before and after: {method.title}",
            f"Of the first split and seed, by class. The head's samples are real and generated. Both panels come from "
            f"one fit. {CAVEAT}",
            map_figure(titled, list(training_counts(experiment)), same_axes=True),
        )
