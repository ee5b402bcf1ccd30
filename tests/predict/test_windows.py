"""Windows and segments, against frame-by-frame loops."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tmask_cache import PredictSettings, UserError
from tmask_cache.predict.segments import find_segments, over_time
from tmask_cache.predict.windows import edge_seconds, plan_windows
from tmask_cache.settings import Sampling


def times(count, fps=30):
    return np.rint(np.arange(count) * 1e6 / fps).astype(np.int64)


def test_windows_slide_along_the_training_grid_and_the_last_ends_with_it():
    slides = plan_windows(times(41), Sampling(frames=4), 0.5, PredictSettings(stride=3))
    assert slides.frames().tolist() == [[0, 4, 8, 12], [12, 16, 20, 24], [24, 28, 32, 36], [28, 32, 36, 40]]


@pytest.mark.parametrize(
    ("settings", "frames"), [({"stride": 4}, 60), ({"window_seconds": 4}, 120), ({"window_seconds": 0.2}, 6)]
)
def test_a_spread_window_lasts_as_long_as_a_training_clip_unless_told(settings, frames):
    windows = plan_windows(times(3000), Sampling(sampling="spread"), 2.0, PredictSettings(**settings)).frames()
    assert np.abs(windows - windows[:, :1] - np.linspace(0, frames - 1, 16)).max() < 1.5
    assert (windows[0, 0], windows[-1, -1]) == (0, 2999)


@pytest.mark.parametrize(
    ("count", "settings", "whole"),
    [(119, {}, True), (121, {}, False), (119, {"stride": 1}, False), (900, {"whole": True}, True), (1, {}, True)],
)
def test_a_video_shorter_than_two_training_clips_is_one_clip(count, settings, whole):
    assert plan_windows(times(count), Sampling(), 2.0, PredictSettings(**settings)).whole == whole


@pytest.mark.parametrize(
    ("clip_seconds", "settings", "cause"),
    [
        (2, {"stride": 17}, "Give 1 to 16"),
        (2, {"window_seconds": 1e-9}, "two frames of this video"),
        (2, {"whole": True, "stride": 1}, "do not apply"),
        (None, {}, "Give --window-seconds"),
    ],
)
def test_impossible_windows_are_refused(clip_seconds, settings, cause):
    with pytest.raises(UserError, match=cause):
        plan_windows(times(300), Sampling(sampling="spread"), clip_seconds, PredictSettings(**settings))


@given(
    gaps=st.lists(st.integers(20_000, 90_000), max_size=120),
    sampling=st.sampled_from(["window", "spread"]),
    frames=st.integers(2, 9),
    stride=st.integers(1, 9),
    seconds=st.floats(0.2, 3),
    seed=st.integers(0, 99),
)
def test_each_frame_gets_the_mean_logits_of_the_windows_that_cover_it(gaps, sampling, frames, stride, seconds, seed):
    microseconds = np.cumsum([0, *gaps])
    settings = PredictSettings(stride=min(stride, frames))
    slides = plan_windows(microseconds, Sampling(sampling=sampling, frames=frames), seconds, settings)
    logits = np.random.default_rng(seed).normal(size=(1 if slides.whole else len(slides.starts), 3)).astype(np.float32)
    segments = find_segments(over_time(slides, logits, [], edge_seconds(microseconds)), "abc")

    chances = []
    for frame in range(len(microseconds)):
        distance = np.abs(slides.pool - frame)
        nearest = slides.pool[distance.argmin()]
        # Of a sampled frame's repeats, the first serves that frame and those before it, and the last those after.
        position = np.flatnonzero(slides.pool == nearest)[-1 if frame > nearest else 0]
        covering = [True] if slides.whole else [start <= position < start + frames for start in slides.starts]
        odds = np.exp(logits[covering].mean(0))
        chances.append(odds / odds.sum())
    expected = [(label, len(list(run))) for label, run in itertools.groupby("abc"[row.argmax()] for row in chances)]
    assert [(s.label, s.end_frame - s.start_frame) for s in segments] == expected
    for segment in segments:
        best = np.max(chances[segment.start_frame : segment.end_frame], axis=1)
        assert segment.confidence == pytest.approx(best.mean(), abs=1e-5)
        assert segment.start == microseconds[segment.start_frame] / 1e6
    assert [s.end for s in segments[:-1]] == [s.start for s in segments[1:]]
    assert segments[-1].end == pytest.approx((sum(gaps) + gaps[-1] if gaps else 33_333) / 1e6)
