"""Planned runs on whichever workers the user chose."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from tmask_cache.errors import UserError
from tmask_cache.finetune.plan import NetworkPlan
from tmask_cache.parallel.worker import Worker
from tmask_cache.parallel.workers import WorkerError, Workers, open_device
from tmask_cache.runs.differences import captions
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.record import CHECKPOINT, PREDICTIONS, RECORD, Run, read_run
from tmask_cache.runs.thresholds import Threshold
from tmask_cache.system.progress import log, progress
from tmask_cache.system.tensors import read_note
from tmask_cache.train.execution import execute, possible
from tmask_cache.train.plan import Plan
from tmask_cache.train.planner import Planner
from tmask_cache.train.probe_plan import ProbePlan
from tmask_cache.transdarc.plan import CalibrationPlan
from tmask_cache.transdarc.probe_base import ProbeBase
from tmask_cache.transdarc.settings import CalibrationSettings
from tmask_cache.workspace import Workspace

_CHANGED = "The manifest, the cache or the probe's code has changed since the sweep began. Run the sweep again."


def execute_anywhere(
    plans: Sequence[Plan], workspace: Workspace, workers: Workers, memory_gb: float | None, tensorboard: bool = False
) -> list[Run]:
    """A plan's base comes before it in `plans`."""
    if workers.in_this_process:
        return execute(plans, workers.planning_device, memory_gb, tensorboard=tensorboard)
    if pending := [plan for plan in possible(plans) if not plan.finished()]:
        probes = [plan for plan in plans if isinstance(plan, ProbePlan)]
        given = {
            "workspace": str(workspace.root),
            "plans": [describe(plan) for plan in plans],
            "thresholds": {p.threshold.name: p.threshold.model_dump(mode="json") for p in probes if p.threshold},
            "workers": workers.count(len(pending)),
            "tensorboard": tensorboard,
        }
        folder, epochs = workers.job_folder(workspace, "sweep"), SavedEpochs(pending)
        with progress(f"Training {len(pending):,} runs on {workers}", epochs.left, "epochs") as advance:
            workers.run(folder, train_share, given, len(pending), epochs.gained, advance)
        if unfinished := [plan for plan in possible(pending) if not plan.finished()]:
            raise WorkerError(f"The workers did not finish {unfinished[0].folder.name} as it was planned. {_CHANGED}")
    return [read_run(plan.folder) for plan in possible(plans)]


class SavedEpochs:
    """The epochs of some runs that are on disk. A run's scoring counts as its last epoch."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._open = list(plans)
        self._epochs = {plan.folder: 0 for plan in plans}
        self._stamps: dict[Path, list[int]] = {}
        self._named: set[Path] = set()
        self._captions = captions({plan.folder: plan.identity for plan in plans})
        self._at_start = self._count()
        self.left = sum(plan.recipe.epochs for plan in plans) - self._at_start

    def gained(self) -> int:
        """Also says which runs have moved on, since the workers' own notes go to their logs."""
        before = [(plan, self._epochs[plan.folder]) for plan in self._open]
        count = self._count()
        for plan, was in before:
            if (now := self._epochs[plan.folder]) == plan.recipe.epochs:
                log.info(f"Finished {self._captions[plan.folder]}")
            elif now > was and plan.folder not in self._named:
                log.info(f"Training {self._captions[plan.folder]}")
                self._named.add(plan.folder)
        return count - self._at_start

    def _count(self) -> int:
        for plan in self._open:
            try:
                self._epochs[plan.folder] = max(self._epochs[plan.folder], self._read(plan))
            except (FileNotFoundError, SafetensorError):
                continue  # Not begun, or its worker is about to remove or replace the checkpoint.
        self._open = [plan for plan in self._open if self._epochs[plan.folder] < plan.recipe.epochs]
        return sum(self._epochs.values())

    def _read(self, plan: Plan) -> int:
        files = [file for name in (CHECKPOINT, RECORD, PREDICTIONS) if (file := plan.folder / name).exists()]
        stamps = [file.stat().st_mtime_ns for file in files]
        if stamps == self._stamps.get(plan.folder, []):
            return 0
        self._stamps[plan.folder] = stamps
        if plan.folder / RECORD in files:
            return plan.recipe.epochs - (not plan.finished())
        return min(len(read_note(plan.folder / CHECKPOINT, "progress")["curve"]), plan.recipe.epochs - 1)


def describe(plan: Plan) -> dict[str, Any]:
    """A plan as JSON, for `rebuild`."""
    for name in (plan.identity.probe, plan.identity.mask):
        if name.startswith("__main__:"):
            raise UserError(
                f"Workers cannot import {name}, which is defined in the running script or notebook. Move it to a "
                "module of its own, or train on one device."
            )
    described = {"run": plan.folder.name, "identity": plan.identity.model_dump(mode="json")}
    if isinstance(plan, NetworkPlan):
        return described | {"cache": str(plan.data.cache.path)}
    if not isinstance(plan, ProbePlan):
        return described | {"base": plan.base and plan.base.folder.name}
    return described | {
        "cache": str(plan.data.cache.path),
        "tau": plan.tau,
        "threshold": plan.threshold and plan.threshold.name,
    }


def rebuild(plans: Sequence[dict[str, Any]], thresholds: dict[str, Any], planner: Planner) -> list[Plan]:
    """The same plans in another process. Nothing is resolved again, so a threshold fitted meanwhile has no effect."""
    rebuilt: dict[str, Any] = {}
    for described in plans:
        identity, name = RunIdentity(**described["identity"]), described["run"]
        if "base" in described:
            rebuilt[name] = CalibrationPlan(
                ProbeBase(rebuilt[described["base"]]), CalibrationSettings.of(identity), planner.device
            )
        elif identity.network:
            on_pixels = identity.changed(cache=described["cache"], backbone=None)
            rebuilt[name] = NetworkPlan(identity, planner.training_clips(on_pixels))
        else:
            data = planner.training_clips(identity.changed(cache=described["cache"], layer=None))
            threshold = described["threshold"] and Threshold.model_validate(thresholds[described["threshold"]])
            rebuilt[name] = ProbePlan(identity, data, described["tau"], threshold)
        if rebuilt[name].folder.name != name:
            raise UserError(f"The run {name} would now be {rebuilt[name].folder.name}. {_CHANGED}")
    return list(rebuilt.values())


def train_share(
    worker: Worker,
    workspace: str,
    plans: list[dict[str, Any]],
    thresholds: dict[str, Any],
    workers: int,
    tensorboard: bool,
) -> dict[str, Any]:
    planner = Planner(Workspace(workspace), open_device(worker))
    execute(rebuild(plans, thresholds, planner), planner.device, worker.memory_gb, worker.number, workers, tensorboard)
    return {}
