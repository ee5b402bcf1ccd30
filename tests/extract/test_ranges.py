import shutil

import numpy as np
import pytest

import tmask_cache as tc
from tests.cache.contents import contents
from tests.extract.studies import extract_with_the_whole_range, image_study, moving_square, thermal_levels, write_images
from tmask_cache.runs.current import Present
from tmask_cache.workspace import Workspace

RANGES = {"front": [7870, 8230], "side": [900, 2100]}


@pytest.fixture
def thermal(tmp_path, backbone):
    return image_study(tmp_path / "thermal", backbone, thermal_levels, ("front", "side"))


def recorded(cache):
    return tc.open_cache(cache).identity.grey_ranges


def test_the_tokens_are_those_of_the_stretched_8_bit_pictures(thermal, tmp_path, backbone):
    plain = image_study(tmp_path / "plain", backbone, lambda part, view: {"background": 21, "square": 234})
    deep, shallow = (tc.open_cache(world.extract().cache) for world in (thermal, plain))
    frames = deep.frames("front-train-left")
    np.testing.assert_array_equal(deep.pooled("front-train-left", frames), shallow.pooled("front-train-left", frames))
    assert (deep.identity.grey_ranges, shallow.identity.grey_ranges) == (RANGES, {})


def test_neither_the_order_of_extraction_nor_test_clips_change_a_range(thermal):
    thermal.extract(view="front", part="test")
    assert recorded(thermal.cache) == {"front": RANGES["front"]}
    thermal.extract(view="side"), thermal.extract()
    stepwise = contents(thermal.cache)
    assert contents(thermal.without_caches().extract().cache) == stepwise


def test_a_range_is_kept_when_clips_are_added_and_goes_to_other_caches(thermal):
    thermal.extract()
    for name in "abc":
        write_images(thermal.data / name, moving_square("left", 100, 3000 + ord(name), np.uint16))
    thermal.edit_manifest(lambda text: text + "".join(f"{name},left,train,front\n" for name in "abc"))
    assert thermal.extract().frames_encoded == 12
    assert recorded(thermal.extract(storage="float16").cache) == RANGES


def test_a_range_is_measured_again_once_its_clips_are_a_training_views_test_clips(thermal):
    thermal.extract()
    write_images(thermal.data / "a", moving_square("left", 1000, 1500, np.uint16))
    thermal.edit_manifest(lambda text: text + "a,left,train,side\n")
    thermal.extract(part="train")
    assert recorded(thermal.cache)["side"] == [950, 1550]
    assert not len(tc.open_cache(thermal.cache).frames("side-test-left"))


def test_a_range_is_measured_again_when_all_its_videos_are_replaced(thermal, backbone):
    thermal.extract()
    image_study(thermal.root, backbone, lambda *_: {"background": 100, "square": 300, "dtype": np.uint16})
    assert recorded(thermal.extract().cache)["front"] == [80, 320]


def test_test_clips_do_not_stand_in_for_missing_training_clips(thermal):
    for folder in thermal.data.glob("front-train-*"):
        shutil.rmtree(folder)
    with pytest.raises(tc.UserError, match="measured on its training clips"):
        thermal.extract(part="test")


def test_released_tokens_serve_until_an_extraction_and_are_then_all_set_aside(thermal, monkeypatch):
    extract_with_the_whole_range(thermal, monkeypatch)
    old = thermal.train(probe="linear")
    assert old.cache_identity["grey_ranges"] is None
    thermal.extract(view="front")
    assert "training or validation clips have changed" in Present(Workspace(thermal.workspace)).outdated(old)
    new = thermal.train(probe="linear")
    assert (new.name != old.name, new.test.skipped_views) == (True, ["side"])


def test_released_tokens_of_missing_files_are_neither_mixed_nor_lost(thermal, monkeypatch):
    extract_with_the_whole_range(thermal, monkeypatch)
    before = tc.open_cache(thermal.cache).videos["side-test-left"].id
    shutil.rmtree(thermal.data / "side-test-left")
    with pytest.raises(tc.UserError, match="side-test-left cannot follow"):
        thermal.extract(view="front")
    assert tc.open_cache(thermal.cache).videos["side-test-left"].id == before
