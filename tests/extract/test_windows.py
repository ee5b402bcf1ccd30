"""Caches of a video backbone. The oracle is transformers, on PyAV's frames."""

import av
import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tmask_cache as tc
from tests.backbones import tiny
from tests.cache.contents import contents, leftovers
from tests.worlds import SIZE
from tmask_cache.cache import layout
from tmask_cache.commands.report_strips import make_strips
from tmask_cache.data.batches import Needs, clip_source
from tmask_cache.data.clips import CachedClips
from tmask_cache.manifest.sampling import Pools
from tmask_cache.manifest.store import load_manifest
from tmask_cache.report.strips import load_strips
from tmask_cache.system.memory import Budget
from tmask_cache.workspace import Workspace


@pytest.fixture(scope="module")
def video_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "video"
    return str(folder), tiny.vjepa2(folder, crop_size=SIZE, patch_size=14, hidden_size=64)


@pytest.fixture
def extract(fresh_world, video_model, monkeypatch):
    monkeypatch.setattr(layout, "_MOST_SHARD_ROWS", 51)  # No multiple of a window's steps.
    return lambda **settings: fresh_world.extract(**{"backbone": video_model[0]} | settings)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5), st.sampled_from([4, 6, 16]))
def test_a_clip_keeps_its_test_windows_and_every_frame(rooms, window):
    sizes = np.array(rooms) + window
    pools = Pools(window, np.arange(sizes.sum()), sizes, np.zeros(len(sizes), bool))
    steps = pools.by_window(2)
    tested = steps.sources[steps.test_windows()[..., None] + np.arange(window // 2)].reshape(len(sizes), 3, window)
    assert np.array_equal(tested, pools.test_windows()[..., None] + np.arange(window))
    assert np.array_equal(np.unique(steps.sources), pools.frames)
    assert (steps.sizes * 2 <= sizes + 2 * window).all()


@pytest.mark.parametrize("sampling", ["window", "spread"])
@torch.no_grad()
def test_each_window_has_its_own_tokens_in_training_and_in_the_dataset(fresh_world, extract, video_model, sampling):
    done = extract(sampling=sampling, storage="float16")
    assert done.frames_encoded == done.frames_needed == fresh_world.json("verify")["frames"]
    data = CachedClips(Workspace(fresh_world.workspace), tc.DataSettings())
    clips, cpu = data.train.clips, torch.device("cpu")
    with av.open(fresh_world.data / "front/s0.mp4") as video:
        frames = torch.stack([torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in video.decode(video=0)])

    def expected(numbers):
        return video_model[1].get_vision_features(tiny.normalised(frames[numbers])[None]).view(2, 16, 64)

    # The first clip is frames 0 to 30, and the grid takes every fourth.
    windows = [[0, 4, 8, 12], [8, 12, 16, 20], [16, 20, 24, 28]] if sampling == "window" else [[0, 10, 19, 29]] * 3
    oracles = [expected(window) for window in windows]
    for name, oracle in zip(("first", "middle", "last"), oracles, strict=True):
        assert tiny.error(tc.ClipDataset(workspace=fresh_world.workspace, window=name)[0][0], oracle) < 0.002
    drawn = [tc.ClipDataset(workspace=fresh_world.workspace)[0][0]]
    source = clip_source(data.cache, clips, Needs(patches=True), torch.float32, cpu, Budget.measure(cpu, None))
    for epoch in range(6):
        some = source.epoch(0, epoch)
        drawn += [batch.tokens[0].clone() for batch in source.load([some[some.clips == 0]])]
    assert all(min(tiny.error(tokens, oracle) for oracle in oracles) < 0.002 for tokens in drawn)


def test_parts_layers_pixels_and_an_image_backbone_beside_it_change_nothing(fresh_world, extract, video_model):
    asked = {"augment": 1, "flip": True}
    expected = [contents(extract(layer=layer, **asked).cache) for layer in (3, 1)]
    fresh_world.without_caches()
    extract(backbone="pixels", part="train", **asked)
    extract(layer=1, part="test", view="side")
    done = extract(layer=(3, 1), **asked)
    assert [contents(cache) for cache in done.caches] == expected and not leftovers(done.cache)
    fresh_world.without_caches()
    both = extract(backbone=(fresh_world.backbone, video_model[0]), **asked)
    assert contents(both.caches[1]) == expected[0] and both.frames_encoded == both.frames_needed
    assert extract(**asked).frames_needed == 0


def test_a_worker_gives_the_same_cache(fresh_world, extract):
    expected = contents(extract(view="side").cache)
    fresh_world.without_caches()
    done = extract(view="side", compute=tc.Cluster(devices="cpu,cpu"))
    assert contents(done.cache) == expected and done.frames_encoded == done.frames_needed


def test_a_video_that_is_gone_costs_no_other_its_windows(fresh_world, extract):
    extract(part="test", sampling="spread")
    (fresh_world.data / "side/s4.mp4").unlink()
    with pytest.raises(tc.UserError, match=r"1 videos or clips(.|\n)*s4\.mp4 is missing"):
        extract(part="test", sampling="window")
    (ready,) = [cache["ready"] for cache in fresh_world.json("info")["caches"]]
    assert ready["--sampling window --frames 4 --fps 7.5"] == {"front": {"test": 12}, "side": {"test": 7}}


@pytest.mark.parametrize("frames", [2, 5, 104])
def test_a_window_that_the_backbone_cannot_take_is_refused(fresh_world, extract, frames):
    with pytest.raises(tc.UserError, match="a multiple of 2 from 4 to 102"):
        extract(frames=frames)
    assert not (fresh_world.workspace / "caches").exists()


def test_stage_two_works_on_time_steps(fresh_world, extract, tmp_path):
    world, cache = fresh_world, tc.open_cache(extract(augment=1).cache)
    assert world.json("fit-threshold")["tau"] > 0
    masks = {"linear": "none", "attn": "random", "self-attn": "topk", "tempo": "tmask", "flow": "tmask"}
    for probe, mask in masks.items():
        assert world.train(probe=probe, mask=mask, epochs=1).status == "done"
    run = world.train(probe="step", augment=1, epochs=1)
    assert world.json("evaluate", run.name)["test"] == run.test.model_dump(mode="json")
    workspace = Workspace(world.workspace)
    make_strips(workspace, load_manifest(workspace), run)
    assert [len(strip.frames) for strip in load_strips(workspace, run)] == [2, 2]

    world.json("export", "tokens", "--out", tmp_path / "t.h5", "--part", "train", "--video", "front/s0.mp4")
    with h5py.File(tmp_path / "t.h5") as file:
        assert (file["frame"][:4].tolist(), file["step"][:4].tolist()) == ([0, 8, 8, 16], [0, 1, 0, 1])
        assert np.array_equal(file["tokens"][2:4], cache.tokens("front/s0.mp4", [8, 12, 16, 20]))
        assert len(file["tokens"]) == 2 * (5 * 3 + 1)
    with pytest.raises(tc.UserError, match="no window of the frames"):
        cache.tokens("front/s0.mp4", [0, 4])
