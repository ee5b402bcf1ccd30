"""Calibrated runs beside the probes that they were made from: TransDARC's experiments."""

from collections.abc import Callable, Iterator

import numpy as np

from tmask_cache.errors import some
from tmask_cache.report.experiment import MOST_FEATURED, Experiment, minus, one_view, switches
from tmask_cache.report.methods import COMPONENTS, Method, grouped, in_order, splits_of
from tmask_cache.report.render.document import Block, Cell, Number, Plot, Table
from tmask_cache.report.render.tsne import CAVEAT, FEWEST_POINTS, MOST_POINTS, Map, map_figure, tsne
from tmask_cache.report.sections.classes import common_and_rare, training_counts
from tmask_cache.report.sections.differences import compare, verdict_blocks
from tmask_cache.report.suggestions import cache_of, suggested
from tmask_cache.runs.record import Run
from tmask_cache.transdarc.record import read_calibration, read_embedding_sample
from tmask_cache.transdarc.settings import CalibrationSettings

_AVERAGED = (
    "In percent, with folds pooled, ± the standard deviation where there are several runs. Where validation clips "
    "chose the epoch, their figures are optimistic."
)
Bases = dict[Method, list[Run]]
"""The very runs that were calibrated. Empty for embeddings from a file, or where one of them is gone."""


def _bases(experiment: Experiment, method: Method) -> list[Run]:
    """A base may be in no other table, as when a run on more views supersedes it."""
    names = {read_calibration(run).base_run for run in method.runs}
    runs = [run for name in names if (run := experiment.sound.get(name or "")) and run.test]
    return in_order(runs) if len(runs) == len(names) else []


def _calibrating(experiment: Experiment, setting: str, value: object) -> str:
    """A sentence with the command that repeats a calibration, with one setting flipped to or from this value."""
    for *_, method in experiment.variants:
        if (base := _bases(experiment, method)) and cache_of(experiment.workspace, base[0]):
            settings = CalibrationSettings.of(method.identity).model_dump(exclude_defaults=True)
            settings[setting] = None if settings.get(setting) == value else value
            return f" Run {suggested(experiment.workspace, 'calibrate', base[0].name, **settings)}."
    return ""


def transdarc_section(experiment: Experiment) -> Iterator[Block]:
    bases = {method: _bases(experiment, method) for method in experiment.headline if method.first.kind == "calibrated"}
    if not bases:
        return
    yield Table(
        "transdarc",
        "Before and after calibration",
        f"{_AVERAGED} Splits: {splits_of(run for method in bases for run in method.runs)}.",
        ["Method", "Calibration", *experiment.part_columns],
        _before_and_after(bases, experiment.part_scores),
    )
    if alone := [method.title for method in bases if not bases[method]]:
        yield (
            f"There are no figures from before calibration for {some(alone, separator=' / ')}: the embeddings came "
            "from a file, or the base run is removed or left out. A file's figures come from evaluate --predictions."
        )
    if compared := [found for method in bases for found in compare(experiment, method, bases[method])]:
        yield from verdict_blocks(compared, "transdarc-differences", "TransDARC")
    yield from _components(experiment)
    yield from _heads(experiment)
    yield _common_and_rare(experiment, bases)
    if len(experiment.views) > 1:
        yield _sensors(experiment, bases)
    yield _samples(bases)
    for number, method in enumerate(list(bases)[:MOST_FEATURED], 1):
        yield from _maps(experiment, method, number)


def _before_and_after(bases: Bases, cells: Callable[[list[Run]], list[Number | None]]) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    for method, base in bases.items():
        before, after = cells(base), cells(method.runs)
        steps = {"before": before, "after": after, "change": list(map(minus, after, before))}
        rows += [[method.title, step, *steps[step]] for step in (steps if base else ["after"])]
    return rows


def _components(experiment: Experiment) -> Iterator[Block]:
    rows: list[list[Cell]] = []
    for variants in experiment.variants:
        if len({switches(method)[:-1] for method in variants}) < 2:
            continue
        fullest = variants[-1]
        if base := _bases(experiment, fullest):
            rows.append([fullest.title, "the probe's own", *[None] * len(COMPONENTS), *experiment.part_scores(base)])
        for method in variants:
            shown = (f"{value:,}" if value else "off" for value in switches(method)[:-1])
            head = CalibrationSettings.of(method.identity).head
            rows.append([fullest.title, head, *shown, *experiment.part_scores(method.runs)])
    if not rows:
        yield "No calibration has run with a component on and off." + _calibrating(experiment, "mine_every", 0)
        return
    yield Table(
        "transdarc-components",
        "Each component on and off",
        f"{_AVERAGED} A component that is on shows its setting: samples per class and branch, variants per clip, or "
        "epochs between passes over hard samples. Mining changes nothing where an earlier epoch is kept.",
        ["Method", "Head", *(("Component", name) for name in COMPONENTS.values()), *experiment.part_columns],
        rows,
    )


def _heads(experiment: Experiment) -> Iterator[Block]:
    rows: list[list[Cell]] = []
    for variants in experiment.variants:
        for same in grouped(variants, lambda method: switches(method)[:-1]).values():
            if len(same) == 2:
                plain, attention = (experiment.part_scores(method.runs) for method in same)
                named = {"plain layer": plain, "attention": attention, "change": list(map(minus, attention, plain))}
                rows += [[same[-1].title, name, *cells] for name, cells in named.items()]
    if not rows:
        yield "No calibration has run with both heads." + _calibrating(experiment, "head", "plain")
        return
    yield Table(
        "transdarc-heads",
        "Attention head against a plain layer",
        f"{_AVERAGED} Both heads have the same settings for calibration.",
        ["Method", "Head", *experiment.part_columns],
        rows,
    )


def _common_and_rare(experiment: Experiment, bases: Bases) -> Table:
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
        _before_and_after(bases, cells),
    )


def _sensors(experiment: Experiment, bases: Bases) -> Table:
    def cells(method: Method, view: str) -> Iterator[Cell]:
        for metric in ("balanced", "top1"):
            before, after = (experiment.accuracy(runs, one_view(view), metric) for runs in (bases[method], method.runs))
            yield from (before, after, minus(after, before))

    scored = [(m, view) for m in bases for view in experiment.views if all(map(one_view(view).covers, m.runs))]
    return Table(
        "transdarc-sensors",
        "Every sensor, before and after",
        f"In percent, on test clips. Trained on {', '.join(experiment.train_views)}.",
        ["Method", "View", *((name, step) for name in ("Balanced", "Top-1") for step in ("Before", "After", "Change"))],
        [[method.title, view, *cells(method, view)] for method, view in scored],
    )


def _samples(bases: Bases) -> Table:
    def cells(run: Run) -> list[Cell]:
        made = read_calibration(run)
        counts = len(made.common), len(made.rare), made.real_samples, made.generated_samples
        return [run.identity.split, run.identity.seed, made.eta, *counts]

    counted = ("Classes", "Common"), ("Classes", "Rare"), ("Samples", "Real"), ("Samples", "Generated")
    return Table(
        "transdarc-samples",
        "What each head was trained on",
        "A class with at least eta training clips was common. Where no class reached the setting, eta was lowered so "
        "that the more frequent half was.",
        ["Method", "Split", "Seed", "eta", *counted],
        [[method.title, *cells(run)] for method in bases for run in method.runs],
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
