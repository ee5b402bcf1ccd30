"""What the tests on local workers and those on a real Slurm share."""

import contextlib
import threading
import time

import numpy as np
import psutil
from safetensors.numpy import load_file

import tmask_cache as tc
from tmask_cache.parallel.worker import read_statuses

PIPELINE = """
[base]
epochs = 3
batch_size = 8
precision = "float32"

[[grid]]
probe = "step"
lr = [0.001, 0.002, 0.003]

[[grid]]
probe = ["linear", "attn"]

[calibrate]
epochs = 2
head = "plain"
rare_samples = 5
common_samples = 5
precision = "float32"
"""


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


@contextlib.contextmanager
def meanwhile(action):
    """Run `action` beside the block. It must have come to its end when the block does."""
    finished = []
    thread = threading.Thread(target=lambda: finished.append(action()), daemon=True)
    thread.start()
    yield
    thread.join(5)
    assert finished


def records(world):
    jobs = world.workspace.glob("jobs/*")
    return {name: status.values for job in jobs for name, status in read_statuses(job).items()}


def worker_processes(folder):
    found = psutil.process_iter(["cmdline"])
    return [
        p
        for p in found
        if "tmask_cache.parallel.worker" in (words := p.info["cmdline"] or []) and str(folder) in words[-1]
    ]


def content(cache):
    """Every stored row's bytes by its key, whichever shard it is in. A key that is there twice fails."""
    opened = tc.open_cache(cache)
    rows = opened.index.used
    arrays = [opened.read(name, rows) for name in opened.layout.arrays]
    found = {
        tuple(key): [array[place].tobytes() for array in arrays]
        for place, key in enumerate(opened.index.entries[rows, :3].tolist())
    }
    assert len(found) == len(rows)
    return found


def sweep(world, compute, **overrides):
    (world.root / "pipeline.toml").write_text(PIPELINE)
    overrides = tc.ProbeSettings(**overrides)
    return tc.run_sweep(world.root / "pipeline.toml", world.workspace, compute, overrides=overrides).runs


def assert_same_runs(found, expected, tolerance=1e-4):
    assert [run.run.name for run in found] == [run.run.name for run in expected]
    for one, other in zip(found, expected, strict=True):
        assert (one.status, one.chosen, one.test) == (other.status, other.chosen, other.test)
        assert tc.load_run(one.run).threshold == tc.load_run(other.run).threshold
        weights, reference = (load_file(run.run / "weights.safetensors") for run in (one, other))
        for name, values in reference.items():
            np.testing.assert_allclose(weights[name], values, rtol=0, atol=tolerance)
