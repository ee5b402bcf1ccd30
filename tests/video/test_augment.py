import re
import shlex

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tmask_cache as tc
from tests.worlds import PARTS, SIZE, write_video
from tmask_cache.data.clips import CachedClips
from tmask_cache.manifest.sampling import variant_numbers
from tmask_cache.video.augment import variant_pixels
from tmask_cache.video.pixels import Picture, Resizer
from tmask_cache.workspace import Workspace

SPANS = np.arange(200), np.arange(200) * 3, np.arange(200) * 3 + 90


def ramps():
    """Red grows to the right, green downwards, and blue is even: crop, mirroring and brightness can be read off."""
    x, y = np.meshgrid(*[np.linspace(0, 180, 224)] * 2)
    return np.stack([x, y, np.full_like(x, 150)], axis=2).round().astype(np.uint8)


def read_off(variant):
    """The gain, then the source's shares at the left, right, top and bottom edges."""
    pixels = variant_pixels(Picture(av.VideoFrame.from_ndarray(ramps(), "rgb24")), int(variant), Resizer(SIZE, "crop"))
    gain = pixels[..., 2].mean() / 150
    edges = pixels[:, 0, 0], pixels[:, -1, 0], pixels[0, :, 1], pixels[-1, :, 1]
    return gain, *(edge.mean() / gain / 180 for edge in edges)


def variant_tokens(world, count, flip=False):
    """The training clips' tokens, [1 + count, positions, patches, dim]."""
    data = CachedClips(Workspace(world.workspace), tc.DataSettings())
    clips = data.augmented(count, flip)
    tokens = []
    for number in range(count + 1):
        names = variant_numbers(clips.videos, clips.starts, clips.ends, number, flip) * (number > 0)
        pools = zip(clips.table["video"].to_pylist(), np.split(clips.pools.frames, clips.pools.firsts[1:]), strict=True)
        tokens.append(np.concatenate([data.cache.tokens(*clip, int(n)) for clip, n in zip(pools, names, strict=True)]))
    return np.stack(tokens)


@pytest.mark.parametrize("flip", [False, True])
def test_crop_and_brightness_fill_their_ranges_and_nothing_is_mirrored_unasked(flip):
    gain, left, right, top, bottom = np.array([read_off(variant) for variant in variant_numbers(*SPANS, 1, flip)]).T
    assert (gain.min(), gain.max()) == pytest.approx((0.7, 1.3), abs=0.03)
    assert ((bottom - top).min(), (bottom - top).max()) == pytest.approx((0.7, 1.0), abs=0.04)
    np.testing.assert_allclose(np.abs(right - left), bottom - top, atol=0.03)
    assert (right < left).mean() == (pytest.approx(0.5, abs=0.1) if flip else 0)
    assert abs(np.corrcoef(gain, bottom - top)[0, 1]) < 0.2


@given(st.integers(0, 2**62), st.integers(0, 10**6), st.integers(1, 10**3), st.booleans())
def test_a_variant_depends_on_its_clip_and_number_alone(video, start, length, flip):
    alone = [np.array([value]) for value in (video, start, start + length)]
    among = [np.append(others, column) for others, column in zip(SPANS, alone, strict=True)]
    names = [variant_numbers(*alone, number, flip)[0] for number in (1, 2, 3)]
    assert names == [variant_numbers(*among, number, flip)[-1] for number in (1, 2, 3)]
    assert len({0, *names}) == 4


def test_every_frame_of_a_clip_gets_the_same_crop_and_brightness(fresh_world):
    for subject, grey in (("s0", 0), ("s4", 30)):
        write_video(fresh_world.data / f"front/{subject}.mp4", [ramps() + grey] * 40)
    rows = ["video,label,part,start_frame,end_frame", "front/s0.mp4,a,train,0,20", "front/s0.mp4,b,train,20,40"]
    fresh_world.edit_manifest(lambda _: "\n".join([*rows, "front/s4.mp4,a,test,0,20"]))
    fresh_world.extract(augment=2, sampling="spread")
    tokens = variant_tokens(fresh_world, 2).reshape(3, 2, 4, -1)
    within = np.abs(tokens - tokens[:, :, :1]).mean(-1).max()
    assert np.abs(tokens[1:] - tokens[0]).mean(-1).min() > 5 * within
    assert np.abs(tokens[1:, 0] - tokens[1:, 1]).mean(-1).min() > 5 * within
    assert np.abs(tokens[1] - tokens[2]).mean(-1).min() > 5 * within


def test_only_training_clips_get_variants_and_nothing_is_encoded_twice(world):
    cache = tc.open_cache(world.cache)
    training = sum(len(cache.frames(f"front/{subject}.mp4")) for subject, part in PARTS.items() if part == "train")
    assert world.extract(augment=2, part=["val", "test"]).frames_encoded == 0
    assert world.extract(augment=2).frames_encoded == 2 * training
    assert world.extract(augment=2).frames_encoded == 0
    assert world.extract(augment=3).frames_encoded == training


def test_variants_are_the_same_in_another_workspace_whatever_the_order(world, tmp_path):
    other = world.copy(tmp_path / "other").without_caches()
    for count in (1, 2):
        world.extract(augment=count)
    other.extract(augment=2)
    np.testing.assert_allclose(variant_tokens(world, 2), variant_tokens(other, 2), atol=0.03)


@pytest.mark.parametrize("flip", [[], ["--flip"]])
def test_missing_variants_give_a_command_that_makes_them(world, flip):
    world.extract(augment=1)
    train = ["train-probe", "--probe", "linear", "--epochs", 2, "--augment", 2, *flip]
    refused = world.cli(*train)
    assert refused.exit_code == 1
    world.json(*shlex.split(re.search("`tmask-cache (extract .*)`", refused.stderr)[1]), "--device", "cpu")
    assert world.json(*train)["settings"]["flip"] == bool(flip)


@pytest.mark.parametrize("probe", ["linear", "attn"])
def test_variants_change_training_only_when_asked_for(world, tmp_path, probe):
    other = world.copy(tmp_path / "other")
    world.extract(augment=1)
    runs = other.train(probe=probe), world.train(probe=probe), world.train(probe=probe, augment=1)
    without, unasked, asked = ((run.folder / "weights.safetensors").read_bytes() for run in runs)
    assert without == unasked != asked
