"""A sweep's runs gathered over folds and seeds."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from tmask_cache.runs.chance import leads_over_guessing
from tmask_cache.runs.choice import rivalry
from tmask_cache.runs.pooling import Accuracy, run_intervals
from tmask_cache.runs.record import Run, load_run
from tmask_cache.sweep.job import SweepRun
from tmask_cache.system.files import digest
from tmask_cache.system.records import result

REPEATS = ("split", "seed")


@result
class Summary:
    """Some runs that are averaged. `spread` and `above_guessing` have the keys of `intervals`."""

    settings: list[dict[str, Any]]
    runs: list[Path]
    statuses: dict[str, int]
    """Of the values that were not chosen too."""
    chosen: int
    validation: float | None
    intervals: dict[str, dict[str, Accuracy]]
    spread: dict[str, float | None]
    """The standard deviation of the runs' balanced accuracies."""
    above_guessing: dict[str, bool]

    @property
    def shared_settings(self) -> dict[str, Any]:
        first, *others = self.settings
        return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


class Summaries:
    def __init__(self, listed: Sequence[SweepRun]) -> None:
        """A dry run's scores are not read, so its methods are not told from their tuned values."""
        self._listed = listed
        self._runs = {
            one.run: load_run(one) for one in listed if one.test or one.validation or one.status == "diverged"
        }
        # `auto` may keep another epoch in each split, which makes no other method. A sweep over the rule does.
        alike = _grouped(listed, lambda one: _values(one, "keep_epoch"))
        swept = any(len({one.settings.get("keep_epoch") for one in group}) > 1 for group in alike)
        self._repeats = REPEATS if swept else (*REPEATS, "keep_epoch")
        self._leads = {folder: leads_over_guessing(run) for folder, run in self._runs.items()}

    @property
    def lacking_classes(self) -> list[str]:
        """The training views of the runs that were tested on a class which they never saw."""
        tested = ((run.identity.train_view, run.test.views.values()) for run in self._runs.values() if run.test)
        return sorted({",".join(views) for views, scores in tested if any(one.unknown_labels for one in scores)})

    def above_guessing(self, one: SweepRun) -> dict[str, bool]:
        return {scope: lead > 0 for scope, lead in self._leads.get(one.run, {}).items()}

    @cached_property
    def methods(self) -> list[Summary]:
        """Each with the values that validation chose in each split. Where there was no choice, with the only ones."""
        found = []
        for group in _grouped(self._listed, self._method):
            single = len(self._by_values(group)) == 1
            found.append(self._summary(group, group if single else [one for one in group if one.chosen]))
        return found

    @cached_property
    def tried(self) -> list[Summary]:
        """Each set of tuned values of the methods that have several."""
        rivals = (self._by_values(group) for group in _grouped(self._listed, self._method))
        return [self._summary(group, group) for groups in rivals if len(groups) > 1 for group in groups]

    def _method(self, one: SweepRun) -> Hashable:
        run = self._runs.get(one.run)
        return rivalry(run, True, *self._repeats) if run else _values(one, *self._repeats)

    def _by_values(self, group: Sequence[SweepRun]) -> list[list[SweepRun]]:
        return _grouped(group, lambda one: _values(one, *self._repeats))

    def _summary(self, group: Sequence[SweepRun], counted: Sequence[SweepRun]) -> Summary:
        runs: list[Run] = [self._runs[one.run] for one in counted if one.run in self._runs]
        validated, intervals = [run.validation.balanced for run in runs if run.validation], run_intervals(runs)
        scores = {s: [mean.balanced for run in runs if (mean := getattr(run.test, s, None))] for s in intervals}
        leads = [self._leads[run.folder] for run in runs]
        return Summary(
            settings=[one.settings for one in counted or group],
            runs=[one.run for one in counted if one.run],
            statuses=dict(Counter(one.status for one in group)),
            chosen=sum(one.chosen for one in counted),
            validation=fmean(validated) if validated else None,
            intervals=intervals,
            spread={scope: stdev(values) if len(values) > 1 else None for scope, values in scores.items()},
            above_guessing={scope: fmean(lead[scope] for lead in leads if scope in lead) > 0 for scope in intervals},
        )


def _values(one: SweepRun, *without: str) -> str:
    return digest({name: value for name, value in one.settings.items() if name not in without})


def _grouped(listed: Sequence[SweepRun], key: Callable[[SweepRun], Hashable]) -> list[list[SweepRun]]:
    groups = defaultdict(list)
    for one in listed:
        groups[key(one)].append(one)
    return list(groups.values())
