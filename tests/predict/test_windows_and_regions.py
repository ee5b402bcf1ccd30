"""`predict` with a video backbone and with a cropped camera. The oracles are `evaluate` and `load_model`."""

import av
import numpy as np
import pytest

import tmask_cache as tc
from tests import worlds
from tests.backbones import tiny
from tests.predict.test_job import film, predict
from tmask_cache.backbones.forward import Forward
from tmask_cache.predict.embedding import WINDOWS_AT_ONCE
from tmask_cache.runs.predictions import vectors


@pytest.fixture(scope="module")
def video_model(tmp_path_factory):
    tiny.vjepa2(folder := tmp_path_factory.mktemp("models") / "video", patch_size=14, hidden_size=64)
    return str(folder)


def scored(run, name):
    table = run.predictions()
    return vectors(table, "logits")[table["video"].to_pylist().index(name)]


@pytest.mark.parametrize(("sampling", "probe"), [("window", "step"), ("spread", "linear")])
def test_a_video_backbone_encodes_each_window_whole(fresh_world, video_model, tmp_path, monkeypatch, sampling, probe):
    world = fresh_world
    clip, long = film(world.data / "clip.mp4", 30), film(tmp_path / "long.mp4", 120)
    world.edit_manifest(lambda text: text + "clip.mp4,right,front,s9,test,,,e\n")
    world.extract(backbone=video_model, sampling=sampling)
    run = world.train(probe=probe, epochs=1)
    np.testing.assert_allclose(predict(run, clip).logits, [scored(run, "clip.mp4")], atol=1e-4)

    batches, forward = [], Forward.__call__
    monkeypatch.setattr(Forward, "__call__", lambda self, images: batches.append(len(images)) or forward(self, images))
    found = predict(run, long, overlay=tmp_path / "overlay.mp4")
    assert set(batches) == {WINDOWS_AT_ONCE["cpu"]}, "a batch is not padded past what is ever given"
    assert (found.segments[0].start_frame, found.segments[-1].end_frame) == (0, 120)
    if sampling == "window":
        with av.open(long) as video:
            frames = np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])
        windows = frames[found.spans[:, :1] + 4 * np.arange(4)]
        np.testing.assert_allclose(found.logits, tc.load_model(run)(windows), atol=5e-3)


def test_a_video_is_cropped_as_its_camera_was(fresh_world, tmp_path):
    world = fresh_world
    for view in ("front", "side"):
        film(world.data / f"{view}.mp4", 30)
        world.edit_manifest(lambda text, view=view: text + f"{view}.mp4,right,{view},s9,test,,,e\n")
    world.extract(image_size=worlds.SIZE // 2, region="front=0.5,0.25,0.5,0.5")
    run = world.train(probe="attn", epochs=1)
    world.without_caches()
    assert not np.allclose(scored(run, "front.mp4"), scored(run, "side.mp4"), atol=1e-3)
    for view, like in ((None, "front"), ("side", "side"), ("new", "side")):
        found = predict(run, world.data / "front.mp4", view=view, overlay=tmp_path / "overlay.mp4")
        np.testing.assert_allclose(found.logits, [scored(run, f"{like}.mp4")], atol=2e-5)
