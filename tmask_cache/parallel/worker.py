"""One worker process, and how a machine starts its workers. They are the same inside a Slurm job and outside.

A job is a folder. `job.json` names the function that each worker calls, and that function's input. Each worker
process keeps its status and its log there. Nothing here loads PyTorch before the worker has its cores.
"""

import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil

from tmask_cache.errors import UserError
from tmask_cache.system.files import write_json
from tmask_cache.system.resources import cores, free_memory

JOB = "job.json"


@dataclass(frozen=True)
class Status:
    """The last that a worker process said. It is a file, which outlives the process."""

    number: int
    values: dict[str, Any] = field(default_factory=dict)
    """What the job's function reported or returned."""
    done: bool = False
    error: str | None = None


@dataclass(frozen=True)
class Worker:
    """What a job's function is given. It returns only when the whole job is done, by whichever workers."""

    folder: Path
    name: str
    number: int
    """From 0. A worker's replacement has the same number and another name."""
    device: str
    memory_gb: float
    workers_on_device: int = 1

    def report(self, **values: Any) -> None:
        self.save(Status(self.number, values))

    def save(self, status: Status) -> None:
        write_json(self.folder / f"{self.name}.json", asdict(status))


@dataclass(frozen=True)
class Ending:
    """How a process or a Slurm job ended."""

    who: str
    how: str
    log: Path


def read_statuses(folder: Path) -> dict[str, Status]:
    """By worker name."""
    return {file.stem: Status(**json.loads(file.read_bytes())) for file in sorted(folder.glob("worker-*.json"))}


def share_cores(available: Sequence[int], workers: int) -> list[list[int]]:
    """Interleaved, since Linux usually numbers a core's second thread half the machine further on."""
    return [list(available[place % len(available) :: workers]) for place in range(workers)]


class LocalWorkers:
    """A worker for each device, with an equal share of the cores and memory. None outlives this process."""

    def __init__(
        self, folder: Path, devices: Sequence[str], memory_gb: float | None, most_cores: int | None, first: int = 0
    ) -> None:
        self._folder, self._devices, self._first = folder, devices, first
        self._memory_gb = free_memory(memory_gb) / len(devices) / 1e9
        available = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(cores())
        self._cores = share_cores(available, len(devices))
        # Like PyTorch, one thread for each physical core.
        logical = psutil.cpu_count() or 1
        usable = min(cores(), most_cores or logical) * (psutil.cpu_count(logical=False) or logical) // logical
        asked = os.environ.get("OMP_NUM_THREADS", "")
        self._threads = max(1, min(usable // len(devices), int(asked) if asked.isdecimal() else usable))
        self._running: dict[int, tuple[str, subprocess.Popen[bytes]]] = {}

    def start(self, slot: int) -> None:
        number, device = self._first + slot, self._devices[slot]
        name = f"worker-{number}-{uuid.uuid4().hex[:6]}"
        worker = Worker(self._folder, name, number, device, self._memory_gb, self._devices.count(device))
        given = json.dumps({**asdict(worker), "cores": self._cores[slot]}, default=str)
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "tmask_cache.parallel.worker", given],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, "OMP_NUM_THREADS": str(self._threads), "MKL_NUM_THREADS": str(self._threads)},
            )
        self._running[slot] = name, process

    def ended(self) -> dict[int, Ending]:
        """By slot, those that have ended since the last call."""
        endings = {}
        for slot, (name, process) in list(self._running.items()):
            if (status := process.poll()) is not None:
                how = f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
                who = f"Worker {self._first + slot} on {self._devices[slot]}"
                endings[slot] = Ending(who, how, self._folder / f"{name}.log")
                self._running.pop(slot)[1].communicate()
        return endings

    def stop(self) -> None:
        # The cache and the runs are built to survive a kill, so workers need no gentler way to stop.
        for _, process in self._running.values():
            process.kill()
        while self._running:
            self._running.popitem()[1][1].communicate()


def _end_with_parent() -> None:
    """The parent holds the other end of standard input, which closes however it dies."""
    os.read(0, 1)
    os._exit(1)


def _serve(worker: Worker, core_numbers: list[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, core_numbers)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("tmask_cache").setLevel(logging.INFO)
    print(
        f"Process {os.getpid()} on {os.uname().nodename}, {worker.device}, {cores()} cores, {worker.memory_gb:.1f} GB"
    )
    try:
        job = json.loads((worker.folder / JOB).read_bytes())
        sys.path[:0] = [entry for entry in job["python_path"] if entry not in sys.path]
        function = pkgutil.resolve_name(job["function"])
        worker.report()
        worker.save(Status(worker.number, function(worker, **job["input"]), done=True))
    except Exception as error:
        # Log first: the parent kills every worker as soon as it reads an error in a status.
        logging.exception("The worker failed.")
        cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        worker.save(Status(worker.number, error=cause))
        sys.exit(1)


if __name__ == "__main__":
    arguments = json.loads(sys.argv[1])
    job_folder, core_share = Path(arguments.pop("folder")), arguments.pop("cores")
    _serve(Worker(job_folder, **arguments), core_share)
