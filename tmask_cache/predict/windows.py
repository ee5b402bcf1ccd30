"""Which frames of a new video are sampled, and how they form windows."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np
import pyarrow as pa

from tmask_cache.errors import UserError, VideoError
from tmask_cache.manifest.clips import SCHEMA
from tmask_cache.manifest.sampling import frame_durations, on_grid, sample_clips, spread
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.settings import TEST_WINDOWS, Sampling

_CELLS_PER_CLIP = 8
_MOST_LENGTHS = 8
# As multiples of the median training clip, whose frames are the ones sampled.
_ASSUMED_RANGE = (2 / 3, 3 / 2)
_NARROWEST_RANGE = (3 / 4, 5 / 4)
_WIDEST_RANGE = (3 / 8, 4)


class Cost(IntEnum):
    """Of one more window. The higher it is, the more a search's tiles share their windows."""

    POOLING = 0
    ATTENTION = 1
    """Windows have three lengths."""
    ENCODING = 2
    """They also have half as many starts, and those on the training grid are rounded too."""


@dataclass(frozen=True)
class Tiles:
    """The stretches that a search chooses from. The pool is cut into cells, and each length of tile ends with each.

    Tiles may reach past either end of the video, which may cut an action short.
    """

    cuts: np.ndarray
    """[cells + 1]: positions in the pool."""
    lengths: np.ndarray
    """In cells, ascending."""
    windows: np.ndarray
    """[lengths, ends, n]: the windows that stand for the tile which ends with each cell, or after the last."""
    usual: float
    """The cells of a median training clip."""


