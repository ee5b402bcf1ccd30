"""Accuracies and paired differences with their 95% intervals, from the clips of several folds and seeds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa

from tmask_cache.manifest.clips import codes, distinct
from tmask_cache.runs.intervals import Sample
from tmask_cache.runs.metrics import METRICS
from tmask_cache.runs.outcomes import Outcomes, on_shared_clips, row_numbers
from tmask_cache.runs.predictions import Results
from tmask_cache.runs.record import Run
from tmask_cache.system.records import Value

FEW_PEOPLE = 8
"""With fewer, Student's quantile alone widens an interval by a quarter or more, and the user is told why."""
_RANKS = {"balanced": 1, "top1": 1, "top5": 5}
Read = Callable[[Run], Outcomes]


class Interval(Value):
    low: float
    high: float
    people: int
    """0 where any clip names none."""
    over: Literal["people", "clips"]
    """With fewer than two people the interval is over clips, and says nothing about other people."""


class Accuracy(Interval):
    value: float

    def shown(self) -> str:
        return f"{self.value:.1f} ({self.low:.1f} to {self.high:.1f})"


class Difference(Interval):
    difference: float

    def shown(self) -> str:
        return f"{self.difference:+z.1f} ({self.low:+z.1f} to {self.high:+z.1f})"

    def verdict(self, method: str) -> str:
        return f"{method} better" if self.low > 0 else f"{method} worse" if self.high < 0 else "within noise"


Headline = dict[str, dict[str, Accuracy]]
"""By `trained_view` and `cross_view`, where the results have them, and then by metric."""


@dataclass(frozen=True)
class Pool:
    """The clips of all folds. Seeds are not people: they are averaged for each clip, and add no rows."""

    table: pa.Table
    hits: dict[int, np.ndarray]
    """By k, how often each clip's class is among the first k; or how much more often than with a baseline."""

    @classmethod
    def of(cls, folds: Iterable[Sequence[Outcomes]]) -> "Pool":
        """Each fold is given as its seeds."""
        return cls.joined([_averaged(on_shared_clips(seeds)) for seeds in folds])

    @classmethod
    def of_runs(cls, runs: Iterable[Run], read: Read = Outcomes.read) -> "Pool":
        return cls.of(list(map(read, seeds)) for seeds in _by_split(runs).values())

    @classmethod
    def aligned(
        cls, runs: Iterable[Run], baseline: Iterable[Run], read: Read = Outcomes.read, read_baseline: Read | None = None
    ) -> "tuple[Pool, Pool] | None":
        """A pool for each side, of the clips that both scored in the same split. None if there are none."""
        ours, theirs, folds = _by_split(runs), _by_split(baseline), []
        for split in (split for split in ours if split in theirs):
            shared = on_shared_clips([*map(read, ours[split]), *map(read_baseline or read, theirs[split])])
            folds.append((_averaged(shared[: len(ours[split])]), _averaged(shared[len(ours[split]) :])))
        if not any(len(fold.table) for fold, _ in folds):
            return None
        return cls.joined([fold for fold, _ in folds]), cls.joined([fold for _, fold in folds])

    @classmethod
    def paired(cls, runs: Iterable[Run], baseline: Iterable[Run], read: Read = Outcomes.read) -> "Pool | None":
        """The runs less the baseline."""
        pools = cls.aligned(runs, baseline, read)
        return pools[0] - pools[1] if pools else None

    def __sub__(self, baseline: "Pool") -> "Pool":
        """Both have the same clips in the same order."""
        return Pool(self.table, {k: hits - baseline.hits[k] for k, hits in self.hits.items()})

    @classmethod
    def joined(cls, pools: Sequence["Pool"]) -> "Pool":
        table = pa.concat_tables([pool.table for pool in pools], promote_options="default")
        return cls(table, {k: np.concatenate([pool.hits[k] for pool in pools]) for k in pools[0].hits})

    def where(self, chosen: np.ndarray) -> "Pool":
        return Pool(self.table.filter(chosen), {k: hits[chosen] for k, hits in self.hits.items()})

    @cached_property
    def views(self) -> list[str]:
        return distinct(self.table["view"])

    @cached_property
    def _codes(self) -> dict[str, np.ndarray]:
        return {name: codes(self.table[name]) for name in ("view", "label", "subject")}

    @cached_property
    def _moments(self) -> np.ndarray:
        """The cameras of one event count as one clip, and so does a clip that several splits test."""
        events, spans = codes(self.table["event"]), row_numbers(self.table.select(["video", "start_frame"]))
        return np.where(events < 0, events.max() + 1 + spans, events)

    def within(self, views: Sequence[str]) -> np.ndarray:
        return np.isin(self.views, views)[self._codes["view"]]

    def _sample(self, chosen: np.ndarray, metric: str, together: bool) -> Sample:
        view, label, subject = (values[chosen] for values in self._codes.values())
        return Sample(self.hits[_RANKS[metric]][chosen], subject, view * (not together), label * (metric == "balanced"))

    def _with_units(self, views: Sequence[str], metric: str, together: bool) -> tuple[Sample, dict]:
        sample = self._sample(chosen := self.within(views), metric, together)
        people = 0 if sample.units.min() < 0 else int(np.count_nonzero(np.bincount(sample.units)))
        if people > 1:
            return sample, {"people": people, "over": "people"}
        return replace(sample, units=self._moments[chosen]), {"people": people, "over": "clips"}

    def score(self, views: Sequence[str], metric: str = "balanced", together: bool = False) -> float:
        """In percent: the mean of these views' scores, or the score of their clips `together`."""
        return _percent(self._sample(self.within(views), metric, together).score)

    def accuracy(self, views: Sequence[str], metric: str = "balanced", together: bool = False) -> Accuracy:
        sample, basis = self._with_units(views, metric, together)
        low, high = map(_percent, sample.share_interval())
        return Accuracy(value=_percent(sample.score), low=low, high=high, **basis)

    def difference(self, views: Sequence[str], metric: str = "balanced", together: bool = False) -> Difference:
        """Of a paired pool, in percentage points."""
        sample, basis = self._with_units(views, metric, together)
        low, high = map(_percent, sample.difference_interval())
        return Difference(difference=_percent(sample.score), low=low, high=high, **basis)

    def by_person(self, views: Sequence[str], metric: str = "balanced", together: bool = False) -> dict[str, float]:
        """Each one's score, over the classes and views that they have."""
        names, subject = distinct(self.table["subject"]), self._codes["subject"]
        rows = np.flatnonzero(self.within(views) & (subject >= 0))
        rows = rows[np.argsort(subject[rows], kind="stable")]
        people, starts = np.unique(subject[rows], return_index=True)
        clips = zip(people, np.split(rows, starts[1:]), strict=False)
        return {names[person]: _percent(self._sample(own, metric, together).score) for person, own in clips}

    def headline(self, results: Results) -> Headline:
        means = {"trained_view": results.trained_view, "cross_view": results.cross_view}
        return {
            name: {metric: self.accuracy(mean.views, metric, name == "trained_view") for metric in METRICS}
            for name, mean in means.items()
            if mean and set(mean.views) & set(self.views)
        }


