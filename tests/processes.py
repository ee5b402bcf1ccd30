"""Running the product in other processes, and stopping it at a chosen moment."""

import errno
import itertools
import multiprocessing
import os
import signal
import sys
import threading

import torch

from tmask_cache.cache import layout
from tmask_cache.train import trainer

SHARD_ROWS = 8
_CONTEXT = multiprocessing.get_context("forkserver")
# Imported once, so that a process starts in milliseconds.
_CONTEXT.set_forkserver_preload(
    [
        "tmask_cache.extract.job",
        "tmask_cache.sweep.job",
        "transformers.models.dinov2.modeling_dinov2",
        "tests.processes",
    ]
)


def _stop(how):
    if how == "full disk":
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    os.kill(os.getpid(), {"kill": signal.SIGKILL, "interrupt": signal.SIGINT}[how])


def _child(function, arguments, results, how, after_writes, after_seconds):
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    layout._MOST_SHARD_ROWS = SHARD_ROWS
    trainer.CHECKPOINT_SECONDS = trainer._TRAINING_PER_CHECKPOINT_TIME = 0
    writes = itertools.count()

    def watch(event, details):
        # A full disk stays full, but lets files be removed.
        if event == "os.rename" or (event == "os.remove" and how != "full disk"):
            count = next(writes)
            if count == after_writes or (count > after_writes and how == "full disk"):
                _stop(how)

    if after_writes is not None:
        sys.addaudithook(watch)
    if after_seconds is not None:
        threading.Timer(after_seconds, _stop, [how]).start()
    try:
        results.send(function(**arguments))
    except (KeyboardInterrupt, OSError):
        os._exit(1)
    os._exit(0)


class Job:
    """`function(**arguments)` in a new process, stopped before a given file change or after a given time."""

    def __init__(self, function, how=None, after_writes=None, after_seconds=None, **arguments):
        self._results, results = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(
            target=_child, args=(function, arguments, results, how, after_writes, after_seconds)
        )
        self._process.start()
        results.close()

    def result(self):
        """What the function returned, or None if it was stopped."""
        try:
            assert self._results.poll(300), "the process hangs"
            return self._results.recv()
        except EOFError:
            return None
        finally:
            self._process.kill()
            self._process.join()
