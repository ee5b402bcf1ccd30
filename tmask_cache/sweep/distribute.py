"""Planned runs on whichever workers the user chose."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from tmask_cache.errors import UserError
from tmask_cache.parallel.worker import Worker
from tmask_cache.parallel.workers import WorkerError, Workers, own_device
from tmask_cache.probes.catalogue import probe_class
from tmask_cache.runs.record import CHECKPOINT, PREDICTIONS, RECORD, Run, read_run
from tmask_cache.runs.thresholds import Threshold
from tmask_cache.settings import Compute, ProbeSettings
from tmask_cache.system.progress import progress
from tmask_cache.train.execution import execute, finished, sharing_batches
from tmask_cache.train.planning import Planned, Planner
from tmask_cache.workspace import Workspace

_CHANGED = "The manifest, the cache or the probe's code has changed since the sweep began. Run the sweep again."


def planning_device(compute: Compute) -> torch.device:
    """For resolving `auto` precision only: with `slurm` it may be a GPU that this machine lacks."""
    return Workers(compute).planning_device


def execute_anywhere(plans: Sequence[Planned], compute: Compute) -> list[Run]:
    workers = Workers(compute)
    if workers.in_this_process:
        return execute(plans, workers.planning_device, compute.memory_gb)
    if pending := [plan for plan in {plan.folder: plan for plan in plans}.values() if not finished(plan)]:
        workspace = pending[0].data.workspace
        hands = deal(sharing_batches(pending), workers.count(len(pending)))
        given = {
            "workspace": str(workspace.root),
            "hands": [[describe(plan) for plan in hand] for hand in hands],
            "thresholds": {p.threshold.name: p.threshold.model_dump(mode="json") for p in pending if p.threshold},
        }
        folder, epochs = workers.job_folder(workspace, "sweep"), SavedEpochs(pending)
        with progress(f"Training {len(pending):,} runs on {workers}", epochs.left, "epochs") as advance:
            workers.run(folder, train_share, given, len(pending), epochs.gained, advance)
        if unfinished := [plan for plan in pending if not finished(plan)]:
            raise WorkerError(f"The workers did not finish {unfinished[0].folder.name} as it was planned. {_CHANGED}")
    return [read_run(plan.folder) for plan in plans]


def _cost(plan: Planned) -> float:
    """A run's time, roughly and in no unit. A poor guess only means that more is left for others to sweep up."""
    kind, settings = probe_class(plan.settings.probe), plan.settings
    if kind.attends_between_tokens:
        per_clip = 10.0 if settings.train_queries else 50.0
    else:
        per_clip = 1.0 if kind.reads_patches else 0.1
    return per_clip * settings.epochs * len(plan.data.train.clips)


def deal(groups: Sequence[Sequence[Planned]], workers: int) -> list[list[Planned]]:
    """Cut the line of all runs into hands of about equal cost. So at most `workers - 1` cuts fall inside a group."""
    line = [plan for group in groups for plan in group]
    costs, hands, start = [_cost(plan) for plan in line], [], 0
    for others in reversed(range(workers)):
        end, lacking = start, sum(costs[start:]) / (others + 1)
        while end < len(line) and (end == start or (end < len(line) - others and costs[end] < 2 * lacking)):
            lacking -= costs[end]
            end += 1
        hands.append(line[start:end])
        start = end
    return hands


class SavedEpochs:
    """The epochs of some runs that are on disk. A run's scoring counts as its last epoch."""

    def __init__(self, plans: Sequence[Planned]) -> None:
        self._open = list(plans)
        self._epochs = {plan.folder: 0 for plan in plans}
        self._stamps: dict[Path, list[int]] = {}
        self._at_start = self._count()
        self.left = sum(plan.settings.epochs for plan in plans) - self._at_start

    def gained(self) -> int:
        return self._count() - self._at_start

    def _count(self) -> int:
        for plan in self._open:
            try:
                self._epochs[plan.folder] = max(self._epochs[plan.folder], self._read(plan))
            except (FileNotFoundError, SafetensorError):
                continue  # Not begun, or its worker is about to remove or replace the checkpoint.
        self._open = [plan for plan in self._open if self._epochs[plan.folder] < plan.settings.epochs]
        return sum(self._epochs.values())

    def _read(self, plan: Planned) -> int:
        files = [file for name in (CHECKPOINT, RECORD, PREDICTIONS) if (file := plan.folder / name).exists()]
        stamps = [file.stat().st_mtime_ns for file in files]
        if stamps == self._stamps.get(plan.folder, []):
            return 0
        self._stamps[plan.folder] = stamps
        if plan.folder / RECORD in files:
            return plan.settings.epochs - (not finished(plan))
        with safe_open(plan.folder / CHECKPOINT, "np") as file:
            return min(len(json.loads(file.metadata()["progress"])["curve"]), plan.settings.epochs - 1)


def describe(plan: Planned) -> dict[str, Any]:
    """A plan as JSON, for `rebuild`."""
    if plan.settings.probe.startswith("__main__:"):
        raise UserError(
            f"Workers cannot import the probe {plan.settings.probe}, which is defined in the running script or "
            "notebook. Move the class to a module of its own, or train on one device."
        )
    return {
        "run": plan.folder.name,
        "settings": plan.settings.model_dump(mode="json"),
        "cache": str(plan.data.cache.path),
        "tau": plan.tau,
        "threshold": plan.threshold.name if plan.threshold else None,
    }


def rebuild(described: dict[str, Any], thresholds: dict[str, Any], planner: Planner) -> Planned:
    """The same plan in another process. Nothing is resolved again, so a threshold fitted meanwhile has no effect."""
    settings = ProbeSettings(**described["settings"])
    data = planner.data(settings.changed(cache=described["cache"]))
    threshold = Threshold.model_validate(thresholds[described["threshold"]]) if described["threshold"] else None
    plan = Planned(settings, data, data.scored("test", settings.test_view), described["tau"], threshold)
    if plan.folder.name != described["run"]:
        raise UserError(f"The run {described['run']} would now be {plan.folder.name}. {_CHANGED}")
    return plan


def _in_hand(plan: Planned) -> bool:
    try:
        with FileLock(plan.folder / ".lock", blocking=False):
            return False
    except Timeout:
        return True


def train_share(
    worker: Worker, workspace: str, hands: list[list[dict[str, Any]]], thresholds: dict[str, Any]
) -> dict[str, Any]:
    device = own_device(worker)
    planner = Planner(Workspace(workspace), device)
    own, *others = (
        [rebuild(described, thresholds, planner) for described in hand]
        for hand in hands[worker.number :] + hands[: worker.number]
    )
    # Others' runs are taken a piece at a time and from the far end, so that a worker that starts late still has work.
    for piece in [*sharing_batches(own), *(piece for hand in others for piece in reversed(sharing_batches(hand)))]:
        execute([plan for plan in piece if not _in_hand(plan)], device, worker.memory_gb)
    execute([plan for hand in (own, *others) for plan in hand], device, worker.memory_gb)
    return {}
