"""Regions and the preview. The oracles are NumPy's slices of PyAV's frames, and videos that were cropped beforehand."""

import shutil

import av
import numpy as np
import pytest
from PIL import Image

import tmask_cache as tc
from tests.cache.contents import contents
from tmask_cache.commands.report_strips import make_strips
from tmask_cache.extract import target
from tmask_cache.manifest.store import load_manifest
from tmask_cache.predict.model import Card
from tmask_cache.report.methods import gather
from tmask_cache.report.strips import load_strips
from tmask_cache.video.pixels import Orientation, Picture, Resizer
from tmask_cache.workspace import Workspace

QUARTER = "side=0.5,0.25,0.5,0.5"


def frames_of(path):
    with av.open(path) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


def picture(pixels, **how):
    return Picture(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24"), **how)


@pytest.mark.parametrize("fit", ["squash", "crop", "pad"])
def test_a_region_is_of_the_displayed_frame_and_nothing_outside_it_shows(fit):
    stored = np.random.default_rng(0).integers(256, size=(40, 80, 3), dtype=np.uint8)
    turned = picture(stored, orientation=Orientation(True, True), region=(0.25, 0.1, 0.5, 0.6))
    cut = picture(np.rot90(stored, -1)[8:56, 10:30])
    for window in (None, (0.1, 0.2, 0.9, 1.0)):
        assert np.array_equal(Resizer(28, fit)(turned, window), Resizer(28, fit)(cut, window))


def test_one_camera_is_cropped_even_where_another_has_the_same_footage(fresh_world):
    world = fresh_world
    shutil.copy(world.data / "front/s4.mp4", world.data / "side/s4.mp4")
    cache = tc.open_cache(world.extract(backbone="pixels", image_size=28, region=QUARTER, part="test").cache)
    numbers = cache.frames("side/s4.mp4")
    whole = frames_of(world.data / "side/s4.mp4")[numbers]
    assert np.array_equal(cache.pixels("side/s4.mp4", numbers), whole[:, 14:42, 28:])
    halved = whole.reshape(-1, 28, 2, 28, 2, 3).mean((2, 4))
    assert np.abs(cache.pixels("front/s4.mp4", numbers) - halved).mean() < 5


def test_it_is_part_of_the_identity_and_pixels_follow_it(world):
    plain = world.cache
    assert world.extract(region="side=0,0,1,1").cache == plain
    cropped = world.extract(region={"side": (0.5, 0.25, 0.5, 0.5)}).cache
    assert world.json("extract", "--region", "side = .5, .25, .50, .5")["caches"] == [str(cropped)] != [str(plain)]
    runs = [world.train(probe="linear", cache=cache.name) for cache in (plain, cropped)]
    assert runs[0].test_data == runs[1].test_data and runs[0].training_data == runs[1].training_data
    logits = [np.stack(run.predictions()["logits"].to_numpy()) for run in runs]
    in_side = np.array(runs[0].predictions()["view"].to_pylist()) == "side"
    assert np.array_equal((logits[0] != logits[1]).any(1), in_side)

    assert {method.facts["regions"] for method in gather(runs)} == {f"region {QUARTER}", "whole frames"}

    expected = contents(cropped)
    world.without_caches().extract(backbone="pixels", region="side=0,0,0.5,0.5")
    assert contents(world.extract(region=QUARTER).cache) == expected
    world.without_caches().extract(backbone="pixels", region=QUARTER)
    shutil.rmtree(world.data / "side")
    assert contents(world.extract().cache) == expected


def test_the_report_s_strips_show_the_region(fresh_world):
    world, workspace = fresh_world, Workspace(fresh_world.workspace)
    world.extract(image_size=28, region=QUARTER)
    make_strips(workspace, load_manifest(workspace), run := world.train(probe="attn", epochs=1))
    _, strip = load_strips(workspace, run)
    assert np.array_equal(strip.pixels, frames_of(world.data / strip.video)[strip.frames, 14:42, 28:])


def test_a_model_crops_new_frames_as_its_camera_s_were(fresh_world, tmp_path):
    world = fresh_world
    world.extract(image_size=28, sampling="spread", region="front=0.5,0.25,0.5,0.5")
    file = tc.export_model(run := world.train(probe="attn", epochs=1), tmp_path / "m.safetensors").file
    scored = next(row for row in run.predictions().to_pylist() if row["video"] == "front/s4.mp4")
    frames = frames_of(world.data / "front/s4.mp4")[None, [0, 10, 19, 29]]
    np.testing.assert_allclose(tc.load_model(file)(frames)[0], scored["logits"], atol=2e-3)
    assert tc.load_model(run, view="side").region is tc.load_model(run, view="new").region is None
    with pytest.raises(tc.UserError, match=r"no view 'frnt'.*front, side"):
        tc.load_model(file, view="frnt")
    with pytest.raises(tc.UserError, match="cropped differently"):
        Card.of(run).model_copy(update={"train_views": ["front", "side"]}).region(None)


def test_a_video_that_moves_to_another_view_is_cropped_anew(fresh_world):
    world = fresh_world
    world.extract(region=QUARTER)
    world.edit_manifest(lambda text: text.replace(",side,s5,", ",other,s5,"))
    assert world.train(probe="linear").test.skipped_views == ["other"]
    cache = tc.open_cache(world.extract().cache)
    assert cache.videos["side/s5.mp4"].region is None and len(cache.frames("side/s5.mp4"))


@pytest.mark.parametrize(
    ("regions", "message"),
    [
        (["side"], "VIEW=x,y,w,h"),
        (["0,0,1,1"], "VIEW=x,y,w,h"),
        (["side=0,0,1"], "VIEW=x,y,w,h"),
        (["side=10,10,200,200"], "fractions from 0 to 1"),
        (["side=0.6,0,0.5,1"], "fractions from 0 to 1"),
        (["side=0,0,0,nan"], "fractions from 0 to 1"),
        (["rear=0,0,1,1"], "no view 'rear'"),
        ([QUARTER, "all=0,0,1,0.5"], "two regions"),
    ],
)
def test_a_bad_region_is_refused_before_any_work(fresh_world, regions, message):
    result = fresh_world.cli("extract", *(word for region in regions for word in ("--region", region)))
    assert result.exit_code == 1 and message in result.stderr
    assert not (fresh_world.workspace / "caches").exists()


def test_one_name_cannot_have_two_regions(fresh_world):
    fresh_world.edit_manifest(lambda text: text.replace("side/s4.mp4", "front/s4.mp4"))
    with pytest.raises(tc.UserError, match="both front and side"):
        fresh_world.extract(backbone="pixels", region=QUARTER)


def test_the_preview_shows_the_model_s_input_without_a_model_or_a_cache(fresh_world, monkeypatch, tmp_path):
    from matplotlib.axes import Axes

    monkeypatch.delattr(target, "load_backbone")
    drawn, imshow = [], Axes.imshow
    monkeypatch.setattr(Axes, "imshow", lambda self, image, **how: (drawn.append(image), imshow(self, image, **how)))
    done = fresh_world.json("extract", "--preview", "--image-size", 28, "--region", QUARTER)
    assert done["views"] == ["front", "side"] and Image.open(done["preview"]).format == "PNG"
    middle = frames_of(fresh_world.data / "side/s4.mp4")[15]
    assert np.array_equal(drawn[5], middle) and np.array_equal(drawn[6], middle[14:42, 28:])
    assert not (fresh_world.workspace / "caches").exists()

    Image.new("RGB", (2, 2)).save(tmp_path / "mine.png")
    assert "did not write it" in fresh_world.cli("extract", "--preview", tmp_path / "mine.png").stderr
    assert fresh_world.cli("extract", tmp_path / "mine.png").exit_code == 2
    assert fresh_world.cli("extract", "--preview", "--dry-run").exit_code == 2
