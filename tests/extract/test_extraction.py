import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tmask_cache as tc
from tests import worlds
from tests.cache.contents import contents, leftovers
from tmask_cache.extract.encoder import Encoder


def extract_as_before(world, **settings):
    return tc.extract_tokens(tc.ExtractSettings(**settings), world.workspace)


def test_a_dry_run_counts_the_frames_and_writes_nothing(fresh_world):
    before = set(fresh_world.workspace.rglob("*"))
    planned = fresh_world.json(
        "extract", "--backbone", fresh_world.backbone, "--image-size", 56, "--frames", 4, "--dry-run"
    )
    assert set(fresh_world.workspace.rglob("*")) == before
    assert (planned["frames_encoded"], planned["frames_needed"]) == (0, fresh_world.extract().frames_encoded)


def test_a_short_disk_is_refused_before_anything_is_written(fresh_world, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(tc.UserError, match="GB free"):
        fresh_world.extract()
    assert not (fresh_world.workspace / "caches").exists()


def test_another_sampling_encodes_only_the_missing_frames(world):
    before = contents(world.cache)
    done = extract_as_before(world, fps=15)
    after = contents(world.cache)
    assert done.frames_reused > 0
    assert done.frames_encoded == len(after) - len(before) > 0
    assert before.items() <= after.items()
    with pytest.raises(tc.UserError, match="several samplings"):
        world.train()
    assert world.train(fps=15).settings["frames"] == 4


@pytest.mark.parametrize(
    "setting", [{"storage": "float16"}, {"fit": "pad"}, {"image_size": 28}, {"precision": "bfloat16"}]
)
def test_other_settings_get_another_cache(world, setting):
    first, before = world.cache, contents(world.cache)
    done = extract_as_before(world, **setting)
    assert tc.open_cache(done.cache).layout.samplings == tc.open_cache(first).layout.samplings
    assert (done.cache != first, done.frames_reused) == (True, 0)
    assert tc.open_cache(done.cache).identity.encoding == tc.open_cache(first).identity.encoding.changed(**setting)
    assert contents(first) == before
    with pytest.raises(tc.UserError, match="several caches"):
        world.train()
    with pytest.raises(tc.UserError, match="Leave out --cache"):
        extract_as_before(world, cache=first.name, **setting)
    assert extract_as_before(world, cache=first.name).frames_encoded == 0


def test_a_cache_follows_the_weights_and_not_their_name(world, tmp_path):
    first, moved = world.cache, shutil.copytree(world.backbone, tmp_path / "moved")
    assert world.extract(backbone=str(moved)).frames_encoded == 0
    worlds.tiny_backbone(moved, seed=1)
    done = world.extract(backbone=str(moved))
    assert (done.cache != first, done.frames_reused) == (True, 0)


def test_moving_everything_and_changing_dates_costs_no_encoding(world):
    run = world.train()
    moved = worlds.World(world.root.rename(world.root.with_name("elsewhere")), world.backbone)
    for video in moved.data.rglob("*.mp4"):
        os.utime(video, (1e9, 1e9))
    assert moved.extract().frames_encoded == 0
    assert moved.train().finished == run.finished


def test_a_replaced_video_is_noticed_even_with_its_date_kept(world):
    run, video = world.train(), world.data / "front/s0.mp4"
    old, dates = tc.open_cache(world.cache), video.stat()
    frames = old.frames("front/s0.mp4")
    stale = old.tokens("front/s0.mp4", frames)
    worlds.write_video(video, [np.full((56, 56, 3), step, np.uint8) for step in range(sum(worlds.CLIP_LENGTHS))])
    os.utime(video, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert "front/s0.mp4" in tc.verify_workspace(None, world.workspace).faults[0]
    with pytest.raises(tc.UserError, match="replaced"):
        world.train()
    assert world.extract().frames_encoded == len(frames)
    assert not np.allclose(tc.open_cache(world.cache).tokens("front/s0.mp4", frames), stale, atol=0.1)
    with pytest.raises(tc.UserError, match="not those that"):
        tc.evaluate_run(run.folder)
    assert world.train().folder != run.folder


def test_bad_videos_are_listed_and_the_others_finish(world):
    clean = contents(world.cache)
    (world.data / "front/s0.mp4").unlink()
    (world.data / "front/s1.mp4").write_bytes(b"")
    cut = world.data / "side/s4.mp4"
    cut.write_bytes(cut.read_bytes()[:9000])
    result = world.without_caches().cli(
        "extract", "--backbone", world.backbone, "--image-size", 56, "--frames", 4, "--precision", "float32"
    )
    assert result.exit_code == 1
    assert all(cause in result.stderr for cause in ("s0.mp4 is missing", "s1.mp4 is empty", "side/s4.mp4"))
    assert len(tc.open_cache(world.cache).videos) == 5
    assert contents(world.cache).items() < clean.items()

    with pytest.raises(tc.UserError, match=r"6 of 12 test clips of side|12 of 18 train clips of front"):
        world.train()
    run = world.train(exclude_missing=True)
    assert (run.left_out["train"].missing, run.test.views["side"].left_out.missing) == (12, 6)
    assert run.test.views["side"].clips == 6


def test_a_small_overrun_is_trimmed_and_a_large_one_is_an_error(world):
    world.edit_manifest(lambda text: text.replace(",138,148,s4", ",138,150,s4"))
    assert world.extract().trimmed_clips == 2
    assert world.train().test.views["front"].left_out.trimmed == 1
    world.edit_manifest(lambda text: text.replace(",138,150,s4", ",138,151,s4"))
    for work in (world.extract, world.train):
        with pytest.raises(tc.UserError, match="holds 148 frames, but a clip asks for frames 138 to 151"):
            work()


@pytest.mark.parametrize("value", [float("nan"), 1e6])
@pytest.mark.parametrize("storage", ["uint8", "float16"])
def test_tokens_that_cannot_be_stored_are_refused(fresh_world, tmp_path, storage, value):
    broken = shutil.copytree(fresh_world.backbone, tmp_path / "broken")
    weights = {name: tensor.clone() for name, tensor in load_file(broken / "model.safetensors").items()}
    weights["layernorm.bias"][3] = value
    save_file(weights, broken / "model.safetensors")
    with pytest.raises(tc.UserError, match=r"not finite.*front/s0.mp4"):
        fresh_world.extract(backbone=str(broken), storage=storage)
    assert not contents(fresh_world.cache)
    assert not leftovers(fresh_world.cache)


def test_the_batch_shrinks_when_the_device_runs_out_of_memory(world, monkeypatch):
    expected = tc.open_cache(world.cache).tokens("front/s0.mp4", [0, 4])
    encode = Encoder._encode

    def tight(self, pixels):
        if len(pixels) > 20:
            raise torch.OutOfMemoryError
        return encode(self, pixels)

    monkeypatch.setattr(Encoder, "_encode", tight)
    world.without_caches().extract()
    np.testing.assert_allclose(tc.open_cache(world.cache).tokens("front/s0.mp4", [0, 4]), expected, atol=0.03)


def test_a_read_only_cache_is_not_written_to(world):
    def state():
        return {file: file.stat().st_mtime_ns for file in (world.workspace / "caches").rglob("*")}

    before = state()
    world.json("fit-threshold")
    tc.evaluate_run(world.train().folder)
    world.json("verify"), world.json("info")
    assert state() == before


@pytest.mark.gpu
def test_a_gpu_extracts_what_a_cpu_does(world):
    cache = tc.open_cache(world.cache)
    frames = cache.frames("side/s5.mp4")
    expected = cache.tokens("side/s5.mp4", frames)
    done = world.extract(tc.Compute(device="cuda"), precision="auto")
    np.testing.assert_allclose(tc.open_cache(done.cache).tokens("side/s5.mp4", frames), expected, atol=0.1)
