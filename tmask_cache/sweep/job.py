"""`sweep`: all the runs of a pipeline."""

import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, Literal

from tmask_cache.cache.choice import NotExtracted
from tmask_cache.errors import UserError
from tmask_cache.finetune.planner import NetworkPlanner
from tmask_cache.finetune.settings import FinetuneSettings
from tmask_cache.parallel.workers import Workers
from tmask_cache.probes.catalogue import named_class
from tmask_cache.runs.choice import choose_on_validation
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.metrics import Scores
from tmask_cache.runs.predictions import Results
from tmask_cache.runs.record import Run
from tmask_cache.settings import Compute, ProbeSettings
from tmask_cache.sweep.distribute import execute_anywhere
from tmask_cache.sweep.pipeline import PipelineLike, read_pipelines
from tmask_cache.system.files import PathLike
from tmask_cache.system.plugins import takes_option
from tmask_cache.system.progress import log
from tmask_cache.system.records import brief, result
from tmask_cache.tmask.rules import NO_MASK, named_rule
from tmask_cache.train.execution import possible
from tmask_cache.train.plan import Plan
from tmask_cache.train.planner import Planner
from tmask_cache.train.probe_plan import ProbePlan
from tmask_cache.train.tensorboard import open_boards
from tmask_cache.train.thresholds import survey
from tmask_cache.transdarc.plan import CalibrationPlan
from tmask_cache.transdarc.probe_base import ProbeBase
from tmask_cache.workspace import Workspace


@result
class SweepRun:
    """It has a `Run`'s attributes of the same names, and serves wherever a run is taken."""

    settings: dict[str, Any]
    status: Literal["done", "reused", "diverged", "to train", "needs extraction"]
    run: Path | None = None
    chosen: bool = False
    """Whether its layer, learning rate, weight decay and threshold are its method's best on validation clips."""
    validation: Scores | None = None
    test: Results | None = None

    @property
    def folder(self) -> Path | None:
        return self.run

    @property
    def name(self) -> str | None:
        return self.run.name if self.run else None

    def __fspath__(self) -> str:
        if self.run is None:
            raise UserError("This run of the sweep needs extraction, and has not been trained.")
        return str(self.run)

    def __repr__(self) -> str:
        return brief(self, {"name": self.name, "status": self.status, "chosen": self.chosen, "test": self.test}.items())


class OfRuns:
    """A result with `runs` stands for the one that was chosen on validation clips, where there is only one."""

    runs: list[SweepRun]

    def __fspath__(self) -> str:
        if len(chosen := [run for run in self.runs if run.chosen]) != 1:
            raise UserError(f"This sweep has {len(chosen):,} chosen runs, and one is needed. Give one of its `runs`.")
        return os.fspath(chosen[0])


@result
class Swept(OfRuns):
    runs: list[SweepRun]
    missing: list[str]
    """What has to be extracted first, with the commands. Only a dry run returns any."""


def run_sweep(
    pipeline: PipelineLike | Sequence[PipelineLike],
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    overrides: ProbeSettings | None = None,
    seeds: Sequence[int] = (),
    dry_run: bool = False,
    tensorboard: bool = False,
) -> Swept:
    """Train and score every run of one or more pipelines. What `overrides` gives replaces the pipelines' values."""
    compute, pipelines = compute or Compute(), read_pipelines(pipeline)
    workers = Workers(compute)
    planner = Planner(Workspace(workspace), workers.planning_device, dry_run)
    networks, plans = NetworkPlanner(planner), dict[Path, Plan]()
    blocked, missing = [], dict[str, None]()
    for read in pipelines:
        calibrations = read.calibrations()
        for settings in _with_fitting_options(read.expand(planner.manifest, overrides, seeds, planner.workspace)):
            network, base = settings if isinstance(settings, FinetuneSettings) else None, None
            identity = network.as_planned() if network else RunIdentity(**settings.model_dump())
            for calibration in (None, *calibrations):
                try:
                    base = base or (networks.plan(network) if network else planner.plan(settings))
                    plan = CalibrationPlan(ProbeBase(base), calibration, planner.device) if calibration else base
                    plans.setdefault(plan.folder, plan)
                except NotExtracted as error:
                    recorded = (calibration.applied_to(identity) if calibration else identity).recorded()
                    blocked.append(SweepRun(recorded, "needs extraction"))
                    missing[str(error)] = None
    ordered = sorted(plans.values(), key=lambda plan: plan.base is not None)
    reused = {plan.folder for plan in ordered if plan.finished()}
    if dry_run:
        listed = [
            SweepRun(p.identity.recorded(), "reused" if p.folder in reused else "to train", p.folder) for p in ordered
        ]
        return Swept(listed + blocked, list(missing))
    if missing:
        raise NotExtracted("\n".join(missing))

    log.info(f"{len(plans):,} runs, of which {len(reused):,} are finished.")
    if tensorboard:
        open_boards(ordered)
    runs = execute_anywhere(ordered, planner.workspace, workers, compute.memory_gb, tensorboard)
    if impossible := len(ordered) - len(possible(ordered)):
        log.info(f"{impossible:,} calibrations are left out, because their probes diverged.")
    if any(read.survey for read in pipelines):
        for probe in {p.threshold.name: p for p in ordered if isinstance(p, ProbePlan) and p.threshold}.values():
            if probe.threshold and not probe.threshold.convergence:
                survey(probe.data.whole, probe.threshold).write(probe.threshold.path(planner.workspace))
    return Swept(as_listed(runs, reused), [])


def as_listed(runs: Sequence[Run], reused: Container[Path] = ()) -> list[SweepRun]:
    chosen = {run.folder for run in choose_on_validation(runs, across_layers=True)}
    listed = []
    for run in runs:
        status: Any = "reused" if run.folder in reused and run.status == "done" else run.status
        listed.append(SweepRun(run.settings, status, run.folder, run.folder in chosen, run.validation, run.test))
    return listed


def _with_fitting_options(runs: list[ProbeSettings]) -> list[ProbeSettings]:
    """Each probe and mask gets the options that it takes. One that none takes stays, and is refused in planning."""
    takes = {
        "probe_option": lambda run, name: takes_option(named_class(run.probe), 1, name),
        "mask_option": lambda run, name: run.mask != NO_MASK and takes_option(named_rule(run.mask), 2, name),
    }
    for setting, taken in takes.items():
        known = {name for run in runs for name in getattr(run, setting) if taken(run, name)}
        kept = ({k: v for k, v in getattr(run, setting).items() if k not in known or taken(run, k)} for run in runs)
        runs = [run.changed(**{setting: options}) for run, options in zip(runs, kept, strict=True)]
    return runs
