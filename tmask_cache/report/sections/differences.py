"""A method minus its baseline, clip by clip, and whether that is more than noise."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tmask_cache.errors import some
from tmask_cache.report.experiment import METRIC_NAMES, PART_METRICS, Experiment, Scope
from tmask_cache.report.intervals import FEWEST_SUBJECTS, RESAMPLES, Gains
from tmask_cache.report.methods import Method, by_split
from tmask_cache.report.render.document import Block, Cell, Number, Table
from tmask_cache.report.suggestions import training
from tmask_cache.runs.record import Run


@dataclass(frozen=True)
class Compared:
    """The test clips of a method and its baseline in one scope, pooled over splits. Values are means over seeds."""

    method: Method
    scope: Scope
    clips: dict[str, np.ndarray]

    @property
    def names(self) -> list[Cell]:
        return [self.method.setup, self.method.name, self.scope.name]

    @property
    def has_subjects(self) -> bool:
        return bool((self.clips["subjects"] != "").all())

    def gains(self, metric: str, chosen: np.ndarray | slice = slice(None)) -> Gains:
        clips = {name: values[chosen] for name, values in self.clips.items()}
        same = np.zeros(len(clips["gain"]))
        groups, labels = same if self.scope.pooled else clips["views"], same if metric == "top1" else clips["labels"]
        return Gains(clips["gain"], clips["subjects"], groups, labels)


def compare(experiment: Experiment, method: Method, baseline_runs: list[Run]) -> list[Compared]:
    """In each scope that the runs cover. Only the splits, seeds and clips that both sides have count."""
    (baseline_runs, runs), splits = experiment.matched(baseline_runs, method.runs), []
    for on_split in by_split(runs):
        same = [run for run in baseline_runs if run.identity.split == on_split[0].identity.split]
        baseline, changed = ([experiment.outcomes(run) for run in side] for side in (same, on_split))
        clips = {name: getattr(changed[0], name) for name in ("views", "labels", "subjects", "short", "masked_share")}
        clips["gain"] = np.mean([seed.correct for seed in changed], 0) - np.mean([seed.correct for seed in baseline], 0)
        splits.append({name: values for name, values in clips.items() if values is not None})
    if not splits:
        return []
    pooled = {name: np.concatenate([clips[name] for clips in splits]) for name in splits[0]}
    within = {scope: np.isin(pooled["views"], scope.views) for scope in experiment.scopes}
    return [
        Compared(method, scope, {name: values[chosen] for name, values in pooled.items()})
        for scope, chosen in within.items()
        if all(map(scope.covers, runs))
    ]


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
        sweep = training(experiment.workspace, experiment.lead.first, "sweep", "probes", **varied, mask=None)
        yield f"No probe has run both with and without a mask.{sweep}"
    if compared:
        yield from verdict_blocks(compared, "differences", experiment.paired_mask)
        yield from _short_and_full([pair for pair in compared if "short" in pair.clips])


def verdict_blocks(compared: list[Compared], stem: str, change: str) -> Iterator[Block]:
    """`change` is what each pair's second method adds to its baseline."""
    rows = [[*pair.names, *_judged(pair, change)] for pair in compared]
    parts = ("Difference", "Low", "High", "Verdict")
    yield Table(
        stem,
        f"{change} minus baseline",
        f"In percentage points, on the same clips, pooled over the splits and averaged over the seeds that both have. "
        f"Low and high bound a 95% interval from {RESAMPLES:,} resamples of whole subjects, jointly across views. It "
        "covers the choice of test subjects, not that of seeds, and is not corrected for the number of comparisons.",
        ["Setup", "Method", "Views", "Subjects", *((METRIC_NAMES[m], part) for m in PART_METRICS for part in parts)],
        rows,
    )
    if not all(pair.has_subjects for pair in compared):
        yield "Some test clips name no subject, so there is no interval. Add a subject column to the manifest."
    if few := [pair for pair in compared if pair.has_subjects and len(set(pair.clips["subjects"])) < FEWEST_SUBJECTS]:
        yield (
            f"With fewer than {FEWEST_SUBJECTS} test subjects an interval cannot be trusted, so there is no verdict. "
            "Further splits add subjects."
        )
        yield _by_subject(few, stem, change)


def _judged(compared: Compared, change: str) -> list[Cell]:
    cells: list[Cell] = [len(set(compared.clips["subjects"])) if compared.has_subjects else None]
    for metric in PART_METRICS:
        gains = compared.gains(metric)
        cells.append(Number(gains.difference(), signed=True))
        if compared.has_subjects and (interval := gains.interval()):
            cells += [Number(interval.low, signed=True), Number(interval.high, signed=True), interval.verdict(change)]
        else:
            cells += [None, None, "no verdict"]
    return cells


def _by_subject(compared: list[Compared], stem: str, change: str) -> Table:
    found = [pair.gains("balanced").by_subject() for pair in compared]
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
    if not any(pair.clips["short"].any() for pair in compared):
        yield "No test clip is too short for the sampling."
        return

    def cells(pair: Compared, chosen: np.ndarray) -> list[Cell]:
        if not chosen.any():
            return [0, None, None]
        share = Number(100 * float(pair.clips["masked_share"][chosen].mean()), digits=1)
        return [int(chosen.sum()), share, Number(pair.gains("top1", chosen).difference(), signed=True)]

    parts = ("Clips", "Masked %", "Top-1 gain")
    yield Table(
        "short-clips",
        "Full and short clips",
        "A short clip cannot fill a window, so its frames lie closer together or repeat, and tend to be masked more. "
        "The gain is over the baseline, in percentage points.",
        ["Setup", "Method", "Views", *((kind, part) for kind in ("Full clips", "Short clips") for part in parts)],
        [[*pair.names, *cells(pair, ~pair.clips["short"]), *cells(pair, pair.clips["short"])] for pair in compared],
    )
