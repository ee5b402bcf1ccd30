"""All that the sections of one chapter draw on: the methods of one task and one choice of training views."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, stdev

from tmask_cache.manifest.clips import Manifest
from tmask_cache.report.methods import (
    COMPONENTS,
    CONTROL,
    NO_MASK,
    T_MASK,
    Method,
    alike,
    by_split,
    gather,
    grouped,
    mask_name,
    method_key,
    splits_of,
)
from tmask_cache.report.render.document import Cell, Heading, Number, Table
from tmask_cache.runs.chance import leads_by_view
from tmask_cache.runs.choice import choose_on_validation
from tmask_cache.runs.identity import PREFIX
from tmask_cache.runs.outcomes import Outcomes
from tmask_cache.runs.pooling import Accuracy, Difference, Pool, with_shared_seeds
from tmask_cache.runs.record import Run
from tmask_cache.transdarc.settings import CalibrationSettings
from tmask_cache.workspace import Workspace

METRIC_NAMES = {"balanced": "Balanced", "top1": "Top-1", "top5": "Top-5"}
PART_METRICS = ("balanced", "top1")
MOST_FEATURED = 3


@dataclass(frozen=True)
class Scope:
    """The training views, whose clips are pooled, or the unseen views, whose scores are averaged."""

    name: str
    views: tuple[str, ...]
    pooled: bool

    def covers(self, run: Run) -> bool:
        assert run.test
        if self.pooled:
            return run.test.trained_view is not None and set(run.test.trained_view.views) == set(self.views)
        return set(self.views) <= set(run.test.views)

    def score(self, run: Run, metric: str) -> float | None:
        assert run.test
        if not self.covers(run):
            return None
        if self.pooled and metric in METRIC_NAMES:
            return getattr(run.test.trained_view, metric)
        values = [getattr(run.test.views[view], metric) for view in self.views]
        return None if None in values else fmean(values)


@dataclass(frozen=True)
class Pair:
    """A masked method and the same probe without a mask, cut down to the splits, seeds and clips that both have."""

    masked: Method
    baseline_runs: list[Run]
    masked_runs: list[Run]


def average(runs: Sequence[Run], value: Callable[[Run], float | None], digits: int = 1) -> Number | None:
    """The mean over splits of the mean over seeds, and the deviation of all runs. None if any run has no value."""
    splits = [[number for run in split if (number := value(run)) is not None] for split in by_split(runs)]
    found = [float(number) for split in splits for number in split]
    if not found or len(found) < len(runs):
        return None
    return Number(fmean(map(fmean, splits)), stdev(found) if len(found) > 1 else None, digits)


def validation(runs: Sequence[Run], metric: str) -> Number | None:
    return average(runs, lambda run: getattr(run.validation, metric) if run.validation else None)


def by_validation(methods: Iterable[Method]) -> list[Method]:
    """The best first. Only scores of the same splits are like for like, so those with the most splits lead."""

    def merit(method: Method) -> tuple[bool, int, float]:
        score = validation(method.runs, "balanced")
        return score is not None, len(by_split(method.runs)), score.value if score else 0

    return sorted(methods, key=merit, reverse=True)


def estimated(found: Accuracy | Difference) -> Number:
    if isinstance(found, Accuracy):
        return Number(found.value, interval=found)
    return Number(found.difference, signed=True, interval=found)


def masked_percent(runs: Sequence[Run], scope: Scope) -> Number | None:
    share = average(runs, lambda run: scope.score(run, "masked_fraction"))
    return share and Number(100 * share.value, digits=1)


def minus(first: Number | None, second: Number | None) -> Number | None:
    return Number(first.value - second.value, signed=True) if first and second else None


def one_view(view: str) -> Scope:
    return Scope(view, (view,), pooled=False)


def switches(method: Method) -> tuple[int, ...]:
    """The settings of a calibration's components, and then whether it has the attention head. 0 is off."""
    settings = CalibrationSettings.of(method.identity)
    return *(getattr(settings, name) for name in COMPONENTS), settings.head == "attention"


