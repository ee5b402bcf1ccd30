"""Choosing among runs that differ only in tuned settings. Only validation clips have a say."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from tmask_cache.cache.identity import Identity
from tmask_cache.runs.identity import TUNED
from tmask_cache.runs.record import Run
from tmask_cache.settings import ThresholdSettings
from tmask_cache.system.files import digest


def choose_on_validation(runs: Iterable[Run], across_layers: bool = False) -> list[Run]:
    """For each method and split, all seeds of the tuned values with the best mean balanced validation accuracy.

    Each split chooses for itself, because one split's validation people are another's test people. Values are
    compared on the seeds that all of them have, else each on its own, and one that diverged on any seed is out.
    Without validation clips the default threshold is taken; where that settles nothing, the method is left out.
    With `across_layers`, the backbone's layer is one more tuned value.
    """
    methods: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        method = run.identity.method(*TUNED, "seed") | {"test_view": run.identity.test_view}
        if across_layers and run.cache_identity:
            method["cache"] = Identity(**run.cache_identity).at_any_layer
        methods[digest(method)][digest([run.cache_fingerprint, *map(run.settings.get, TUNED)])].append(run)
    chosen = []
    for by_values in methods.values():
        chosen += _best([tried for tried in by_values.values() if all(run.status == "done" for run in tried)])
    return chosen


def _best(candidates: list[list[Run]]) -> list[Run]:
    if len(candidates) == 1:
        return candidates[0]
    if validated := [tried for tried in candidates if all(run.validation for run in tried)]:
        seeds = set.intersection(*({run.identity.seed for run in tried} for tried in validated))
        return max(validated, key=lambda tried: _merit([run for run in tried if run.identity.seed in seeds] or tried))
    usual = [tried for tried in candidates if tried[0].identity.delta == ThresholdSettings().delta]
    return usual[0] if len(usual) == 1 else []


def _merit(runs: list[Run]) -> tuple[float, float, str]:
    """A tie goes to the lower loss, and then to the name, so that the order of the runs decides nothing."""
    accuracy = fmean(run.validation.balanced for run in runs if run.validation)
    return round(accuracy, 9), -fmean(run.validation_loss or 0 for run in runs), min(run.name for run in runs)
