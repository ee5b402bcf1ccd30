"""All that the sections of one chapter draw on: the methods of one task and one choice of training views."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev

from tmask_cache.manifest.clips import Manifest
from tmask_cache.report.components import fullness, recipe, switched_off
from tmask_cache.report.methods import Method, gather, grouped, values_of
from tmask_cache.report.outcomes import Outcomes
from tmask_cache.report.render.document import Heading, Number
from tmask_cache.runs.record import Run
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
    """T-Mask and the same probe without a mask, cut down to the splits, seeds and clips that both have."""

    baseline: Method
    masked: Method
    baseline_runs: list[Run]
    masked_runs: list[Run]


def average(runs: Sequence[Run], value: Callable[[Run], float | None], digits: int = 2) -> Number | None:
    """The mean over splits of the mean over seeds, and the deviation of all runs. None if any run has no value."""
    found = [(run.settings["split"], own) for run in runs if (own := value(run)) is not None]
    if not found or len(found) < len(runs):
        return None
    mean = fmean(fmean(own for _, own in split) for split in grouped(found, lambda entry: entry[0]).values())
    return Number(mean, stdev(float(own) for _, own in found) if len(found) > 1 else None, digits)


def accuracy(runs: Sequence[Run], scope: Scope | None, metric: str) -> Number | None:
    return average(runs, lambda run: scope.score(run, metric)) if scope else None


def validation(runs: Sequence[Run], metric: str) -> Number | None:
    return average(runs, lambda run: getattr(run.validation, metric) if run.validation else None)


def masked_percent(runs: Sequence[Run], scope: Scope) -> Number | None:
    share = accuracy(runs, scope, "masked_fraction")
    return share and Number(100 * share.value, digits=1)


def minus(first: Number | None, second: Number | None) -> Number | None:
    return Number(first.value - second.value, signed=True) if first and second else None


def one_view(view: str) -> Scope:
    return Scope(view, (view,), pooled=False)


class Experiment:
    def __init__(self, workspace: Workspace, manifest: Manifest, runs: Sequence[Run]) -> None:
        self.workspace, self.manifest, self.runs = workspace, manifest, runs
        self.task: str = runs[0].settings["task"]
        self.train_views: list[str] = sorted(runs[0].settings["train_view"])
        self.methods = gather(runs)
        self._outcomes: dict[tuple[str, str], Outcomes] = {}

    def outcomes(self, run: Run, part: str = "test") -> Outcomes:
        if (run.name, part) not in self._outcomes:
            self._outcomes[run.name, part] = Outcomes.read(run, part)
        return self._outcomes[run.name, part]

    @cached_property
    def views(self) -> list[str]:
        """Every view that a method was scored on, the training views first."""
        scored = {view for method in self.methods for run in method.runs if run.test for view in run.test.views}
        return sorted((view for view in self.manifest.views if view in scored), key=lambda v: v not in self.train_views)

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
        own = [view for view in self.views if (view in self.train_views) == pooled]
        counts = Counter(
            tuple(view for view in own if all(run.test and view in run.test.views for run in method.runs))
            for method in self.methods
        )
        views = max((views for views in counts if views), key=lambda views: (counts[views], len(views)), default=())
        return Scope(name, views, pooled) if views else None

    def score_columns(self, metrics: Iterable[str] = METRIC_NAMES) -> list[Heading]:
        return [(scope.name, METRIC_NAMES[metric]) for scope in self.scopes for metric in metrics]

    def scores(self, runs: Sequence[Run], metrics: Iterable[str] = METRIC_NAMES) -> list[Number | None]:
        return [accuracy(runs, scope, metric) for scope in self.scopes for metric in metrics]

    def sibling(self, method: Method, mask: str) -> Method | None:
        return next((other for other in self.methods if other.mask == mask and other.family == method.family), None)

    @cached_property
    def headline(self) -> list[Method]:
        """All but the controls, which have tables of their own.

        Those are a random mask that has a T-Mask to go with, and a calibration that is another with parts left out.
        """
        reduced = [
            method
            for variants in self.variants
            for method in variants
            if any(switched_off(other.first) < switched_off(method.first) for other in variants)
        ]
        return [method for method in self.methods if not self.control_thresholds(method) and method not in reduced]

    @cached_property
    def variants(self) -> list[list[Method]]:
        """Groups of calibrations that differ in their components and head alone, each with its fullest last."""
        calibrated = (method for method in self.methods if method.first.kind == "calibrated")
        groups = grouped(calibrated, lambda method: (method.setup, recipe(method.first))).values()
        return [sorted(own, key=lambda method: fullness(method.first)) for own in groups]

    def control_thresholds(self, method: Method) -> set[tuple[int, float | None]]:
        """For a random mask: the splits and taus at which its probe also ran with T-Mask."""
        masked = self.sibling(method, "tmask") if method.mask == "random" else None
        if masked is None:
            return set()
        return set.intersection(*({(r.settings["split"], r.tau) for r in own.candidates} for own in (method, masked)))

    @property
    def has_masks(self) -> bool:
        return any(method.mask != "none" for method in self.methods)

    @cached_property
    def pairs(self) -> list[Pair]:
        couples = ((self.sibling(method, "none"), method) for method in self.headline if method.mask == "tmask")
        found = [Pair(base, masked, *self.matched(base.runs, masked.runs)) for base, masked in couples if base]
        return [pair for pair in found if pair.masked_runs]

    def matched(self, *sides: Sequence[Run]) -> list[list[Run]]:
        """Each side's runs on the splits where all sides scored the same clips; with the seeds they share, if any."""
        kept: list[list[Run]] = [[] for _ in sides]
        for split in values_of(sides[0], "split"):
            own = [[run for run in side if run.settings["split"] == split] for side in sides]
            if seeds := set.intersection(*(set(values_of(side, "seed")) for side in own)):
                own = [[run for run in side if run.settings["seed"] in seeds] for side in own]
            clips = [self.outcomes(run).clips for side in own for run in side]
            if all(own) and all(other.equals(clips[0]) for other in clips):
                for side, runs in zip(kept, own, strict=True):
                    side += runs
        return kept

    @cached_property
    def featured(self) -> list[list[Method]]:
        """The setups that get figures: for each cache the one with the most methods, and of those the latest."""
        setups = grouped((m for m in self.headline if m.first.kind == "probe"), lambda method: method.setup).values()

        def weight(methods: list[Method]) -> tuple[int, str]:
            return len(methods), max(run.finished for method in methods for run in method.runs)

        best = [max(own, key=weight) for own in grouped(setups, lambda own: own[0].first.cache_fingerprint).values()]
        heaviest = sorted(best, key=weight)[-MOST_FEATURED:]
        return [own for own in best if own in heaviest] or [self.headline[:1]]

    def leading(self, methods: list[Method]) -> list[Method]:
        """What a setup's figures show where there is room for one probe: STEP if it ran, with and without T-Mask."""
        lead = max(
            methods,
            key=lambda method: (
                method.mask == "tmask",
                method.first.settings["probe"] == "step",
                not method.first.settings.get("train_queries"),
                fmean(run.validation.balanced if run.validation else 0 for run in method.runs),
            ),
        )
        baseline = self.sibling(lead, "none")
        return [baseline, lead] if baseline in methods and baseline is not lead else [lead]