@dataclass(frozen=True)
class Slides:
    """A window is `window` entries of `pool`, spread evenly over a stretch of it."""

    window: int
    pool: np.ndarray
    """Source frame numbers, in order. They repeat where the video has fewer frames than a window wants."""
    starts: np.ndarray
    """Each window's first position in the pool."""
    ends: np.ndarray
    """Exclusive, and in order."""
    whole: bool
    """Whether the video is one clip, and these are its first, middle and last windows."""
    tiles: Tiles | None = None

    def places(self, windows: slice = slice(None)) -> np.ndarray:
        return spread(self.starts[windows], self.ends[windows] - self.starts[windows], self.window)

    def frames(self, windows: slice = slice(None)) -> np.ndarray:
        return self.pool[self.places(windows)]

    @cached_property
    def spans(self) -> np.ndarray:
        """[windows, 2]: each one's first frame and its last."""
        return self.pool[np.stack([self.starts, self.ends - 1], axis=1)]

    def frame_edges(self, cuts: np.ndarray, first: int, end: int) -> np.ndarray:
        """Cuts of the pool as cuts of the frames from `first` to `end`. A frame goes with the nearest sampled one."""
        return np.concatenate([[first], (self.pool[cuts[1:-1] - 1] + self.pool[cuts[1:-1]]) // 2 + 1, [end]])

    def needed(self) -> np.ndarray:
        """Each frame that a window holds, once."""
        return np.unique(self.frames() if self.whole else self.pool)

    def stretches(self, tiles: Tiles) -> tuple["Slides", np.ndarray]:
        """Windows that are each spread over all of a tile's windows, and [lengths, ends]: which is each tile's."""
        starts, ends = self.starts[tiles.windows[..., 0]], self.ends[tiles.windows[..., -1]]
        return _distinct(self.window, self.pool, starts, ends)


def _distinct(window: int, pool: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[Slides, np.ndarray]:
    """Each of these windows once, and which of those each is."""
    codes, numbers = np.unique(ends * (len(pool) + 1) + starts, return_inverse=True)
    ends, firsts = np.divmod(codes, len(pool) + 1)
    return Slides(window, pool, firsts, ends, whole=False), numbers.reshape(starts.shape)


def edge_seconds(microseconds: np.ndarray) -> np.ndarray:
    """[frames + 1]: when each frame is first shown, and then when the video ends."""
    last = microseconds[-2:]
    return np.append(microseconds, last[-1] + frame_durations(last, np.array([len(last)]))[-1]) / 1e6


def plan_windows(
    microseconds: np.ndarray,
    sampling: Sampling,
    clip_seconds: float | None,
    settings: PredictSettings,
    clip_range: tuple[float, float] | None = None,
    cost: Cost = Cost.POOLING,
    test_windows: int = TEST_WINDOWS,
) -> Slides:
    """`clip_seconds`, `clip_range` and `test_windows` are a run's."""
    window, stride, sliding = sampling.frames, window_stride(sampling, settings), settings.sliding
    duration = float(edge_seconds(microseconds)[-1])
    if settings.whole or len(microseconds) < 2 or (not sliding and duration < 2 * (clip_seconds or 0)):
        return _one_clip(microseconds, sampling, test_windows)
    gridded = follows_grid(sampling, settings)
    if gridded and clip_seconds and not sliding and clip_seconds > 2 * duration / (len(microseconds) - 1):
        # Clips that are shorter than a window were spread in training too.
        gridded = clip_seconds * sampling.fps > _NARROWEST_RANGE[0] * window
    if gridded:
        pool = np.flatnonzero(on_grid(microseconds, sampling.fps, np.array([len(microseconds)])))
    else:
        pool = _even_pool(microseconds, window, settings.window_seconds or clip_seconds)
    if len(pool) <= window:
        return _one_clip(microseconds, sampling, test_windows)
    if clip_seconds and not sliding:
        usual = clip_seconds * len(pool) / duration if gridded else window
        shares = _ASSUMED_RANGE if clip_range is None else np.divide(clip_range, clip_seconds)
        return _search(pool, window, usual, np.clip(shares, *_WIDEST_RANGE), gridded, cost)
    starts = np.append(np.arange(0, len(pool) - window, stride), len(pool) - window)
    return Slides(window, pool, starts, starts + window, whole=False)


def follows_grid(sampling: Sampling, settings: PredictSettings) -> bool:
    return sampling.sampling == "window" and settings.window_seconds is None


def window_stride(sampling: Sampling, settings: PredictSettings) -> int:
    """Sampled frames from one sliding window to the next. Settings that no video could meet are refused here."""
    window = sampling.frames
    if (stride := settings.stride or max(1, window // 4)) > window:
        raise UserError(f"--stride is {stride}, which would leave gaps between windows. Give 1 to {window}.")
    if settings.whole and settings.sliding:
        raise UserError("--whole makes one clip of the video, so --stride and --window-seconds do not apply. Drop one.")
    return stride


def _search(pool: np.ndarray, window: int, usual: float, shares: np.ndarray, gridded: bool, cost: Cost) -> Slides:
    """Each tile gets the windows that it would have as a clip. Spread ones are rounded, so that tiles share them.

    A median training clip has `usual` entries of the pool, and the others have between `shares` of that.
    """
    cell = max(1, round(usual / _CELLS_PER_CLIP))
    cuts = np.append(np.arange(0, len(pool), cell), len(pool))
    # Clips of one length would leave the tiling no freedom, so tiles may differ more than their windows.
    low, high = min(shares[0], _NARROWEST_RANGE[0]), max(shares[1], _NARROWEST_RANGE[1])
    lengths = np.unique(np.rint(np.geomspace(low, high, _MOST_LENGTHS) * usual / cell).clip(1)).astype(np.int64)
    sizes = lengths * cell
    middles = np.arange(1, len(cuts) + lengths[-1] - 1) * cell - sizes[:, None] / 2

    # How much of the pool a tile's windows reach over, and how much each of them does.
    reach = np.clip(sizes, *np.rint(shares * usual))
    # The grid has only one window for each frame, so tiles share those without any rounding.
    exact = gridded & (reach >= window) & (cost < Cost.ENCODING)
    if cost > Cost.POOLING:
        three = np.rint(usual * np.array([shares[0] ** 0.6, 1, shares[1] ** 0.6]))
        reach = np.where(exact, reach, three[np.abs(reach[:, None] - three).argmin(1)])
    reach = reach.clip(2, len(pool)).astype(np.int64)[:, None, None]
    span = np.minimum(reach, window) if gridded else reach
    offsets = (reach - span) * np.array([0, 1, 2] if gridded else [0]) // 2
    step = np.where(exact, 1, min(cell, max(1, window // 4)) * (2 if cost == Cost.ENCODING else 1))[:, None, None]
    starts = np.clip(middles[..., None] - reach / 2, 0, len(pool) - reach) + offsets
    starts = np.minimum(np.floor(starts / step + 0.5).astype(np.int64) * step, len(pool) - span)
    slides, windows = _distinct(window, pool, starts, starts + span)
    return replace(slides, tiles=Tiles(cuts, lengths, windows, usual / cell))


def _one_clip(microseconds: np.ndarray, sampling: Sampling, test_windows: int) -> Slides:
    _, pools = sample_clips(pa.Table.from_pylist([{"video": ""}], SCHEMA), {"": microseconds}, sampling)
    starts = pools.test_windows(test_windows)[0]
    return Slides(sampling.frames, pools.frames, starts, starts + sampling.frames, whole=True)


def _even_pool(microseconds: np.ndarray, window: int, seconds: float | None) -> np.ndarray:
    """Frames as far apart as those of a clip that lasts `seconds`. On one grid, overlapping windows share them."""
    step = spread_step(microseconds[-1] / (len(microseconds) - 1), window, seconds)
    ticks = np.linspace(0, microseconds[-1], round(microseconds[-1] / step) + 1)
    return np.rint(np.interp(ticks, microseconds, np.arange(len(microseconds)))).astype(np.int64)


def spread_step(interval: float, window: int, seconds: float | None) -> float:
    """Microseconds between the sampled frames of a window, where source frames are `interval` apart."""
    if seconds is None or seconds * 1e6 < 2 * interval:
        found = "The run does not say how long its clips are" if seconds is None else f"A window lasts {seconds:g} s"
        raise VideoError(
            f"{found}, and two frames of this video last {2 * interval / 1e6:.4g} s. "
            "Give --window-seconds, at least that long."
        )
    # A clip's last frame is shown one interval before the clip ends.
    return (seconds * 1e6 - interval) / (window - 1)