class Experiment:
    def __init__(self, workspace: Workspace, manifest: Manifest, runs: Sequence[Run], sound: Sequence[Run]) -> None:
        """`sound` has all runs that are whole and current, those that are in no table included."""
        self.workspace, self.manifest, self.sound = workspace, manifest, {run.name: run for run in sound}
        self.task = str(runs[0].identity.task)
        self.train_views = [view for view in manifest.views if view in runs[0].identity.train_view]
        adapted, runs = ([run for run in runs if bool(run.identity.adapted_view) == one] for one in (True, False))
        self.methods, self.adapted = gather(runs), gather(adapted)
        self.chosen = {run.name for run in choose_on_validation(runs, across_layers=True)}
        self._outcomes: dict[tuple[str, str], Outcomes] = {}
        self._pools: dict[tuple[str, ...], Pool] = {}
        self._leads: dict[str, dict[str, float]] = {}

    def outcomes(self, run: Run, part: str = "test") -> Outcomes:
        if (run.name, part) not in self._outcomes:
            self._outcomes[run.name, part] = Outcomes.read(run, part)
        return self._outcomes[run.name, part]

    def pool(self, runs: Sequence[Run]) -> Pool:
        if (names := tuple(run.name for run in runs)) not in self._pools:
            self._pools[names] = Pool.of_runs(runs, self.outcomes)
        return self._pools[names]

    @cached_property
    def views(self) -> list[str]:
        """Every view that a method was scored on, in the manifest's order."""
        scored = {view for method in self.methods for run in method.runs if run.test for view in run.test.views}
        return [view for view in self.manifest.views if view in scored]

    @cached_property
    def trained(self) -> Scope | None:
        return self._scope("Trained view", pooled=True)

    @cached_property
    def cross(self) -> Scope | None:
        return self._scope("Cross-view", pooled=False)

    @property
    def validated(self) -> Scope:
        """Where the validation clips are."""
        return Scope("Validation", tuple(self.train_views), pooled=True)

    @property
    def scopes(self) -> list[Scope]:
        return [scope for scope in (self.trained, self.cross) if scope]

    def _scope(self, name: str, pooled: bool) -> Scope | None:
        """The views that most methods have. A method that lacks one of them gets no mean."""
        views = [view for view in self.views if (view in self.train_views) == pooled]
        counts = Counter(
            tuple(view for view in views if all(run.test and view in run.test.views for run in method.runs))
            for method in self.methods
        )
        most = max(filter(None, counts), key=lambda some: (counts[some], len(some)), default=())
        return Scope(name, most, pooled) if most else None

    def accuracy(self, runs: Sequence[Run], scope: Scope | None, metric: str, interval: bool = False) -> Number | None:
        """With the splits' clips pooled and the seeds averaged. The spread is that of the runs' own scores."""
        if not scope or not (number := average(runs, lambda run: scope.score(run, metric))):
            return None
        pool, how = self.pool(runs), (scope.views, metric, scope.pooled)
        found = pool.accuracy(*how) if interval else None
        value = found.value if found else pool.score(*how)
        number = replace(number, value=value, interval=found)
        if metric != "balanced":
            return number
        self._leads |= {run.name: leads_by_view(self.outcomes(run)) for run in runs if run.name not in self._leads}
        lead = fmean(self._leads[run.name][view] for run in runs for view in scope.views)
        return replace(number, guessing=lead <= 0)

    def by_method(
        self, name: str, title: str, caption: str, columns: Iterable[Heading], cells: Callable[[Method], Iterable[Cell]]
    ) -> Table:
        """A table with a row for each method of the headline."""
        rows = [[method.setup, method.name, *cells(method)] for method in self.headline]
        return Table(name, title, caption, ["Setup", "Method", *columns], rows)

    def score_columns(self, names: Collection[str] = METRIC_NAMES.values()) -> list[Heading]:
        return [(scope.name, name) for scope in self.scopes for name in names]

    def scores(
        self, runs: Sequence[Run], metrics: Iterable[str] = METRIC_NAMES, interval: bool = False
    ) -> list[Number | None]:
        return [self.accuracy(runs, scope, metric, interval) for scope in self.scopes for metric in metrics]

    @property
    def part_columns(self) -> list[Heading]:
        parts = ["Validation", *(f"Test, {scope.name.lower()}" for scope in self.scopes)]
        return [(part, METRIC_NAMES[metric]) for part in parts for metric in PART_METRICS]

    def part_scores(self, runs: Sequence[Run]) -> list[Number | None]:
        return [*(validation(runs, metric) for metric in PART_METRICS), *self.scores(runs, PART_METRICS)]

    def sibling(self, method: Method, mask: str) -> Method | None:
        return next((m for m in self.methods if (m.identity.mask, m.family) == (mask, method.family)), None)

    @cached_property
    def headline(self) -> list[Method]:
        """All but the controls, which have tables of their own.

        Those are a random mask that has a T-Mask to go with, a calibration that is another with parts left out, and
        a few-shot method that also ran with more clips.
        """
        reduced = [method for ladder in self.shot_ladders for method in ladder[:-1]]
        for variants in self.variants:
            on = {method: {n for n, value in enumerate(switches(method)) if value} for method in variants}
            reduced += [method for method in variants if any(on[method] < others for others in on.values())]
        return [method for method in self.methods if not self.control_thresholds(method) and method not in reduced]

    @cached_property
    def shot_ladders(self) -> list[list[Method]]:
        """Groups that differ in their number of training clips alone, the fewest first."""
        same_people = grouped(self.methods, lambda method: splits_of(method.runs)).values()
        groups = (group for methods in same_people for group in alike(methods, lambda method: method.first, "shots"))
        return [sorted(group, key=lambda m: m.identity.shots or math.inf) for group in groups if len(group) > 1]

    @cached_property
    def variants(self) -> list[list[Method]]:
        """Groups of calibrations that differ in their components and head alone, each with its fullest last."""
        calibrated = (method for method in self.methods if method.first.kind == "calibrated")
        varied = [PREFIX + name for name in (*COMPONENTS, "head")]
        groups = grouped(calibrated, lambda method: (method.setup, method_key(method.first, *varied))).values()

        def fullness(method: Method) -> tuple[int, int, list[int]]:
            *components, head = switches(method)
            return head, -components.count(0), [-value for value in components]

        return [sorted(methods, key=fullness) for methods in groups]

    def control_thresholds(self, method: Method) -> set[tuple[int | None, float | None]]:
        """For a random mask: the splits and taus at which its probe also ran with T-Mask."""
        if method.identity.mask != CONTROL or not (masked := self.sibling(method, T_MASK)):
            return set()
        return set.intersection(*({(run.identity.split, run.tau) for run in m.candidates} for m in (method, masked)))

    @cached_property
    def pairs(self) -> list[Pair]:
        couples = ((self.sibling(method, NO_MASK), method) for method in self.headline if method.masked)
        found = [Pair(masked, *self.matched(base.runs, masked.runs)) for base, masked in couples if base]
        return [pair for pair in found if pair.masked_runs]

    @property
    def paired_mask(self) -> str:
        """What to call the mask in a table of all pairs."""
        names = {mask_name(pair.masked.identity) for pair in self.pairs}
        return names.pop() if len(names) == 1 else "Mask"

    def matched(self, *sides: Sequence[Run]) -> list[list[Run]]:
        """Each side's runs on the splits where all sides had the same clips; with the seeds they share, if any."""
        kept: list[list[Run]] = [[] for _ in sides]
        seeded = with_shared_seeds(*sides)
        for first, *_ in by_split(sides[0]):
            found = [[run for run in side if run.identity.split == first.identity.split] for side in seeded]
            if all(found) and all(self._same_clips(first, run) for side in found for run in side):
                for side, runs in zip(kept, found, strict=True):
                    side += runs
        return kept

    def _same_clips(self, one: Run, other: Run) -> bool:
        """The digests tell of replaced videos even when the cache is gone. They also count the skipped views."""
        assert one.test and other.test
        tested = one.test_data == other.test_data or one.test.skipped_views != other.test.skipped_views
        named_alike = self.outcomes(one).clips.equals(self.outcomes(other).clips)
        return one.training_data == other.training_data and tested and named_alike

    @cached_property
    def featured(self) -> list[list[Method]]:
        """The setups that get figures: for each cache the one with the most methods, the chosen layer or the latest."""
        setups = grouped((m for m in self.headline if m.first.kind == "probe"), lambda method: method.setup).values()

        def weight(methods: list[Method]) -> tuple[int, int, str]:
            runs = [run for method in methods for run in method.runs]
            return len(methods), sum(run.name in self.chosen for run in runs), max(run.finished for run in runs)

        caches = grouped(setups, lambda methods: methods[0].first.cache_fingerprint).values()
        best = [max(on_cache, key=weight) for on_cache in caches]
        heaviest = sorted(best, key=weight)[-MOST_FEATURED:]
        return [methods for methods in best if methods in heaviest] or [self.headline[:1]]

    def leading(self, methods: list[Method]) -> list[Method]:
        """What figures show where there is room for one probe: STEP if it ran, without and with a mask."""

        def rank(method: Method) -> tuple[float, ...]:
            s, score = method.identity, validation(method.runs, "balanced")
            return s.mask == T_MASK, method.masked, s.probe == "step", not s.train_queries, score.value if score else 0

        lead = max(methods, key=rank)
        baseline = self.sibling(lead, NO_MASK)
        return [baseline, lead] if baseline in methods and baseline is not lead else [lead]

    @property
    def best(self) -> Method:
        """On validation clips. Without any, the method that figures show."""
        best = by_validation(self.headline)[0]
        return best if validation(best.runs, "balanced") else self.lead

    @property
    def lead(self) -> Method:
        """The method whose settings go into suggested commands."""
        return self.leading([method for methods in self.featured for method in methods])[-1]
