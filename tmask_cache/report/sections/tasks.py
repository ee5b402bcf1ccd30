"""One method on several label sets, and how often it has action, object and location all right."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import mode

import numpy as np

from tmask_cache.manifest.importers.driveact import LEVELS
from tmask_cache.report.experiment import METRIC_NAMES, PART_METRICS, Experiment, Scope, average, validation
from tmask_cache.report.methods import Method, grouped, method_key, splits_of
from tmask_cache.report.render.document import Block, Cell, Table
from tmask_cache.runs.outcomes import Outcomes
from tmask_cache.runs.record import Run

TRIPLET = tuple(LEVELS["objectlevel"])
_NAMES = {"midlevel": "Fine-grained", "tasklevel": "Coarse task"}
_NAMES |= dict(zip(TRIPLET, ("Action", "Object", "Location"), strict=True))

ByTask = dict[str, tuple[Experiment, Method]]


def _keys(outcomes: Outcomes) -> Iterator[tuple[object, ...]]:
    """One span may be listed several times, say once for each hand. Every task lists these in the same order."""
    seen: Counter[tuple[object, ...]] = Counter()
    columns = (outcomes.clips[name].to_pylist() for name in ("view", "video", "start_frame", "end_frame"))
    for span in zip(*columns, strict=True):
        seen[span] += 1
        yield *span, seen[span]


def all_right(outcomes: Sequence[Outcomes], scope: Scope) -> float | None:
    """Percent of the clips that every task has right. None unless all tasks scored the same clips of these views."""
    first, *others = (
        {key: right for key, right in zip(_keys(task), task.correct, strict=True) if key[0] in scope.views}
        for task in outcomes
    )
    if any(other.keys() != first.keys() for other in others):
        return None
    right = [all(task.get(key, False) for task in (first, *others)) for key in _keys(outcomes[0])]
    return outcomes[0].mean(100.0 * np.array(right), np.ones(len(right), bool), scope.views, scope.pooled)


def tasks_section(experiments: Sequence[Experiment]) -> Iterator[Block]:
    """For experiments with the same training views. The views are those that most of them have."""
    entries = ((experiment, method) for experiment in experiments for method in experiment.headline)
    same = grouped(entries, lambda entry: method_key(entry[1].first, "task"))
    methods = [{entry[0].task: entry for entry in group} for group in same.values() if len(group) > 1]
    if not methods:
        return
    found = grouped((scope for experiment in experiments for scope in experiment.scopes), lambda scope: scope.pooled)
    scopes = [mode(found[pooled]) for pooled in (True, False) if pooled in found]
    names = _NAMES if experiments[0].manifest.kind == "driveact" else {}
    rows: list[list[Cell]] = []
    for by_task in methods:
        title = next(iter(by_task.values()))[1].title
        for task in sorted(by_task, key=lambda task: list(names).index(task) if task in names else len(names)):
            experiment, runs = by_task[task][0], by_task[task][1].runs
            scores = [validation(runs, metric) for metric in PART_METRICS]
            scores += [experiment.accuracy(runs, scope, metric) for scope in scopes for metric in PART_METRICS]
            rows.append([title, names.get(task, task), splits_of(runs), len(runs), *scores])
        if set(TRIPLET) <= set(by_task):
            rows.append([title, "All three right", *_triplet_cells(by_task, scopes)])
    parts = ["Validation", *(f"Test, {scope.name.lower()}" for scope in scopes)]
    yield Table(
        "tasks",
        "Accuracy by label set",
        "In percent, over all splits, ± the standard deviation where there are several runs."
        + "".join(f" Cross-view is the mean over {', '.join(scope.views)}." for scope in scopes if not scope.pooled)
        + (
            " All three right is the share of clips whose action, object and location are all right, from runs of the "
            "same split and seed. It is a dash where the three were not scored on the same clips."
        )
        * any(set(TRIPLET) <= set(by_task) for by_task in methods),
        ["Method", "Labels", "On split", "Runs", *((part, METRIC_NAMES[m]) for part in parts for m in PART_METRICS)],
        rows,
    )


def _triplet_cells(by_task: ByTask, scopes: list[Scope]) -> list[Cell]:
    def place(run: Run) -> tuple[int | None, int]:
        return run.identity.split, run.identity.seed

    experiment, actions = by_task[TRIPLET[0]]
    placed = [{place(run): run for run in by_task[task][1].runs} for task in TRIPLET]
    runs = [run for run in actions.runs if all(place(run) in task for task in placed)]

    def cell(scope: Scope, part: str) -> Cell:
        def of_run(run: Run) -> float | None:
            three = [task[place(run)] for task in placed]
            if part == "test" and not all(map(scope.covers, three)):
                return None
            return all_right([experiment.outcomes(one, part) for one in three], scope)

        return average(runs, of_run)

    places = [(experiment.validated, "val"), *((scope, "test") for scope in scopes)]
    return [
        splits_of(runs),
        len(runs),
        *(cell(*where) if metric == "top1" else None for where in places for metric in PART_METRICS),
    ]
