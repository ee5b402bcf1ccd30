from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tmask_cache as tc
from tmask_cache.cache.videos import Video
from tmask_cache.extract.plan import plan_frames
from tmask_cache.manifest.clips import SCHEMA
from tmask_cache.manifest.sampling import Pools, on_grid, sample_clips
from tmask_cache.manifest.store import load_manifest
from tmask_cache.settings import Sampling
from tmask_cache.workspace import Workspace

DRIVEACT = Path(__file__).parents[3] / "shared/data/driveact"


def times(frames, fps=30, unit=1):
    return (np.rint(np.arange(frames) / fps * 1e6 / unit) * unit).astype(np.int64)


def clips(*rows):
    common = {"video": "a", "label": "x", "view": "v", "task": "t", "split": 0, "part": "test"}
    return pa.Table.from_pylist([common | row for row in rows], SCHEMA)


def span(start, end, **more):
    return {"start_frame": start, "end_frame": end, **more}


@pytest.mark.parametrize("unit", [1, 1000])
def test_windows_lie_on_a_grid_fixed_to_the_video(unit):
    _, pools = sample_clips(clips(span(10, 100)), {"a": times(200, unit=unit)}, Sampling())
    assert pools.frames.tolist() == list(range(12, 100, 4))
    assert pools.frames[pools.test_windows()].tolist() == [[12, 24, 36]]
    assert not pools.short.any()


def test_a_clip_too_short_for_a_window_is_spread():
    _, pools = sample_clips(clips(span(10, 41), span(50, 54)), {"a": times(200)}, Sampling())
    assert pools.frames.tolist() == [*range(10, 41, 2), *[50] * 3, *[51] * 5, *[52] * 5, *[53] * 3]
    assert pools.short.all()


@given(
    st.lists(st.lists(st.integers(5, 400), min_size=1, max_size=30), min_size=1, max_size=3),
    st.sampled_from([2, 7.5, 30]),
)
def test_the_grid_holds_the_frame_nearest_to_each_tick(gaps, fps):
    videos = [np.cumsum([0, *steps]) * 1000 for steps in gaps]
    found = np.split(
        on_grid(np.concatenate(videos), fps, np.array([len(v) for v in videos])),
        np.cumsum([len(v) for v in videos])[:-1],
    )
    for video, chosen in zip(videos, found, strict=True):
        ticks = np.arange(0, video[-1] + (video[-1] - video[-2]) / 2 + 999.9, 1e6 / fps)
        # A frame within a millisecond of being the nearest wins over the next one.
        distances = np.abs(video - (ticks[:, None] - 999.99))
        assert np.flatnonzero(chosen).tolist() == sorted(set(distances.argmin(1).tolist()))


@pytest.mark.parametrize(
    ("seconds", "frames"),
    [((0, 1), (0, 30)), ((0.5, 1.01), (15, 31)), ((0.0334, None), (1, 60)), ((None, 2.05), (0, 60))],
)
def test_seconds_become_frames(seconds, frames):
    rows = clips({"video": "b"}, {"start_seconds": seconds[0], "end_seconds": seconds[1]}, {"video": "c"})
    spans, _ = sample_clips(rows, {"a": times(60, unit=1000), "b": times(7, 5), "c": times(1)}, Sampling())
    assert (spans.starts.tolist(), spans.ends.tolist(), spans.faults) == ([0, frames[0], 0], [7, frames[1], 1], {})


@pytest.mark.parametrize(
    "row", [span(0, 63), span(60, 61), span(70, None), {"end_seconds": 2.2}, {"start_seconds": 1e300}]
)
def test_a_span_outside_its_video_is_a_fault(row):
    spans, _ = sample_clips(clips(span(0, 62), row), {"a": times(60)}, Sampling())
    assert (list(spans.faults), spans.trimmed.tolist()) == ([1], [True, False])


def test_a_long_test_clip_needs_three_windows_and_a_training_clip_all():
    videos = {"a": Video("a", 1 << 60, 0, "", times(3000), b"")}
    assert len(plan_frames(clips(span(0, 3000)), videos, Sampling()).keys) == 48
    both = clips(span(0, 3000), span(0, 2000, part="train"))
    assert plan_frames(both, videos, Sampling()).keys[:, 2].tolist() == [*range(0, 2000, 4), *range(2936, 3000, 4)]


def test_a_copy_of_a_video_is_planned_once():
    videos = {name: Video(name, 1 << 60, 0, "", times(64), b"") for name in "ab"}
    assert len(plan_frames(clips({}, {"video": "b"}), videos, Sampling()).keys) == 16


@pytest.mark.skipif(not DRIVEACT.exists(), reason="Drive&Act's annotations are not here")
def test_driveact_needs_about_21_frames_a_clip(tmp_path):
    tc.import_driveact(DRIVEACT, tmp_path)
    table = load_manifest(Workspace(tmp_path)).select("midlevel", 0)
    names = table["video"].unique().to_pylist()
    videos = {name: Video(name, number << 40, 0, "", times(100_000), b"") for number, name in enumerate(names)}
    expected = set()
    for clip in table.to_pylist():
        start, end = clip["start_frame"], clip["end_frame"]
        grid = [frame for frame in range(start, end) if frame % 4 == 0]
        expected |= {(clip["video"], f) for f in (grid if len(grid) >= 16 else np.linspace(start, end - 1, 16).round())}
    assert len(plan_frames(table, videos, Sampling()).keys) == len(expected) == 209_818


def test_two_windows_lie_a_quarter_from_each_end_and_among_the_cached_frames():
    sizes = np.arange(32, 200)
    pools = Pools(32, np.arange(sizes.sum()), sizes, np.zeros(len(sizes), bool))
    starts = pools.test_windows(2)
    assert (starts - pools.firsts[:, None])[[0, 13, 100]].tolist() == [[0, 0], [3, 10], [0, 100]]
    assert pools.needed(np.zeros(len(sizes), bool))[starts[..., None] + np.arange(32)].all()
