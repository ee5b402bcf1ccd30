"""A sweep's calibrations: planned before any probe is trained, and carried out base run by base run."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tmask_cache.runs.record import Run, read_run
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.train.execution import finished
from tmask_cache.train.planning import Planned
from tmask_cache.transdarc.calibrated import calibrate_base, calibrated_folder, scored_like, trained
from tmask_cache.transdarc.probe_base import ProbeBase, weights_digest
from tmask_cache.transdarc.settings import CalibrationSettings


@dataclass(frozen=True)
class PlannedCalibration:
    base: Planned
    settings: CalibrationSettings
    """Resolved."""

    @cached_property
    def folder(self) -> Path:
        base = self.base
        return calibrated_folder(base.data.workspace, base.folder.name, base.settings.model_dump(), self.settings)

    @property
    def recorded(self) -> dict[str, Any]:
        return self.settings.recorded(self.base.settings.model_dump(mode="json"))

    def finished(self) -> Run | None:
        base = finished(self.base)
        if base is None or base.status == "diverged":
            return None
        run = trained(self.folder, weights_digest(base))
        return run if run and scored_like(run, base) else None


def calibrate_all(plans: Sequence[PlannedCalibration], device: torch.device, memory_gb: float | None) -> list[Run]:
    """In this process, once the base runs are finished. One that diverged has no embeddings to calibrate."""
    by_base: dict[Path, list[PlannedCalibration]] = defaultdict(list)
    for plan in plans:
        by_base[plan.base.folder].append(plan)
    runs = []
    for folder, own in by_base.items():
        run = read_run(folder)
        if run.status == "diverged":
            log.info(f"{run.name} diverged, so it is not calibrated.")
            continue
        if pending := [plan for plan in own if not plan.finished()]:
            budget = Budget.measure(device, memory_gb)
            base = ProbeBase(run, own[0].base.data, budget)
            for plan in pending:
                calibrate_base(base, plan.settings, budget)
        runs += [read_run(plan.folder) for plan in own]
    return runs
