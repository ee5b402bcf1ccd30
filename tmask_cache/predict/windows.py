"""Which frames of a new video are sampled, and how they form windows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import SCHEMA
from tmask_cache.manifest.sampling import frame_durations, on_grid, sample_clips
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.settings import Sampling


@dataclass(frozen=True)
class Slides:
    """A window is `window` consecutive entries of `pool`."""

    window: int
    pool: np.ndarray
    """Source frame numbers, in order. They repeat where the video has fewer frames than a window wants."""
    starts: np.ndarray
    """Each window's first position in the pool, in order."""
    whole: bool
    """Whether the video is one clip, and these are its first, middle and last windows."""

    def frames(self, windows: slice = slice(None)) -> np.ndarray:
        return self.pool[self.starts[windows, None] + np.arange(self.window)]

    def needed(self) -> np.ndarray:
        """Each frame that a window holds, once."""
        return np.unique(self.frames() if self.whole else self.pool)


def edge_seconds(microseconds: np.ndarray) -> np.ndarray:
    """[frames + 1]: when each frame is first shown, and then when the video ends."""
    last = microseconds[-2:]
    return np.append(microseconds, last[-1] + frame_durations(last, np.array([len(last)]))[-1]) / 1e6


def plan_windows(
    microseconds: np.ndarray, sampling: Sampling, clip_seconds: float | None, settings: PredictSettings
) -> Slides:
    """`clip_seconds` is how long a typical training clip lasts."""
    window = sampling.frames
    stride = settings.stride or max(1, window // 4)
    if stride > window:
        raise UserError(f"--stride is {stride}, which would leave gaps between windows. Give 1 to {window}.")
    duration = float(edge_seconds(microseconds)[-1])
    sliding = settings.stride is not None or settings.window_seconds is not None
    if settings.whole and sliding:
        raise UserError("--whole makes one clip of the video, so --stride and --window-seconds do not apply. Drop one.")
    if settings.whole or len(microseconds) < 2 or (not sliding and duration < 2 * (clip_seconds or 0)):
        return _one_clip(microseconds, sampling)
    if sampling.sampling == "window" and settings.window_seconds is None:
        pool = np.flatnonzero(on_grid(microseconds, sampling.fps, np.array([len(microseconds)])))
    else:
        pool = _even_pool(microseconds, window, settings.window_seconds or clip_seconds)
    if len(pool) <= window:
        return _one_clip(microseconds, sampling)
    last = len(pool) - window
    return Slides(window, pool, np.append(np.arange(0, last, stride), last), whole=False)


def _one_clip(microseconds: np.ndarray, sampling: Sampling) -> Slides:
    _, pools = sample_clips(pa.Table.from_pylist([{"video": ""}], SCHEMA), {"": microseconds}, sampling)
    return Slides(sampling.frames, pools.frames, pools.test_windows()[0], whole=True)


def _even_pool(microseconds: np.ndarray, window: int, seconds: float | None) -> np.ndarray:
    """Frames as far apart as those of a clip that lasts `seconds`. On one grid, overlapping windows share them."""
    interval = microseconds[-1] / (len(microseconds) - 1)
    if seconds is None or seconds * 1e6 < 2 * interval:
        found = "The run does not say how long its clips are" if seconds is None else f"A window lasts {seconds:g} s"
        raise UserError(
            f"{found}, and two frames of this video last {2 * interval / 1e6:.4g} s. "
            "Give --window-seconds, at least that long."
        )
    # A clip's last frame is shown one interval before the clip ends.
    step = (seconds * 1e6 - interval) / (window - 1)
    ticks = np.linspace(0, microseconds[-1], round(microseconds[-1] / step) + 1)
    return np.rint(np.interp(ticks, microseconds, np.arange(len(microseconds)))).astype(np.int64)
