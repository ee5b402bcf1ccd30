"""Jobs for real worker processes. They load no PyTorch, so they start at once."""

import os
import signal
import time

from tmask_cache.errors import UserError
from tmask_cache.system.resources import cores


def describe_self(worker, together):
    share = {"cores": cores(), "threads": os.environ["OMP_NUM_THREADS"], "memory_gb": worker.memory_gb}
    share |= {"number": worker.number, "workers_on_device": worker.workers_on_device}
    worker.report(**share)
    (worker.folder / f"seen-{worker.number}").touch()
    while len(list(worker.folder.glob("seen-*"))) < together:
        time.sleep(0.02)
    return share


def step_and_die(worker, steps):
    """Each process does one step of the work and is killed, until none is left."""
    done = len(list(worker.folder.glob("step-*")))
    if done < steps:
        (worker.folder / f"step-{done}").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return {}


def die(worker):
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)


def first_dies(worker):
    if worker.number == 0:
        die(worker)
    while not (worker.folder / "given-up").exists():
        time.sleep(0.02)
    return {}


def hang(worker):
    worker.report(pid=os.getpid())
    time.sleep(300)


def last_fails(worker, last, expected):
    if worker.number != last:
        hang(worker)
    raise UserError("The shelf is empty. Fill it.") if expected else KeyError("shelf")
