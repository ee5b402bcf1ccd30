"""One rule says whether a run is current, and damage to its files is noticed."""

import json
import shutil

import numpy as np
import pytest

import tmask_cache as tc
from tests import worlds
from tmask_cache.probes.catalogue import BUILT_IN
from tmask_cache.runs.current import Present
from tmask_cache.tmask import rules
from tmask_cache.workspace import Workspace


def outdated(world, run):
    return Present(Workspace(world.workspace)).outdated(tc.load_run(run))


def replace_video(world, name):
    random = np.random.default_rng(1)
    worlds.write_video(world.data / name, list(random.integers(0, 255, (148, 56, 56, 3), np.uint8)))


def zero_some_bytes(path):
    content = path.read_bytes()
    path.write_bytes(content[: -len(content) // 2] + bytes(len(content) // 2 - 16) + content[-16:])


def test_a_replaced_test_video_outdates_a_run_until_it_is_scored_again(world):
    run = world.train(probe="linear")
    assert outdated(world, run) is None
    replace_video(world, "side/s4.mp4")
    assert "side/s4.mp4 has been replaced" in outdated(world, run)
    world.extract()
    assert "test clips have changed since. Run `tmask-cache evaluate" in outdated(world, run)
    for command in (tc.centred_results, lambda run: tc.export_predictions(run, world.root / "out.parquet")):
        with pytest.raises(tc.UserError, match="outdated"):
            command(run)
    tc.evaluate_run(run)
    assert outdated(world, run) is None


@pytest.mark.parametrize("video", ["front/s0.mp4", "front/s3.mp4"])
@pytest.mark.parametrize("cache_removed", [False, True])
def test_a_replaced_training_or_validation_video_outdates_a_run_for_good(world, video, cache_removed):
    run = world.train(probe="linear")
    if cache_removed:
        shutil.rmtree(world.cache)
        world.extract(storage="float16")
        assert outdated(world, run) is None
    replace_video(world, video)
    world.extract()
    assert "training or validation clips have changed" in outdated(world, run)


def test_what_leaves_a_runs_clips_as_they_were_leaves_it_current(fresh_world):
    fresh_world.extract(view="front")
    run = fresh_world.train(probe="linear")
    fresh_world.extract()
    assert outdated(fresh_world, run) is None
    shutil.rmtree(fresh_world.data)
    assert outdated(fresh_world, run) is None
    shutil.rmtree(fresh_world.cache)
    assert outdated(fresh_world, run) is None


def test_a_changed_test_label_outdates_a_run_without_a_cache_too(world):
    run = world.train(probe="linear")
    world.edit_manifest(lambda text: text.replace("mp4,blink,side,s4", "mp4,left,side,s4"))
    assert "annotations of side have changed since. Run `tmask-cache evaluate" in outdated(world, run)
    shutil.rmtree(world.cache)
    assert "annotations of side" in outdated(world, run)


@pytest.mark.parametrize("released", [False, True])
def test_damaged_weights_never_overwrite_the_recorded_scores(world, released):
    run = world.train(probe="linear", epochs=10)
    record, weights = run.folder / "run.json", run.folder / "weights.safetensors"
    if released:  # The first release wrote no checksums.
        from safetensors.numpy import load, save

        record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if "checksum" not in k}))
        weights.write_bytes(save(load(weights.read_bytes())))
    zero_some_bytes(weights)
    with pytest.raises(tc.UserError, match=r"weights.safetensors is (missing or )?damaged"):
        tc.evaluate_run(run)
    assert tc.load_run(run).test == run.test


@pytest.mark.parametrize("name", ["predictions.parquet", "masks.safetensors"])
def test_damaged_scores_are_noticed_and_scored_again(world, name):
    run = world.train(probe="attn", epochs=1)
    zero_some_bytes(run.folder / name)
    (fault,) = run.damage()
    assert name in fault and "tmask-cache evaluate" in fault
    with pytest.raises(tc.UserError, match="damaged"):
        run.predictions(), run.mask_frequency()
    again = world.train(probe="attn", epochs=1)
    assert (again.damage(), again.test) == ([], run.test)


def test_an_altered_record_is_damaged(world):
    record = world.train(probe="linear").folder / "run.json"
    record.write_text(record.read_text().replace('"epochs": 3', '"epochs": 4'))
    with pytest.raises(tc.UserError, match=r"run\.json is damaged"):
        tc.load_run(record.parent)


@pytest.mark.parametrize("changed", ["probe", "mask"])
def test_new_arithmetic_starts_a_new_run_and_leaves_the_old_one_readable(world, monkeypatch, changed):
    old = world.train(probe="tempo", epochs=1)
    if changed == "probe":
        monkeypatch.setattr(BUILT_IN["tempo"], "version", 2)
    else:
        monkeypatch.setitem(rules.VERSIONS, "tmask", 2)
    assert world.train(probe="tempo", epochs=1).folder != old.folder
    assert tc.load_run(old).test == old.test and len(old.predictions()) == 30
    with pytest.raises(tc.UserError, match="another version of tempo"):
        tc.evaluate_run(old)
