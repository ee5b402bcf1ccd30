"""One worker process, and how a machine starts its workers. They are the same inside a Slurm job and outside.

A job is a folder. `job.json` names the function that each worker calls, and that function's input. Each worker
process keeps a record and a log of its own there. Nothing here loads PyTorch before the worker has its cores.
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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tmask_cache.errors import UserError
from tmask_cache.system.files import write_json
from tmask_cache.system.resources import cores, free_memory

JOB = "job.json"


@dataclass(frozen=True)
class Worker:
    """What a job's function is given. It returns only when the whole job is done, by whichever workers."""

    folder: Path
    name: str
    number: int
    """From 0. A worker's replacement has the same number and another name."""
    device: str
    memory_gb: float

    def report(self, **values: Any) -> None:
        """Replace this process's record, which outlives it."""
        write_json(self.folder / f"{self.name}.json", {"number": self.number, **values})


@dataclass(frozen=True)
class Ending:
    """How a process or a Slurm job ended."""

    who: str
    how: str
    log: Path


def read_records(folder: Path) -> dict[str, dict[str, Any]]:
    """By worker name."""
    return {file.stem: json.loads(file.read_bytes()) for file in sorted(folder.glob("worker-*.json"))}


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
        number = self._first + slot
        name = f"worker-{number}-{uuid.uuid4().hex[:6]}"
        given = [str(self._folder), name, number, self._devices[slot], self._memory_gb, self._cores[slot]]
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "tmask_cache.parallel.worker", json.dumps(given)],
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
        # The cache and the runs are built to survive a kill, so there is no gentler way to keep in order.
        for _, process in self._running.values():
            process.kill()
        while self._running:
            self._running.popitem()[1][1].communicate()


def _end_with_parent() -> None:
    """The parent holds the other end of standard input, which closes however it dies."""
    os.read(0, 1)
    os._exit(1)


def _serve(folder: str, name: str, number: int, device: str, memory_gb: float, own_cores: list[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, own_cores)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("tmask_cache").setLevel(logging.INFO)
    print(f"Process {os.getpid()} on {os.uname().nodename}, {device}, {cores()} cores, {memory_gb:,.1f} GB")
    worker = Worker(Path(folder), name, number, device, memory_gb)
    try:
        job = json.loads((worker.folder / JOB).read_bytes())
        sys.path[:0] = [entry for entry in job["python_path"] if entry not in sys.path]
        function = pkgutil.resolve_name(job["function"])
        worker.report()
        worker.report(**function(worker, **job["input"]), done=True)
    except Exception as error:
        # The traceback comes first: the record gets this process killed.
        logging.exception("The worker failed.")
        worker.report(error=str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")
        sys.exit(1)


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))
