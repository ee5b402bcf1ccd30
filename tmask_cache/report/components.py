"""TransDARC's components, as a calibrated run's settings record them."""

from collections.abc import Sequence
from typing import Any

from tmask_cache.report.records import own_settings
from tmask_cache.runs.identity import PREFIX, TUNED
from tmask_cache.runs.record import Run
from tmask_cache.system.files import digest
from tmask_cache.transdarc.settings import CalibrationSettings

COMPONENTS = {
    PREFIX + "rare_samples": "Rare-to-common",
    PREFIX + "common_samples": "Common-to-common",
    PREFIX + "augment": "Augmented",
    PREFIX + "mine_every": "Mining",
}
HEAD = PREFIX + "head"


def switched_off(run: Run) -> set[str]:
    """A plain layer counts as the attention head switched off."""
    return {name for name in (*COMPONENTS, HEAD) if run.settings[name] in (0, "plain")}


def fullness(run: Run) -> tuple[bool, int, list[int]]:
    return HEAD not in switched_off(run), -len(switched_off(run)), [-run.settings[name] for name in COMPONENTS]


def recipe(run: Run) -> str:
    """Equal for calibrations that differ in their components and head alone."""
    return digest(own_settings(run, *TUNED, "seed", "split", HEAD, *COMPONENTS))


def usual_values(runs: Sequence[Run]) -> dict[str, Any]:
    """What goes without saying in a calibration's name: the defaults, and all the variants that any of these used."""
    defaults = {PREFIX + name: value for name, value in CalibrationSettings().model_dump().items()}
    return defaults | {PREFIX + "augment": max(run.settings.get(PREFIX + "augment", 0) for run in runs)}
