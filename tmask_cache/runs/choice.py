"""Choosing an epoch, and among runs that differ only in tuned settings. Only validation clips have a say."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Literal

from tmask_cache.cache.identity import Identity
from tmask_cache.errors import UserError
from tmask_cache.runs.identity import TUNED
from tmask_cache.runs.record import RECORD, Run, read_run
from tmask_cache.settings import FEW_VALIDATION_CLIPS, LEARNING_RATE, LEARNING_RATES, ProbeSettings, ThresholdSettings
from tmask_cache.system.files import digest
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace


def choose_on_validation(runs: Iterable[Run], across_layers: bool = False) -> list[Run]:
    """For each method and split, all seeds of the tuned values with the best mean balanced validation accuracy.

    Each split chooses for itself, because one split's validation people are another's test people. Values are
    compared on the seeds that all of them have, else each on its own, and one that diverged on any seed is out.
    Without validation clips the default threshold is taken; where that settles nothing, the method is left out.
    With few validation clips, the values nearest to the defaults stay unless others beat them by two standard errors.
    With `across_layers`, the backbone's layer is one more tuned value.
    """
    methods: dict[str, dict[str, list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        methods[rivalry(run, across_layers)][digest([run.cache_fingerprint, *map(run.settings.get, TUNED)])].append(run)
    chosen = []
    for by_values in methods.values():
        chosen += _best([tried for tried in by_values.values() if all(run.status == "done" for run in tried)])
    return chosen


def rivalry(run: Run, across_layers: bool, *without: str) -> str:
    """Equal for runs that differ only in their seed, in tuned values and in the named settings."""
    method = run.identity.method(*TUNED, "seed", *without) | {"test_view": run.identity.test_view}
    if across_layers and run.cache_identity:
        method["cache"] = Identity(**run.cache_identity).at_any_layer
    return digest(method)


def _best(candidates: list[list[Run]]) -> list[Run]:
    if len(candidates) == 1:
        return candidates[0]
    if validated := [tried for tried in candidates if all(run.validation for run in tried)]:
        seeds = set.intersection(*({run.identity.seed for run in tried} for tried in validated))

        def merit(tried: list[Run]) -> tuple[float, float, str]:
            return _merit([run for run in tried if run.identity.seed in seeds] or tried)

        best = max(validated, key=merit)
        assert best[0].validation
        if (clips := best[0].validation.clips) >= FEW_VALIDATION_CLIPS:
            return best
        nearest = min(_from_defaults(tried[0]) for tried in validated)
        plain = max((tried for tried in validated if _from_defaults(tried[0]) == nearest), key=merit)
        return best if merit(best)[0] - merit(plain)[0] > 2 * _standard_error(merit(best)[0], clips) else plain
    usual = [tried for tried in candidates if tried[0].identity.delta == ThresholdSettings().delta]
    return usual[0] if len(usual) == 1 else []


def _merit(runs: list[Run]) -> tuple[float, float, str]:
    """A tie goes to the lower loss, and then to the name, so that the order of the runs decides nothing."""
    accuracy = fmean(run.validation.balanced for run in runs if run.validation)
    return round(accuracy, 9), -fmean(run.validation_loss or 0 for run in runs), min(run.name for run in runs)


def _from_defaults(run: Run) -> tuple[float, ...]:
    """How far each tuned value is from its default. A fixed tau and a layer have none to be near to."""
    identity, probes_decay = run.identity, ProbeSettings().weight_decay
    usual_rate, usual_decay = run.usual or (LEARNING_RATES.get(identity.probe, LEARNING_RATE), probes_decay)
    rates = (identity.lr or usual_rate) / usual_rate, identity.calibration.get("lr", LEARNING_RATE) / LEARNING_RATE
    decays = identity.weight_decay - usual_decay, identity.calibration.get("weight_decay", probes_decay) - probes_decay
    delta = 0 if identity.delta is None else identity.delta - ThresholdSettings().delta
    offsets = *map(math.log, rates), *decays, delta
    return tuple(round(abs(offset), 9) for offset in offsets)


def _standard_error(percent: float, clips: int) -> float:
    """Of an accuracy. Two hits and two misses are added, after Agresti and Coull, so that it is never 0."""
    share = (percent / 100 * clips + 2) / (clips + 4)
    return 100 * math.sqrt(share * (1 - share) / (clips + 4))


def epoch_to_keep(workspace: Workspace, validation_clips: int, training_data: str) -> Literal["best", "last"]:
    """What `auto` means. Without validation clips, `best` keeps the last epoch too."""
    if not 0 < validation_clips < FEW_VALIDATION_CLIPS:
        return "best"
    for record in workspace.runs.glob(f"*/{RECORD}"):
        with contextlib.suppress(UserError):
            run = read_run(record.parent)
            # Zero-shot runs and other models' outputs lack the setting in every release.
            if run.kind == "probe" and run.training_data == training_data and "keep_epoch" not in run.settings:
                log.info(
                    "The first release's runs on these clips kept their best epoch, so these do too, to be comparable. "
                    f"With {validation_clips} validation clips that is mostly luck. Prefer --keep-epoch last."
                )
                return "best"
    return "last"
