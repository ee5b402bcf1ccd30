"""Features of whole videos, read by the arithmetic of ActionFormer and OpenTAD."""

import json

import numpy as np
import pytest

import tmask_cache as tc
from tests import worlds
from tests.backbones import tiny
from tmask_cache.export.whole_videos import _even_frames


def test_features_cover_each_video_and_line_up_with_its_annotations(world, tmp_path):
    out, cache = tmp_path / "features", tc.open_cache(world.cache)
    cached = sum(np.isin(cache.frames(video), np.arange(0, 148, 4)).sum() for video in cache.videos)
    done = world.json("export", "features", "--out", out, "--device", "cpu")
    assert (done["rows"], done["dim"], done["frames_encoded"]) == (8, 256, 8 * 37 - cached) and 0 < cached < 8 * 37

    about = json.loads((out / "annotations.json").read_text())
    video, classes = about["database"]["side__s4"], (out / "category_idx.txt").read_text().splitlines()
    assert (video["subset"], about["database"]["front__s3"]["subset"]) == ("testing", "validation")
    assert [classes[one["label_id"]] for one in video["annotations"]] == 2 * list(worlds.LABELS)
    start = video["annotations"][2]["segment"][0]
    assert (
        start * video["fps"] / 4 == pytest.approx(15) == pytest.approx(start / video["duration"] * video["frame"] / 4)
    )

    # All the frames, as a cache of whole videos has them.
    features = np.load(out / "side__s4.npy")
    world.edit_manifest(lambda text: text + "side/s4.mp4,left,side,s4,test,,,all\n")
    world.extract(sampling="spread", frames=148, part="test", view="side")
    expected = tc.open_cache(world.cache).pooled("side/s4.mp4", np.arange(0, 148, 4)).reshape(37, 256)
    assert features.dtype == np.float32
    np.testing.assert_allclose(features, expected, atol=4e-3)


def test_finished_videos_stay_and_changed_files_are_protected(world, tmp_path):
    def export(**options):
        return tc.export_features(tmp_path / "out", None, world.workspace, views=["side"], device="cpu", **options)

    assert export().frames_encoded and not export().frames_encoded
    assert export(fps=60).frames_encoded and len(np.load(tmp_path / "out/side__s4.npy")) == 295
    np.save(tmp_path / "out/side__s4.npy", np.ones(3))
    with pytest.raises(tc.UserError, match=r"side__s4\.npy exists"):
        export()
    worlds.write_video(world.data / "side/s5.mp4", np.zeros((148, 56, 56, 3), np.uint8))
    with pytest.raises(tc.UserError, match=r"have changed: side/s5\.mp4"):
        export(overwrite=True)
    assert export(overwrite=True, exclude_missing=True).rows == 1


def test_a_video_in_two_parts_is_in_no_subset_and_background_is_no_annotation(world, tmp_path):
    text = world.csv.read_text().replace("front/s0.mp4,left,front,s0,train,0,", "front/s0.mp4,left,front,s0,val,0,")
    world.csv.write_text(text.replace("front/s1.mp4,right,front,s1,train,30,60,s1-1\n", ""))
    tc.import_csv(world.csv, world.workspace, background="rest")
    tc.export_features(tmp_path / "out", None, world.workspace, views=["front"], device="cpu", fps=1)
    about = json.loads((tmp_path / "out/annotations.json").read_text())
    assert about["database"]["front__s0"]["subset"] == "mixed"
    assert "rest" not in about["classes"] and len(about["database"]["front__s1"]["annotations"]) == 5


def test_a_view_that_lacks_a_class_numbers_the_others_as_every_view_does(world, tmp_path):
    world.edit_manifest(lambda text: "".join(line for line in text.splitlines(True) if "blink,side" not in line))
    tc.export_features(tmp_path / "out", None, world.workspace, views=["side"], device="cpu", fps=1)
    found = json.loads((tmp_path / "out/annotations.json").read_text())["database"]["side__s4"]["annotations"]
    assert {one["label"]: one["label_id"] for one in found} == {"left": 1, "right": 2}


def test_a_video_backbone_gives_the_time_steps_of_windows_that_follow_each_other(fresh_world, tmp_path):
    tiny.vjepa2(tmp_path / "video", crop_size=worlds.SIZE, patch_size=14, hidden_size=64)
    fresh_world.extract(backbone=str(tmp_path / "video"), view="side")
    done = tc.export_features(tmp_path / "out", None, fresh_world.workspace, views=["side"], device="cpu")
    features = np.load(tmp_path / "out/side__s4.npy")
    assert features.shape == (37, 64) and 0 < done.frames_encoded < 80
    steps = tc.open_cache(fresh_world.cache).pooled("side/s4.mp4", [32, 36, 40, 44])[:, 1]
    np.testing.assert_array_equal(features[8:12], steps.repeat(2, 0))


@pytest.mark.parametrize("rate", [2, 7.5, 12, 25, 30000 / 1001])
def test_feature_n_is_the_frame_nearest_to_n_over_fps(rate):
    times = np.rint(np.arange(500) * 1e6 / rate).astype(np.int64)
    frames = _even_frames(times, 7.5)
    assert np.abs(times[frames] / 1e6 - np.arange(len(frames)) / 7.5).max() <= 0.5 / rate + 0.0011
    assert 0 <= 500 / rate - (len(frames) - 1) / 7.5 <= 1 / 7.5 + 0.5 / rate
