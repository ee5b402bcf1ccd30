"""On a real Slurm, which `make test-slurm` starts and stops."""

import logging
import os
import signal
import subprocess
import sys

import pytest

import tmask_cache as tc
from tests.parallel.checks import assert_same_runs, content, meanwhile, records, sweep, wait_for, worker_processes

pytestmark = pytest.mark.skipif("TMASK_TEST_SLURM" not in os.environ, reason="run by `make test-slurm`")

SLURM = tc.Cluster(slurm=True, partition="test", gpus=0, cores=1, time="10", jobs=2)


def queue(states="pending,running,completing"):
    return subprocess.check_output(["squeue", "--noheader", f"--states={states}", "--format=%i"], text=True).split()


@pytest.fixture(autouse=True)
def _nothing_is_left(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("tmask_cache"), "propagate", True)
    caplog.set_level(logging.INFO, "tmask_cache")
    yield
    wait_for(lambda: not queue() and not worker_processes(tmp_path), 30)


def cancel(process):
    subprocess.run(["scancel", process.environ()["SLURM_JOB_ID"]], check=True)


def test_extraction_is_picked_up_from_a_cancelled_job(world, monkeypatch, caplog):
    expected = content(world.cache)
    world.without_caches()
    monkeypatch.setattr("tmask_cache.cache.layout._MOST_SHARD_ROWS", 1)

    def cancel_one():
        name = wait_for(lambda: [name for name, record in records(world).items() if record.get("frames", 0) > 20])[0]
        (victim,) = [process for process in worker_processes(world.root) if name in process.info["cmdline"][-1]]
        # Held still, it keeps its claims, so the work cannot end before the cancellation arrives.
        victim.suspend()
        assert len(tc.open_cache(world.cache).index.used) < len(expected)
        cancel(victim)

    with meanwhile(cancel_one):
        done = world.extract(SLURM.changed(jobs=3))
    assert content(world.cache) == expected and done.frames_encoded == len(expected)
    assert not tc.verify_workspace(workspace=world.workspace).faults
    assert "is waiting in the queue" in caplog.text


def test_a_sweep_goes_on_when_all_its_jobs_are_cancelled(world, tmp_path, caplog):
    copy = world.copy(tmp_path / "with a space")

    def cancel_all():
        wait_for(lambda: list(copy.workspace.glob("runs/*/run.json")))
        assert len(list(copy.workspace.glob("runs/*/run.json"))) < 5
        subprocess.run(["scancel", *queue()], check=True)

    with meanwhile(cancel_all):
        found = sweep(copy, SLURM, epochs=40)
    assert caplog.text.count("ended early (CANCELLED). Starting another.") == 2
    assert_same_runs(found, sweep(world, tc.Compute(device="cpu"), epochs=40))


def test_ctrl_c_cancels_running_and_queued_jobs(world):
    (world.root / "long.toml").write_text('[base]\nprobe = "linear"\nepochs = 100000\n[grid]\nseed = [0, 1, 2]\n')
    command = [sys.executable, "-m", "tmask_cache", "sweep", world.root / "long.toml", "--workspace", world.workspace]
    options = ["--slurm", "--gpus", "0", "--jobs", "3", "--memory-gb", "1", "--sbatch", "comment=two words"]
    # A shell's background job ignores SIGINT, and would pass that on.
    with subprocess.Popen([*command, *options], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as run:
        try:
            wait_for(lambda: len(queue("running")) == 2 and queue("pending") and len(records(world)) == 2)
        finally:
            run.send_signal(signal.SIGINT)
    assert run.returncode == 130


def test_a_refused_job_gives_slurms_reason(world):
    with pytest.raises(tc.UserError, match="invalid partition specified: absent"):
        sweep(world, SLURM.changed(partition="absent"))
