import av
import numpy as np
import pytest

import tmask_cache as tc
from tests.extract.studies import extract_with_the_whole_range, image_study, thermal_levels
from tmask_cache.report.strips import load_strips
from tmask_cache.runs.predictions import vectors
from tmask_cache.workspace import Workspace


@pytest.fixture
def thermal(tmp_path, backbone):
    return image_study(tmp_path, backbone, thermal_levels, ("front", "side"))


def predict(run, video, overlay=None, **settings):
    return tc.predict_video(run.folder, video, tc.PredictSettings(**settings), overlay=overlay, device="cpu")


def scored(run, name):
    table = tc.load_run(run).predictions()
    return vectors(table, "logits")[[table["video"].to_pylist().index(name)]]


def test_predictions_overlays_and_strips_use_the_range_of_the_cache(thermal, tmp_path):
    thermal.extract(view="front")
    run, video = thermal.train(probe="attn", tau=0.0001), thermal.data / "side-test-left"
    thermal.extract()
    tc.evaluate_run(run)
    with pytest.raises(tc.UserError, match="states no frame rate"):
        predict(run, video)
    with pytest.raises(tc.UserError, match="--view one of: front, side"):
        predict(run, video, video_fps=30)
    for view in ("side", "new"):
        found = predict(run, video, tmp_path / f"{view}.mp4", video_fps=30, view=view)
        np.testing.assert_allclose(found.logits, scored(run, video.name), atol=1e-4)
    with av.open(str(found.overlay)) as container:
        first = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert first[[40, 250], 190, 0].tolist() == pytest.approx([21, 234], abs=4)
    tc.build_report(thermal.workspace)
    (strip,) = (one for one in load_strips(Workspace(thermal.workspace), tc.load_run(run)) if one.view == "side")
    assert np.median(strip.pixels) == 21
    assert predict(run, video, video_fps=4, view="side").segments[-1].end == 2


def test_a_released_run_keeps_the_whole_range(thermal, monkeypatch):
    extract_with_the_whole_range(thermal, monkeypatch)
    run = thermal.train(probe="linear")
    expected = scored(run, "front-test-left")
    thermal.extract()
    np.testing.assert_allclose(predict(run, thermal.data / "front-test-left", video_fps=30).logits, expected, atol=1e-4)
