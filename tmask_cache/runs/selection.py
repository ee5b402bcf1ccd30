"""Choosing among runs that differ only in tuned settings. Only validation clips have a say."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from statistics import fmean

from tmask_cache.runs.record import Run
from tmask_cache.settings import ThresholdSettings
from tmask_cache.system.files import digest

TUNED = ("lr", "weight_decay", "delta", "tau", "calibration_lr", "calibration_weight_decay")


def choose_on_validation(runs: Iterable[Run], tuned: Collection[str] = TUNED) -> list[Run]:
    """For each method and split, all seeds of the tuned values with the best mean balanced validation accuracy.

    Each split chooses for itself, because one split's validation people are another's test people. Values are
    compared on the seeds that all of them have, else each on its own, and one that diverged on any seed is out.
    Without validation clips the default threshold is taken; where that settles nothing, the method is left out.
    """
    methods: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        # The fingerprint stands for the cache's name and its backbone's.
        fixed = {
            k: v for k, v in run.settings.items() if k not in (*tuned, "seed", "cache", "backbone", "exclude_missing")
        }
        values = digest([run.settings.get(name) for name in tuned])
        methods[digest([run.kind, run.cache_fingerprint, fixed])][values].append(run)
    chosen = []
    for by_values in methods.values():
        chosen += _best([own for own in by_values.values() if all(run.status == "done" for run in own)])
    return chosen


def _best(candidates: list[list[Run]]) -> list[Run]:
    if len(candidates) == 1:
        return candidates[0]
    if validated := [own for own in candidates if all(run.validation for run in own)]:
        seeds = set.intersection(*({run.settings["seed"] for run in own} for own in validated))
        return max(validated, key=lambda own: _merit([run for run in own if run.settings["seed"] in seeds] or own))
    usual = [own for own in candidates if own[0].settings.get("delta") == ThresholdSettings().delta]
    return usual[0] if len(usual) == 1 else []


def _merit(runs: list[Run]) -> tuple[float, float, str]:
    """A tie goes to the lower loss, and then to the name, so that the order of the runs decides nothing."""
    accuracy = fmean(run.validation.balanced for run in runs if run.validation)
    return round(accuracy, 9), -fmean(run.validation_loss or 0 for run in runs), min(run.name for run in runs)
