"""One job on several workers, here or on a cluster: start them, show their progress, replace the ones that die.

The workers divide the work among themselves, through locks in the cache and in the runs' folders. So any of them
can finish the job alone, and the first that returns has seen all of it done.
"""

import math
import sys
import time
import uuid
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tmask_cache.errors import UserError
from tmask_cache.parallel.cluster import Cluster
from tmask_cache.parallel.slurm import SlurmJobs, check_slurm
from tmask_cache.parallel.worker import JOB, Ending, LocalWorkers, Status, Worker, read_statuses
from tmask_cache.settings import Compute
from tmask_cache.system.files import write_json
from tmask_cache.system.hardware import CLUSTER_GPU, choose_device, choose_devices, has_bfloat16
from tmask_cache.system.memory import share_gpu
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace

FRUITLESS_STARTS = 3
_POLL_SECONDS = 0.2
# A slow file system is polled less often, so that polling takes at most this share of the time.
_POLLING_SHARE = 0.05
_LOG_LINES_SHOWN = 5


class WorkerError(UserError):
    """A worker failed, or workers kept dying. What they had finished is kept."""


def open_device(worker: Worker) -> torch.device:
    device = choose_device(worker.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Else pinned memory would open the first GPU too.
        if worker.workers_on_device > 1:
            share_gpu(device, worker.workers_on_device)
    return device


class Workers:
    """The workers that `compute` asks for."""

    def __init__(self, compute: Compute) -> None:
        self._cluster = cluster = Cluster.of(compute)
        self.planning_device: torch.device
        """The device that `auto` precision is resolved for. On a login node, nothing can be computed on it."""
        if cluster.slurm:
            check_slurm()
            self._devices = cluster.job_devices
            self.planning_device = torch.device("cpu") if self._devices[0] == "cpu" else CLUSTER_GPU
        else:
            present = choose_devices(cluster.asked_devices)
            self._devices = [str(device) for device in present]
            self.planning_device = min(present, key=has_bfloat16)
        self.in_this_process = not cluster.slurm and len(self._devices) == 1
        self._per_slot = len(self._devices) if cluster.slurm else 1

    def __str__(self) -> str:
        jobs = f" in {self._cluster.jobs} Slurm job{'s' * (self._cluster.jobs > 1)}" if self._cluster.slurm else ""
        return ", ".join(self._devices) + jobs

    def count(self, units: int) -> int:
        """How many are started for this many pieces of work."""
        slots = self._cluster.jobs if self._cluster.slurm else len(self._devices)
        return min(slots, math.ceil(units / self._per_slot)) * self._per_slot

    def job_folder(self, workspace: Workspace, kind: str) -> Path:
        return workspace.jobs / f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"

    def run(
        self,
        folder: Path,
        function: Callable[..., dict[str, Any]],
        given: dict[str, Any],
        units: int,
        measure: Callable[[], int],
        advance: Callable[[int], None],
    ) -> list[dict[str, Any]]:
        """Call `function(worker, **given)` in each worker, and return what each worker process last reported.

        `measure` gives the work that is safely on disk. It moves the display, and tells whether retrying helps.
        """
        cluster, slots = self._cluster, self.count(units) // self._per_slot
        # With this process's import path, workers find a user's own probe.
        job = {"function": f"{function.__module__}:{function.__name__}", "input": given}
        write_json(folder / JOB, {**job, "python_path": [str(Path(entry).absolute()) for entry in sys.path]})
        log.info(f"The workers' logs are in {folder}")
        pool = (
            SlurmJobs(folder, cluster)
            if cluster.slurm
            else LocalWorkers(folder, self._devices[:slots], cluster.memory_gb, None)
        )
        try:
            self._supervise(pool, slots, folder, measure, advance)
        finally:
            pool.stop()
        return [status.values for status in read_statuses(folder).values()]

    def _supervise(
        self,
        pool: LocalWorkers | SlurmJobs,
        slots: int,
        folder: Path,
        measure: Callable[[], int],
        advance: Callable[[int], None],
    ) -> None:
        done = measure()
        at_start = dict.fromkeys(range(slots), (done, 0))
        """For each living slot, at its latest start: the work that was done, and how many statuses it had left."""
        fruitless: Counter[int] = Counter()
        for slot in at_start:
            pool.start(slot)
        while True:
            # In this order: a worker that has ended has left its status, and one that is done has left its work.
            endings = pool.ended()
            began = time.monotonic()
            statuses = read_statuses(folder)
            before, done = done, measure()
            advance(done - before)
            if any(status.done for status in statuses.values()):
                return
            _raise_failure(statuses, folder)
            for slot, ending in endings.items():
                done_before, reported_before = at_start.pop(slot)
                reported = sum(status.number // self._per_slot == slot for status in statuses.values())
                # The work that others did is no credit to a worker that died before it could report.
                fruitless[slot] = 0 if done > done_before and reported > reported_before else fruitless[slot] + 1
                if fruitless[slot] < FRUITLESS_STARTS:
                    log.info(f"{ending.who} ended early ({ending.how}). Starting another.")
                    at_start[slot] = done, reported
                    pool.start(slot)
                elif at_start:
                    log.info(f"{_given_up(ending)}\nThe others take over its work.")
                else:
                    raise WorkerError(
                        f"{_given_up(ending)}\nWhat is finished is kept. If memory or time ran out, give more "
                        "(--memory-gb, --time) or use fewer workers, and run the command again."
                    )
            time.sleep(max(_POLL_SECONDS, 0 if endings else (time.monotonic() - began) / _POLLING_SHARE))


def _raise_failure(statuses: dict[str, Status], folder: Path) -> None:
    for name, status in statuses.items():
        if status.error is not None:
            raise WorkerError(
                f"Worker {status.number} failed: {status.error}\n"
                f"Its log is {folder / name}.log. What is finished is kept, and the same command resumes."
            )


def _given_up(ending: Ending) -> str:
    what = f"{ending.who} ended early ({ending.how}). That makes {FRUITLESS_STARTS} in a row without progress."
    if not ending.log.exists():
        return f"{what} It left no log at {ending.log}: it never started, or its node cannot see that folder."
    last = ending.log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
    return "\n  ".join([f"{what} Its log is {ending.log}, which ends:", *last])
