import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.parallel import toy_jobs
from tests.parallel.checks import wait_for, worker_processes
from tmask_cache import Cluster, UserError
from tmask_cache.parallel.worker import JOB, read_statuses, share_cores
from tmask_cache.parallel.workers import FRUITLESS_STARTS, WorkerError, Workers
from tmask_cache.system.files import write_json
from tmask_cache.system.resources import cores

TWO = Cluster(devices="cpu,cpu")


@pytest.fixture(params=["devices", "slurm"])
def two(request):
    if request.param == "devices":
        return TWO
    request.getfixturevalue("local_slurm")
    return Cluster(slurm=True, jobs=2, gpus=0)


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "a job"
    wait_for(lambda: not worker_processes(tmp_path), 20)


def run(cluster, folder, function, units=100, advance=lambda count: None, **given):
    return Workers(cluster).run(folder, function, given, units, lambda: len(list(folder.glob("step-*"))), advance)


def test_local_workers_share_the_cores_and_the_memory(folder, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "999")
    monkeypatch.setattr("tmask_cache.parallel.worker.free_memory", lambda cap: cap * 1e9)
    found = run(TWO.changed(memory_gb=3), folder, toy_jobs.describe_self, together=2)
    assert [record["memory_gb"] for record in found] == [1.5, 1.5]
    assert [record["workers_on_device"] for record in found] == [2, 2]
    assert sum(int(record["threads"]) for record in found) <= max(2, cores())
    if sys.platform == "linux":
        assert sum(record["cores"] for record in found) == max(2, cores())


@given(st.sets(st.integers(0, 255), min_size=1), st.integers(1, 16))
def test_core_shares_are_equal_and_apart(available, workers):
    shares = share_cores(sorted(available), workers)
    assert max(map(len, shares)) - min(map(len, shares)) <= 1 and all(shares)
    assert set().union(*shares) == available
    assert sum(map(len, shares)) == max(workers, len(available))


def test_each_slurm_job_has_a_worker_for_each_of_its_devices(local_slurm, folder):
    found = run(Cluster(slurm=True, jobs=2, devices="cpu,cpu"), folder, toy_jobs.describe_self, together=4)
    assert [record["number"] for record in found] == [0, 1, 2, 3]


def test_killed_workers_are_replaced_for_as_long_as_the_work_advances(two, folder):
    shown, steps = [], FRUITLESS_STARTS + 1
    found = run(two, folder, toy_jobs.step_and_die, units=1, advance=shown.append, steps=steps)
    assert len(found) == steps + 1 and sum(shown) == steps
    assert {status.number for status in read_statuses(folder).values()} == {0}


def test_fruitless_retries_end_with_the_cause_and_the_log(two, folder):
    with pytest.raises(WorkerError, match="without progress") as caught:
        run(two, folder, toy_jobs.die, units=1)
    assert len(read_statuses(folder)) == FRUITLESS_STARTS
    assert "signal 9" in str(caught.value)
    assert "last words" in Path(re.findall(r"Its log is (.*\.log)", str(caught.value))[-1]).read_text()


def test_the_others_finish_when_one_worker_keeps_dying(folder, caplog):
    def tell_the_survivor(count):
        if "The others take over" in caplog.text:
            (folder / "given-up").touch()

    with caplog.at_level("INFO", "tmask_cache"):
        run(TWO, folder, toy_jobs.first_dies, advance=tell_the_survivor)
    found = [(status.number, status.done) for status in read_statuses(folder).values()]
    assert found == [(0, False)] * FRUITLESS_STARTS + [(1, True)]


@pytest.mark.parametrize(("expected", "cause"), [(True, "failed: The shelf is empty."), (False, "KeyError: 'shelf'")])
def test_an_error_stops_all_workers_and_arrives_with_its_log(two, folder, expected, cause):
    with pytest.raises(UserError, match=cause) as caught:
        run(two, folder, toy_jobs.last_fails, last=1, expected=expected)
    assert "in last_fails" in Path(re.search(r"Its log is (.*\.log)", str(caught.value))[1]).read_text()
    assert len(list(folder.glob("worker-1-*.log"))) == 1


def hanging(folder):
    return sum("pid" in status.values for status in read_statuses(folder).values()) == 2


def test_an_interrupt_stops_workers_and_cancels_jobs(two, folder):
    def interrupt(count):
        if hanging(folder):
            assert len(worker_processes(folder)) == 2
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(two, folder, toy_jobs.hang, advance=interrupt)
    wait_for(lambda: not worker_processes(folder), 20)


def test_a_killed_parent_leaves_no_workers(folder):
    write_json(folder / JOB, {"function": "tests.parallel.toy_jobs:hang", "input": {}, "python_path": sys.path})
    script = "import sys; from tmask_cache.parallel.slurm import run_node; run_node(sys.argv[1], ['cpu'] * 2, 1, 1, 0)"
    with subprocess.Popen([sys.executable, "-c", script, folder], cwd=Path(__file__).parents[2]) as parent:
        try:
            wait_for(lambda: hanging(folder))
            assert len(worker_processes(folder)) == 2
        finally:
            os.kill(parent.pid, signal.SIGKILL)
    wait_for(lambda: not worker_processes(folder), 20)
