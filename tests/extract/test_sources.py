"""Rates, fits, and sources whose frames the first release chose otherwise."""

import shutil

import numpy as np
import pytest
from PIL import Image

import tmask_cache as tc
from tests import worlds
from tests.extract.studies import as_released, image_study, imported, moving_square, write_images
from tests.video.videos import encode
from tmask_cache.video import images

TIMED = "video,label,part,start_seconds,end_seconds"


@pytest.mark.parametrize("name", ["bare.mjpeg", "images"])
def test_seconds_wait_for_a_rate_and_follow_it(name, tmp_path, backbone):
    frames = moving_square("right", frames=70)
    write_images(tmp_path / "data/images", frames)
    encode(tmp_path / "data/bare.mjpeg", frames[..., None].repeat(3, -1), "")

    def cached(**rate):
        world = imported(tmp_path, backbone, [f"{name},x,train,1,2"], TIMED, **rate)
        return tc.open_cache(world.extract(sampling="spread", frames=2).cache).frames(name).tolist()

    with pytest.raises(tc.UserError, match=r"No frame rate .* import csv .* --video-fps RATE"):
        cached()
    assert (cached(video_fps=30), cached(video_fps=12)) == ([30, 59], [12, 23])
    for rate, cause in (({"video_fps": 20}, "extracted at 12 frames a second"), ({}, "No frame rate")):
        with pytest.raises(tc.UserError, match=cause):
            tc.fit_threshold(None, imported(tmp_path, backbone, [f"{name},x,train,1,2"], TIMED, **rate).workspace)


def test_a_released_cache_does_not_go_on_serving_seconds_at_an_assumed_rate(tmp_path, backbone):
    (tmp_path / "data").mkdir()
    encode(tmp_path / "data/a.mjpeg", moving_square("right")[..., None].repeat(3, -1), "")
    as_released(imported(tmp_path, backbone, ["a.mjpeg,x,train"]).extract().cache)
    with pytest.raises(tc.UserError, match="No frame rate"):
        tc.fit_threshold(None, imported(tmp_path, backbone, ["a.mjpeg,x,train,0,0.32"], TIMED).workspace)


def test_released_folders_keep_their_frames_and_runs_until_another_rate_is_given(tmp_path, backbone, caplog):
    world = image_study(tmp_path, backbone)
    with caplog.at_level("INFO", "tmask_cache"):
        as_released(world.extract(frames=2).cache)
    assert "as if there were 30 a second" in caplog.text
    run = world.train(probe="linear")
    for rate in (None, 30):
        tc.import_csv(world.csv, world.workspace, video_fps=rate)
        assert (world.extract(frames=2).frames_encoded, world.train(probe="linear").name) == (0, run.name)
    tc.import_csv(world.csv, world.workspace, video_fps=15)
    assert tc.open_cache(world.extract(frames=2).cache).frames("front-train-left").tolist() == [0, 2, 4, 6]
    assert world.train(probe="linear").name != run.name


def test_released_tokens_of_first_pages_do_not_serve_a_folder_of_stacks(tmp_path, backbone, monkeypatch):
    (tmp_path / "data/a").mkdir(parents=True)
    for number, stack in enumerate(moving_square("right").reshape(2, 4, 28, 28)):
        first, *rest = map(Image.fromarray, stack)
        first.save(tmp_path / f"data/a/{number}.tif", save_all=True, append_images=rest)
    shutil.copytree(tmp_path / "data/a", tmp_path / "data/b")
    world = imported(tmp_path, backbone, ["a,x,train", "b,x,test"])
    with monkeypatch.context() as patch:
        patch.setattr(images, "_tiff_pages", lambda file, image: [0])
        as_released(world.extract(sampling="spread").cache)
    assert world.extract(part="train").frames_reused == 0
    assert tc.open_cache(world.cache).frames("a").tolist() == [0, 2, 5, 7]
    assert len(tc.open_cache(world.cache).videos["b"].microseconds) == 8


def wide(root, backbone):
    """The classes differ only at the sides."""
    for name, side in (("left", slice(0, 10)), ("right", slice(-10, None))):
        frames = np.zeros((4, 36, 64, 3), np.uint8)
        frames[:, :, side] = 255
        write_images(root / "data" / name, frames)
    return imported(root, backbone, ["left,left,train", "right,right,train"])


def sides_differ(path):
    cache = tc.open_cache(path)
    return not np.allclose(cache.tokens("left", [0]), cache.tokens("right", [0]), atol=0.05)


def test_a_new_cache_keeps_the_whole_frame(tmp_path, backbone):
    assert sides_differ(wide(tmp_path, backbone).extract().cache)


def test_a_crop_is_announced_kept_and_passed_on_to_other_backbones(tmp_path, backbone, caplog):
    caplog.set_level("INFO", "tmask_cache")
    world = wide(tmp_path, backbone)
    assert not sides_differ(world.extract(fit="crop").cache)
    assert "discards 44% of default (64x36)" in caplog.text
    caplog.clear()
    assert world.extract().frames_encoded == 0
    assert "crop discards" not in caplog.text
    assert not sides_differ(world.extract(backbone=str(worlds.tiny_backbone(tmp_path / "other", seed=1))).cache)
    assert "compare fairly" in caplog.text and "discards 44%" in caplog.text
