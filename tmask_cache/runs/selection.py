"""Choosing among runs that differ only in tuned settings. Only validation clips have a say."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean

from tmask_cache.files import digest
from tmask_cache.runs.record import Run

TUNED = ("lr", "weight_decay", "delta", "tau")


def choose_on_validation(runs: Iterable[Run], tuned: Collection[str] = TUNED) -> list[Run]:
    """For each method and split, all seeds of the tuned values with the best mean balanced validation accuracy.

    Each split chooses for itself, because one split's validation people are another's test people. Values are
    compared on the seeds that all of them have, and one that diverged on any seed is out. Where there are several
    values and nothing to compare them on, the method has no choice and is left out.
    """
    methods: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        fixed = {name: value for name, value in run.settings.items() if name not in (*tuned, "seed")}
        values = digest([run.settings.get(name) for name in tuned])
        methods[digest([run.kind, run.cache_fingerprint, fixed])][values].append(run)
    chosen = []
    for by_values in methods.values():
        candidates = [own for own in by_values.values() if all(run.status == "done" for run in own)]
        if len(candidates) == 1:
            chosen += candidates[0]
        elif candidates:
            seeds = set.intersection(*({run.settings["seed"] for run in own if run.validation} for own in candidates))
            chosen += max(candidates, key=lambda own: _merit(own, seeds)) if seeds else []
    return chosen


def _merit(runs: list[Run], seeds: set[int]) -> tuple[float, float]:
    shared = [run for run in runs if run.settings["seed"] in seeds]
    accuracy = fmean(run.validation.balanced for run in shared if run.validation)
    return round(accuracy, 9), -fmean(run.validation_loss or 0 for run in shared)
