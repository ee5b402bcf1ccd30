"""Pixels as a cache. The oracles are PyAV's frames, and the world's tokens, which were made from the videos."""

import shutil

import av
import numpy as np
import pytest
import zarr

import tmask_cache as tc
from tests.cache.contents import contents, leftovers
from tests.worlds import SIZE
from tmask_cache.cache.choice import choose_pixels
from tmask_cache.video.decode import FrameReader
from tmask_cache.workspace import Workspace


@pytest.fixture
def decoded(monkeypatch):
    """Each frame that is decoded."""
    frames, read = [], FrameReader.read
    monkeypatch.setattr(FrameReader, "read", lambda self, wanted: (frames.extend(wanted), read(self, wanted))[1])
    return frames


def test_it_holds_the_frames_and_zarr_reads_them(fresh_world):
    planned = fresh_world.json("extract", "--backbone", "pixels", "--image-size", SIZE, "--frames", 4, "--dry-run")
    assert not (fresh_world.workspace / "caches").exists()
    done = fresh_world.extract(backbone="pixels")
    assert (done.frames_encoded, done.bytes) == (planned["frames_needed"], planned["bytes"])
    cache = tc.open_cache(done.cache)
    frames = cache.frames("front/s0.mp4")
    with av.open(fresh_world.data / "front/s0.mp4") as video:
        expected = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])[frames]
    assert np.array_equal(cache.pixels("front/s0.mp4", frames), expected)
    assert np.array_equal(zarr.open_array(done.cache / "pixels")[cache.rows("front/s0.mp4", frames)], expected)
    assert fresh_world.json("verify")["frames"] == done.frames_encoded and not leftovers(done.cache)
    assert fresh_world.extract(backbone="pixels", storage="float16").frames_reused == done.frames_encoded


def test_tokens_from_pixels_are_those_from_videos_and_only_what_is_lacking_is_decoded(world, decoded):
    expected = contents(world.extract(augment=1, flip=True).cache)
    world.without_caches().extract(backbone="pixels", part=("train", "val"), augment=1, flip=True)
    stored = world.extract(backbone="pixels", part="test", view="side", sampling="spread").cache
    lacking = expected.keys() - contents(stored).keys()
    decoded.clear()
    assert contents(world.extract(sampling="window", augment=1, flip=True).cache) == expected
    assert 0 < len(decoded) == len(lacking)


def test_the_videos_may_be_gone(world):
    expected = contents(world.cache)
    world.without_caches().extract(backbone="pixels")
    shutil.rmtree(world.data / "front")
    assert contents(world.extract().cache) == expected


@pytest.mark.parametrize("other", [{"image_size": 28}, {"fit": "pad"}])
def test_another_size_or_fit_is_not_read(fresh_world, decoded, other):
    fresh_world.extract(backbone="pixels", view="side", **other)
    decoded.clear()
    assert fresh_world.extract(view="side", fit="squash").frames_encoded == len(decoded)


def test_a_replaced_video_is_never_served_from_old_pixels(fresh_world):
    world = fresh_world
    world.extract(backbone="pixels", view="side")
    shutil.copy(world.data / "front/s4.mp4", world.data / "side/s4.mp4")
    cache = tc.open_cache(world.extract(part="test").cache)
    frames = cache.frames("side/s4.mp4")
    assert np.array_equal(cache.tokens("side/s4.mp4", frames), cache.tokens("front/s4.mp4", frames))
    (world.data / "side/s4.mp4").unlink()
    with pytest.raises(tc.UserError, match=r"s4\.mp4 is missing"):
        world.extract(view="side", storage="float16")


def test_a_token_cache_s_outdated_record_does_not_reach_the_old_pixels(fresh_world):
    world = fresh_world
    world.extract(backbone="pixels", view="side")
    world.extract(view="side", sampling="spread")
    shutil.copy(world.data / "front/s4.mp4", world.data / "side/s4.mp4")
    world.extract(backbone="pixels", view="side")
    (world.data / "side/s4.mp4").unlink()
    with pytest.raises(tc.UserError, match=r"s4\.mp4 is missing"):
        world.extract(view="side", sampling="window")


def test_damaged_pixels_are_decoded_again_and_verify_finds_them(world, caplog):
    expected = contents(world.cache)
    shard = world.without_caches().extract(backbone="pixels").cache / "pixels/c.0.0.0.0"
    shard.write_bytes(bytes(100) + shard.read_bytes()[100:])
    with caplog.at_level("INFO"):
        assert contents(world.extract().cache) == expected
    assert "fails its checksum" in caplog.text
    assert tc.verify_workspace(workspace=world.workspace, repair=True).repaired
    assert world.extract(backbone="pixels").frames_encoded == 256


def test_stage_two_passes_over_pixels_and_refuses_them_by_name(world):
    tokens, pixels = world.cache, world.extract(backbone="pixels", sampling="spread").cache
    assert "--cache" not in world.json("info")["next"]
    assert world.json("extract")["caches"] == [str(tokens)]
    assert world.train(probe="linear").cache_fingerprint == tc.open_cache(tokens).identity.fingerprint
    assert choose_pixels(Workspace(world.workspace)).path == pixels
    for command in (
        ["train-probe", "--probe", "linear"],
        ["fit-threshold"],
        ["export", "tokens", "--out", world.root / "a.h5"],
    ):
        result = world.cli(*command, "--cache", pixels.name)
        assert result.exit_code == 1 and "holds pixels" in result.stderr
    shutil.rmtree(tokens)
    with pytest.raises(tc.UserError, match="no token cache, only pixels"):
        world.train()
    with pytest.raises(tc.UserError, match="--backbone pixels --image-size 28"):
        choose_pixels(Workspace(world.workspace), image_size=28)
