"""`evaluate --untrimmed`, and its part of the report."""

import numpy as np
import pytest

import tmask_cache as tc
from tests import worlds
from tests.predict.test_job import predict
from tmask_cache.runs.untrimmed import read_untrimmed


def test_whole_test_videos_are_scored_as_predict_labels_them_and_reach_the_report(world):
    run = world.train(epochs=5, probe="tempo")
    scores = world.json("evaluate", run.name, "--untrimmed", "--view", "side")["untrimmed"]["side"]
    truth = np.repeat(worlds.LABELS * 2, worlds.CLIP_LENGTHS)
    segments = (predict(run, world.data / "side" / f"{name}.mp4").segments for name in ("s4", "s5"))
    right = [[s.label for s in some for _ in range(s.start_frame, s.end_frame)] == truth for some in segments]
    assert (scores["frame_accuracy"], scores["frames"]) == (pytest.approx(100 * np.mean(right)), 2 * 148)

    assert "F1@50" in world.cli("evaluate", run.name, "--untrimmed", "--view", "front").stdout
    kept = read_untrimmed(run)
    assert world.json("evaluate", run.name, "--untrimmed", "--min-confidence", 1)["untrimmed"]["side"]["f1_10"] == 0
    assert set(kept.views) == {"front", "side"} and read_untrimmed(run) == kept
    page = tc.build_report(world.workspace).page.read_text()
    assert "Truth above prediction" in page and f"{scores['frame_accuracy']:.1f}" in page
    assert read_untrimmed(run.model_copy(update={"test_data": "other clips"})) is None


@pytest.mark.parametrize(("background", "frames"), [(None, 118), ("idle", 148)])
def test_gaps_count_only_as_a_background_class_and_training_clips_never(fresh_world, background, frames):
    rows = fresh_world.csv.read_text().splitlines()
    rows = [row.replace(",test,0,30,", ",train,0,30,") if row.startswith("front/s5") else row for row in rows]
    rows = [
        ",".join(row.split(",")[:3] + row.split(",")[4:-1])
        for row in rows
        if ",60,90," not in row and "side" not in row
    ]
    fresh_world.csv.write_text("\n".join(rows))
    tc.import_csv(fresh_world.csv, fresh_world.workspace, replace=True, background=background)
    fresh_world.extract()
    whole, mixed = tc.evaluate_untrimmed(fresh_world.train(epochs=1, probe="linear")).videos
    assert sum(span.end - span.start for span in whole.truth) == frames
    assert (
        mixed.truth[0].start == 30 and sum(span.end - span.start for span in mixed.truth if span.label != "idle") == 88
    )