def _percent(share: float) -> float:
    # Gains that cancel leave rounding errors of either sign, which must not decide a verdict.
    return round(100 * share, 10) + 0.0


def _by_split(runs: Iterable[Run]) -> dict[int | None, list[Run]]:
    splits = defaultdict(list)
    for run in runs:
        splits[run.identity.split].append(run)
    return splits


def with_shared_seeds(*sides: Sequence[Run]) -> list[list[Run]]:
    """Each side's runs, in each split only with the seeds that all sides have there, if there are any.

    A seed decides the order of the clips and a few-shot run's draw, so those runs are the closest pairs.
    """
    shared = set.intersection(*({(run.identity.split, run.identity.seed) for run in side} for side in sides))
    splits = {split for split, _ in shared}
    return [
        [run for run in side if (s := run.identity).split not in splits or (s.split, s.seed) in shared]
        for side in sides
    ]


def _averaged(seeds: Sequence[Outcomes]) -> Pool:
    return Pool(seeds[0].table, {k: np.mean([seed.ranks < k for seed in seeds], 0) for k in set(_RANKS.values())})


def intervals_of(results: Results, predictions: pa.Table, classes: Sequence[str]) -> Headline:
    """For results that are not saved, with the predictions that they are of."""
    return Pool.of([[Outcomes.of(predictions, classes)]]).headline(results)


def run_intervals(runs: Sequence[Run]) -> Headline:
    """The headline of one run, or of one method's folds and seeds. Runs without test scores are passed over."""
    tested = [run for run in runs if run.test]
    widest = max((run.test for run in tested if run.test), key=lambda results: len(results.views), default=None)
    return Pool.of_runs(tested).headline(widest) if widest else {}


def caution(intervals: Iterable[Interval]) -> str:
    """What a reader has to know about these intervals, if anything."""
    fewest = min((interval.people for interval in intervals), default=FEW_PEOPLE)
    if fewest >= FEW_PEOPLE:
        return ""
    if fewest > 1:
        return f"With only {fewest} test people, intervals are wide. More folds add people; more seeds do not."
    cause = "there is one test person" if fewest else "test clips name no subject"
    remedy = "More folds add people." if fewest else "Add a subject column to the manifest."
    return f"Where {cause}, the interval is over clips instead, and says nothing about other people. {remedy}"
