"""Which frames stand for a clip.

Each clip has a pool of frames, and a window is `frames` consecutive entries of it. Under `window` sampling the pool
is the clip's part of a grid fixed to the video. Otherwise it is exactly one window, spread evenly over the clip.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tmask_cache.settings import TEST_WINDOWS, Sampling

MAX_OVERRUN_FRAMES = 2
# Containers round times to as little as a millisecond.
_SLACK_MICROSECONDS = 1000
_LONE_FRAME_MICROSECONDS = 33_333


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`arange(start, start + count)` for each pair, joined."""
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


def on_grid(microseconds: np.ndarray, fps: float, lengths: np.ndarray) -> np.ndarray:
    """Whether each frame is the nearest one to a multiple of 1 / fps. The times of several videos are joined."""
    firsts = np.cumsum(lengths) - lengths
    reach = microseconds + frame_durations(microseconds, lengths) / 2 + _SLACK_MICROSECONDS
    ticks = np.ceil(reach * (fps / 1e6))
    chosen = np.diff(ticks, prepend=0) > 0
    chosen[firsts] = True
    return chosen


def frame_durations(microseconds: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """How long each frame is shown. A video's last frame lasts as long as the one before it."""
    lasts = np.cumsum(lengths) - 1
    durations = np.diff(microseconds, append=0)
    durations[lasts] = np.where(lengths > 1, durations[lasts - 1], _LONE_FRAME_MICROSECONDS)
    return durations


@dataclass(frozen=True)
class Pools:
    """The pools of several clips, joined. A position is an index into `frames`."""

    window: int
    frames: np.ndarray
    sizes: np.ndarray
    short: np.ndarray
    """Clips too short for the sampling: their frames lie closer than the grid's, or repeat."""
    tubelets: np.ndarray | None = None
    """After `by_window`: [positions, n], all the frames of each time step. `frames` has the first."""

    @property
    def stride(self) -> int:
        """A window starts at a multiple of this."""
        return 1 if self.tubelets is None else self.window

    @property
    def sources(self) -> np.ndarray:
        """[positions, n]: the frames that each position stands for."""
        return self.frames[:, None] if self.tubelets is None else self.tubelets

    @property
    def firsts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes

    def test_windows(self, count: int = TEST_WINDOWS) -> np.ndarray:
        """[clips, count]: the positions at which the first, middle and last windows start.

        Two windows start a quarter of the spare frames from each end. Of a long clip only the usual three are cached,
        and the outer ones serve.
        """
        room = self.sizes - self.window
        if count == 2:
            inset = room // (4 * self.stride) * self.stride * (room <= self.window)
            return self.firsts[:, None] + np.stack([inset, room - inset], axis=1)
        return self.firsts[:, None] + np.stack(
            [np.zeros_like(room), room // (2 * self.stride) * self.stride, room], axis=1
        )

    def needed(self, training: np.ndarray) -> np.ndarray:
        """Which positions are ever read: all of a training clip's, and the three test windows of any other."""
        needed = np.repeat(training | (self.sizes <= 2 * self.window), self.sizes)
        long = self.test_windows()[self.sizes > 2 * self.window]
        needed[(long[..., None] + np.arange(self.window)).ravel()] = True
        return needed

    def take(self, clips: np.ndarray) -> "Pools":
        sizes = self.sizes[clips]
        positions = ranges(self.firsts[clips], sizes)
        tubelets = None if self.tubelets is None else self.tubelets[positions]
        return Pools(self.window, self.frames[positions], sizes, self.short[clips], tubelets)

    def by_window(self, tubelet: int) -> "Pools":
        """For a video backbone, whose windows share no tokens: each pool as some windows in a row, in time steps.

        These are the three test windows, and evenly between them as many as it takes to hold every frame.
        """
        room = self.sizes - self.window
        gaps = np.minimum(room, 2 * -(-room // (2 * self.window)))
        clip, number = np.arange(len(room)).repeat(gaps + 1), ranges(np.zeros_like(gaps), gaps + 1)
        starts = self.firsts[clip] + room[clip] * number // np.maximum(gaps[clip], 1)
        tubelets, steps = self.frames[starts[:, None] + np.arange(self.window)], self.window // tubelet
        tubelets = tubelets.reshape(-1, tubelet)
        return Pools(steps, tubelets[:, 0], (gaps + 1) * steps, self.short, tubelets)


@dataclass(frozen=True)
class Spans:
    """Clips in source frame numbers, end exclusive."""

    starts: np.ndarray
    ends: np.ndarray
    trimmed: np.ndarray
    """Clips that overran their video's end by a frame or two."""
    faults: dict[int, str]
    """Clips that do not lie in their video, with the cause. Their spans and pools mean nothing."""


def sample_clips(clips: pa.Table, times: Mapping[str, np.ndarray], sampling: Sampling) -> tuple[Spans, Pools]:
    """Resolve manifest rows against their videos' frame times, in microseconds from 0."""
    encoded = clips["video"].cast(pa.string()).combine_chunks().dictionary_encode()
    names, video = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    lengths = np.array([len(times[name]) for name in names], np.int64)
    microseconds = np.concatenate([np.empty(0, np.int64), *(times[name] for name in names)])
    firsts = (np.cumsum(lengths) - lengths)[video]

    starts, ends = (_frame_numbers(clips, edge, video, microseconds, lengths) for edge in ("start", "end"))
    held = lengths[video]
    bad = (ends > held + MAX_OVERRUN_FRAMES) | (starts >= np.minimum(ends, held))
    faults = {
        int(clip): f"{names[video[clip]]} holds {held[clip]:,} frames, but a clip asks for frames "
        f"{starts[clip]:,} to {ends[clip]:,} (end exclusive)"
        for clip in np.flatnonzero(bad)
    }
    spans = Spans(np.where(bad, 0, starts), np.where(bad, 1, np.minimum(ends, held)), (ends > held) & ~bad, faults)

    window, counts = sampling.frames, spans.ends - spans.starts
    gridded = np.zeros(len(video), bool)
    sizes = np.full(len(video), window)
    from_grid = np.empty(0, np.int64)
    if sampling.sampling == "window":
        grid = np.flatnonzero(on_grid(microseconds, sampling.fps, lengths))
        low, high = np.searchsorted(grid, firsts + spans.starts), np.searchsorted(grid, firsts + spans.ends)
        gridded = high - low >= window
        sizes[gridded] = (high - low)[gridded]
        from_grid = grid[ranges(low[gridded], sizes[gridded])] - np.repeat(firsts[gridded], sizes[gridded])
    frames = np.empty(sizes.sum(), np.int64)
    in_grid_pool = np.repeat(gridded, sizes)
    frames[in_grid_pool] = from_grid
    frames[~in_grid_pool] = spread(spans.starts[~gridded], counts[~gridded], window).ravel()
    return spans, Pools(window, frames, sizes, ~gridded if sampling.sampling == "window" else counts < window)


def spread(starts: np.ndarray, counts: np.ndarray, frames: int) -> np.ndarray:
    """[clips, frames]: evenly from each span's first frame to its last."""
    return starts[:, None] + np.rint((counts[:, None] - 1) * np.linspace(0, 1, frames)).astype(np.int64)


def _frame_numbers(
    clips: pa.Table, edge: str, video: np.ndarray, microseconds: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """The clips' starts or ends as frame numbers, however they were given. Past its end a video keeps its last rate."""
    given = clips[f"{edge}_frame"].fill_null(-1).to_numpy()
    numbers = np.where(given >= 0, given, 0 if edge == "start" else lengths[video])
    seconds = clips[f"{edge}_seconds"].fill_null(-1).to_numpy()
    if (timed := (given < 0) & (seconds >= 0)).any():
        lasts = np.cumsum(lengths) - 1
        gaps = frame_durations(microseconds, lengths)[lasts]
        # One ascending time axis for all videos, so that one search serves them all.
        offsets = np.cumsum(microseconds[lasts] + gaps) - (microseconds[lasts] + gaps)
        timed_video = video[timed]
        wanted = np.maximum(np.minimum(seconds[timed], 1e12) * 1e6 - _SLACK_MICROSECONDS, 0).astype(np.int64)
        inside = np.searchsorted(microseconds + np.repeat(offsets, lengths), wanted + offsets[timed_video])
        beyond = wanted - microseconds[lasts][timed_video]
        numbers[timed] = (
            np.where(beyond > 0, lasts[timed_video] - (-beyond // gaps[timed_video]), inside)
            - (lasts - lengths + 1)[timed_video]
        )
    return numbers


def variant_numbers(videos: np.ndarray, starts: np.ndarray, ends: np.ndarray, number: int, flip: bool) -> np.ndarray:
    """The name in the cache of each clip's `number`th augmented variant, from 1. It also seeds the augmentation.

    Variant 0 is the plain video. An odd variant is mirrored.
    """
    spans = np.stack([videos, starts, ends, np.full_like(starts, number)], axis=1).astype("<i8")
    hashes = np.array([int.from_bytes(hashlib.sha256(span).digest()[:7]) for span in spans], np.int64) | 2
    return hashes if flip else hashes & ~1
