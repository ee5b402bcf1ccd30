"""Killed and concurrent extractions. TMASK_KILLS=50 runs the long form."""

import os
import random

import pytest

import tmask_cache as tc
from tests.cache.contents import contents, leftovers
from tests.processes import SHARD_ROWS, Job
from tmask_cache.cache.writer import Writer

KILLS = int(os.environ.get("TMASK_KILLS", 6))


@pytest.fixture
def clean(world):
    held = contents(world.cache)
    world.without_caches()
    return held


def check_resumes(world, clean):
    kept = contents(world.cache) if any(world.workspace.glob("caches/[!.]*")) else {}
    assert not kept or tc.verify_workspace(None, world.workspace).faults == []
    rerun = Job(world.extract).result()
    assert (rerun.frames_reused, rerun.frames_encoded) == (len(kept), len(clean) - len(kept))
    assert contents(world.cache) == clean
    assert not leftovers(world.cache)
    assert tc.verify_workspace(None, world.workspace).faults == []
    return len(kept)


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_rerun_after_kills_ends_like_a_clean_run(world, clean, seed):
    draw = random.Random(seed)
    moment = {"after_seconds": draw.uniform(0, 0.8)} if seed % 3 == 2 else {"after_writes": draw.randrange(500)}
    Job(world.extract, "kill", **moment).result()
    # The second kill falls while the first one's leftovers are being cleared.
    Job(world.extract, "kill", after_writes=draw.randrange(20)).result()
    check_resumes(world, clean)


@pytest.mark.parametrize("how", ["kill", "interrupt", "full disk"])
def test_finished_shards_are_kept_even_inside_a_video(world, clean, how):
    assert Job(world.extract, how, after_writes=130).result() is None
    index = tc.open_cache(world.cache).index
    assert (index.counts == 0).sum() <= 5
    assert SHARD_ROWS <= check_resumes(world, clean) < len(clean)


@pytest.mark.parametrize("views", [[(), (), ()], ["front", "side"]])
def test_concurrent_extractions_lose_nothing_and_encode_nothing_twice(world, clean, views):
    jobs = [Job(world.extract, view=view) for view in views]
    assert sum(job.result().frames_encoded for job in jobs) == len(clean)
    assert contents(world.cache) == clean
    assert not leftovers(world.cache)


def test_a_survivor_takes_over_from_a_process_that_dies(world, clean):
    doomed, survivor = Job(world.extract, "kill", after_writes=40), Job(world.extract)
    assert survivor.result() is not None
    doomed.result()
    assert contents(world.cache) == clean


def test_training_is_the_same_while_another_view_is_being_written(world):
    alone = world.train(test_view="front")
    busy = world.copy(world.root.with_name("busy")).without_caches()
    (busy.workspace / "runs").rename(busy.workspace / "old")
    busy.extract(view="front")
    side = tc.open_cache(world.cache)
    writer = Writer(busy.cache, side.index.entries[side.rows("side/s4.mp4", side.frames("side/s4.mp4")), :3])
    assert writer.claim() is not None
    assert busy.train(test_view="front").test == alone.test
    assert tc.verify_workspace(None, busy.workspace).faults == []
    writer.close()
    assert not leftovers(busy.cache)
