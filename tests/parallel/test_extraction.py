import pytest

import tmask_cache as tc
from tests.parallel.checks import content, meanwhile, records, wait_for, worker_processes
from tmask_cache.extract import distribute
from tmask_cache.extract.job import IncompleteExtraction


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr("tmask_cache.cache.layout._MOST_SHARD_ROWS", 4)


def test_workers_fill_the_same_cache_though_one_is_killed(world):
    expected = content(world.cache)
    world.without_caches()
    first = world.extract(part="val")

    def kill_one():
        name = wait_for(lambda: [name for name, record in records(world).items() if record.get("frames")])[0]
        (victim,) = [process for process in worker_processes(world.root) if name in process.info["cmdline"][-1]]
        victim.kill()

    with meanwhile(kill_one):
        done = world.extract(tc.Cluster(devices="cpu,cpu"))
    assert content(world.cache) == expected
    assert (done.frames_reused, done.frames_encoded) == (first.frames_encoded, len(expected) - first.frames_encoded)
    assert not tc.verify_workspace(workspace=world.workspace).faults and not worker_processes(world.root)
    assert {file.suffix for file in world.workspace.glob("jobs/*/[!.]*")} == {".json", ".log"}

    assert world.extract(tc.Cluster(devices="cpu,cpu")).frames_encoded == 0
    assert len(list(world.workspace.glob("jobs/*"))) == 1


def test_slurm_jobs_report_a_bad_video_and_count_only_their_own_frames(world, local_slurm, monkeypatch):
    expected = content(world.cache)
    world.without_caches()
    elsewhere, run = [], distribute.Workers.run

    def after_planning(*given):
        elsewhere.append(world.extract(part="val").frames_encoded)
        (world.data / "side/s4.mp4").unlink()
        return run(*given)

    monkeypatch.setattr(distribute.Workers, "run", after_planning)
    with pytest.raises(IncompleteExtraction) as caught:
        world.extract(tc.Cluster(slurm=True, jobs=2, device="cpu"))
    lost = tc.open_cache(world.cache).videos["side/s4.mp4"].id
    assert content(world.cache) == (kept := {key: row for key, row in expected.items() if key[0] != lost})
    assert caught.value.result.failures == [f"{world.data / 'side/s4.mp4'} is missing."]
    assert caught.value.result.frames_encoded == len(kept) - elsewhere[0]


@pytest.mark.gpu
def test_gpu_workers_fill_the_same_cache_as_one_process(fresh_world):
    fresh_world.extract(tc.Compute(device="cuda"), precision="auto")
    expected = content(fresh_world.cache)
    fresh_world.without_caches().extract(tc.Cluster(devices="0,0"), precision="auto")
    assert content(fresh_world.cache) == expected
