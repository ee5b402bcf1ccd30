"""`sweep`: all the runs of a pipeline."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from tmask_cache.cache.choice import NotExtracted
from tmask_cache.parallel.cluster import Cluster
from tmask_cache.runs.metrics import Scores
from tmask_cache.runs.predictions import Results
from tmask_cache.runs.selection import choose_on_validation
from tmask_cache.settings import Compute, ProbeSettings
from tmask_cache.sweep.distribute import execute_anywhere, planning_device
from tmask_cache.sweep.pipeline import Pipeline
from tmask_cache.system.files import PathLike
from tmask_cache.system.progress import log
from tmask_cache.train.execution import finished
from tmask_cache.train.planning import Planned, Planner
from tmask_cache.train.thresholds import survey
from tmask_cache.transdarc.job import resolve_for_probe
from tmask_cache.transdarc.sweep_calibrations import PlannedCalibration, calibrate_all
from tmask_cache.workspace import Workspace


@dataclass(frozen=True)
class SweepRun:
    settings: dict[str, Any]
    status: Literal["done", "reused", "diverged", "to train", "needs extraction"]
    run: Path | None = None
    chosen: bool = False
    """Whether its learning rate, weight decay and threshold are its method's best on validation clips."""
    validation: Scores | None = None
    test: Results | None = None


@dataclass(frozen=True)
class Swept:
    runs: list[SweepRun]
    missing: list[str]
    """What has to be extracted first, with the commands. Only a dry run returns any."""


def sweep_settings(
    pipelines: Sequence[Pipeline], planner: Planner, overrides: ProbeSettings | None, seeds: Sequence[int]
) -> list[ProbeSettings]:
    replaced = {name: [value] for name, value in (overrides.given() if overrides else {}).items()}
    replaced |= {"seed": list(seeds)} if seeds else {}
    return [settings for pipeline in pipelines for settings in pipeline.expand(planner.manifest, replaced)]


def run_sweep(
    pipeline: PathLike | Sequence[PathLike],
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    overrides: ProbeSettings | None = None,
    seeds: Sequence[int] = (),
    dry_run: bool = False,
) -> Swept:
    """Train and score every run of one or more pipelines. What `overrides` gives replaces the pipelines' values."""
    compute = compute or Compute()
    several = isinstance(pipeline, Sequence) and not isinstance(pipeline, str)
    pipelines = [Pipeline.read(one) for one in (pipeline if several else [pipeline])]  # type: ignore[arg-type, union-attr]
    device = planning_device(compute)
    planner = Planner(Workspace(workspace), device, dry_run)
    # Heads are trained in this process, which under Slurm is not where the GPUs are.
    head_device = torch.device("cpu") if Cluster.of(compute).slurm else device

    plans: dict[Path, Planned] = {}
    calibrations: dict[Path, PlannedCalibration] = {}
    blocked = []
    missing: dict[str, None] = {}

    @contextmanager
    def unless_missing(settings: dict[str, Any]) -> Iterator[None]:
        try:
            yield
        except NotExtracted as error:
            blocked.append(SweepRun(settings, "needs extraction"))
            missing[str(error)] = None

    for own in pipelines:
        asked = own.calibrations()
        for settings in sweep_settings([own], planner, overrides, seeds):
            plan, base = None, settings.model_dump(mode="json")
            with unless_missing(base):
                plan = planner.plan(settings)
                plans.setdefault(plan.folder, plan)
            for calibration in asked:
                if plan is None:
                    blocked.append(SweepRun(calibration.recorded(base), "needs extraction"))
                    continue
                base = plan.settings.model_dump(mode="json")
                with unless_missing(calibration.recorded(base)):
                    planned = PlannedCalibration(plan, resolve_for_probe(calibration, base, plan.data, head_device))
                    calibrations.setdefault(planned.folder, planned)
    reused = {folder for folder, plan in plans.items() if finished(plan)}
    reused |= {folder for folder, planned in calibrations.items() if planned.finished()}
    everything = {folder: plan.settings.model_dump(mode="json") for folder, plan in plans.items()}
    everything |= {folder: planned.recorded for folder, planned in calibrations.items()}
    if dry_run:
        listed = [
            SweepRun(recorded, "reused" if folder in reused else "to train", folder)
            for folder, recorded in everything.items()
        ]
        return Swept(listed + blocked, list(missing))
    if missing:
        raise NotExtracted("\n".join(missing))

    log.info(f"{len(everything):,} runs, of which {len(reused):,} are finished.")
    runs = execute_anywhere(list(plans.values()), compute)
    runs += calibrate_all(list(calibrations.values()), head_device, compute.memory_gb)
    if any(pipeline.survey for pipeline in pipelines):
        for plan in {plan.threshold.name: plan for plan in plans.values() if plan.threshold}.values():
            if plan.threshold and not plan.threshold.convergence:
                survey(plan.data, plan.threshold).write(plan.threshold.path(planner.workspace))
    chosen = {run.folder for run in choose_on_validation(runs)}
    return Swept(
        [
            SweepRun(
                run.settings,
                "reused" if run.folder in reused and run.status == "done" else run.status,
                run.folder,
                run.folder in chosen,
                run.validation,
                run.test,
            )
            for run in runs
        ],
        [],
    )
