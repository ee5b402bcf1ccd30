"""A method minus its baseline, clip by clip, and whether that is more than noise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tmask_cache.errors import some
from tmask_cache.manifest.clips import flags
from tmask_cache.report.experiment import METRIC_NAMES, PART_METRICS, Experiment, Scope
from tmask_cache.report.methods import Method
from tmask_cache.report.render.document import Block, Cell, Number, Table
from tmask_cache.report.suggestions import training
from tmask_cache.runs.pooling import FEW_PEOPLE, Difference, Pool, caution
from tmask_cache.runs.record import Run


@dataclass(frozen=True)
class Compared:
    """A method less its baseline in one scope."""

    method: Method
    scope: Scope
    gains: Pool

    @property
    def names(self) -> list[Cell]:
        return [self.method.setup, self.method.name, self.scope.name]

    def difference(self, metric: str) -> Difference:
        return self.gains.difference(self.scope.views, metric, self.scope.pooled)


def compare(experiment: Experiment, method: Method, baseline_runs: list[Run]) -> list[Compared]:
    """In each scope that the runs cover. Only the splits, seeds and clips that both sides have count."""
    baseline_runs, runs = experiment.matched(baseline_runs, method.runs)
    gains = Pool.paired(runs, baseline_runs, experiment.outcomes)
    return [Compared(method, scope, gains) for scope in experiment.scopes if gains and all(map(scope.covers, runs))]


def differences_section(experiment: Experiment) -> Iterator[Block]:
    compared = [c for p in experiment.pairs for c in compare(experiment, p.masked, p.baseline_runs)]
    paired = [pair.masked for pair in experiment.pairs]
    masked = (method for method in experiment.headline if method.masked and method.first.kind == "probe")
    if alone := [method.title for method in masked if method not in paired]:
        yield (
            f"No run with --mask none has the same settings, split and test clips as {some(alone, separator=' / ')}, "
            "so there is nothing to subtract."
        )
    elif not compared:
        varied = dict.fromkeys(("probe", "probe_option", "lr"))
        sweep = training(experiment, experiment.lead.first, "sweep", "probes", **varied, mask=None)
        yield f"No probe has run both with and without a mask.{sweep}"
    if compared:
        yield from verdict_blocks(compared, "differences", experiment.paired_mask)
        yield from _short_and_full([pair for pair in compared if "short" in pair.gains.table.column_names])


def verdict_blocks(compared: list[Compared], stem: str, change: str) -> Iterator[Block]:
    """`change` is what each pair's second method adds to its baseline."""
    found = [[pair.difference(metric) for metric in PART_METRICS] for pair in compared]
    parts = ("Difference", "Low", "High", "Verdict")
    yield Table(
        stem,
        f"{change} minus baseline",
        "In percentage points, on the same clips, pooled over the splits and averaged over the seeds that both have. "
        "Low and high bound a 95% interval over the test people. It is not corrected for the number of comparisons. "
        + caution(differences[0] for differences in found),
        ["Setup", "Method", "Views", "Subjects", *((METRIC_NAMES[m], part) for m in PART_METRICS for part in parts)],
        [[*pair.names, *_judged(differences, change)] for pair, differences in zip(compared, found, strict=True)],
    )
    if few := [pair for pair, (first, _) in zip(compared, found, strict=True) if 1 < first.people < FEW_PEOPLE]:
        yield _by_subject(few, stem, change)


def _judged(differences: list[Difference], change: str) -> Iterator[Cell]:
    yield differences[0].people or None
    for found in differences:
        yield from (Number(value, signed=True) for value in (found.difference, found.low, found.high))
        yield found.verdict(change) if found.over == "people" else "no verdict"


def _by_subject(compared: list[Compared], stem: str, change: str) -> Table:
    found = [pair.gains.by_person(pair.scope.views, "balanced", pair.scope.pooled) for pair in compared]
    subjects = sorted({subject for gains in found for subject in gains}, key=lambda name: (len(name), name))
    return Table(
        f"{stem}-by-subject",
        f"{change} minus baseline, by test subject",
        "Balanced accuracy, in percentage points.",
        ["Setup", "Method", "Views", *(("Subject", subject) for subject in subjects)],
        [
            [*pair.names, *(Number(gains[subject], signed=True) if subject in gains else None for subject in subjects)]
            for pair, gains in zip(compared, found, strict=True)
        ],
    )


def _short_and_full(compared: list[Compared]) -> Iterator[Block]:
    def short(pair: Compared) -> np.ndarray:
        return flags(pair.gains.table["short"])

    if not any(short(pair).any() for pair in compared):
        yield "No test clip is too short for the sampling."
        return

    def cells(pair: Compared, chosen: np.ndarray) -> list[Cell]:
        chosen = chosen & pair.gains.within(pair.scope.views)
        if not chosen.any():
            return [0, None, None]
        part = replace(pair, gains=pair.gains.where(chosen))
        share = Number(100 * float(part.gains.table["masked_share"].to_numpy().mean()), digits=1)
        return [int(chosen.sum()), share, Number(part.difference("top1").difference, signed=True)]

    parts = ("Clips", "Masked %", "Top-1 gain")
    yield Table(
        "short-clips",
        "Full and short clips",
        "A short clip cannot fill a window, so its frames lie closer together or repeat, and tend to be masked more. "
        "The gain is over the baseline, in percentage points.",
        ["Setup", "Method", "Views", *((kind, part) for kind in ("Full clips", "Short clips") for part in parts)],
        [[*pair.names, *cells(pair, ~short(pair)), *cells(pair, short(pair))] for pair in compared],
    )
