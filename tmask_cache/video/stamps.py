"""Turn a file's timestamps, with their gaps and faults, into strictly increasing frame times."""

import numpy as np
from numpy.typing import NDArray

# A clock that goes back by more than this was restarted; by less, it jittered.
_RESTART_SECONDS = 0.5


def faults(seconds: NDArray[np.float64]) -> int:
    """How many stamps are missing (NaN) or not later than the one before."""
    return int(np.count_nonzero(~(np.diff(seconds) > 0)))


def even_times(frames: int, fps: float) -> NDArray[np.int64]:
    return frame_times(np.full(frames, np.nan), fps)


def frame_times(seconds: NDArray[np.float64], fps: float) -> NDArray[np.int64]:
    """Microseconds from the first frame. Sound stamps are kept and the rest are spread evenly between them.

    `fps` is used only where the stamps give no rate.
    """
    numbers = np.arange(len(seconds))
    known = numbers[~np.isnan(seconds)]
    times = seconds[known]
    if len(known) == 0:
        known, times = numbers[:1], np.zeros(1)

    changes = np.diff(times, prepend=-np.inf) != 0
    steps = np.diff(times[changes]) / np.diff(known[changes])
    step = float(np.median(steps[steps > 0])) if (steps > 0).any() else 1 / fps

    gaps = np.diff(times)
    times[1:] += np.cumsum(np.where(gaps < -_RESTART_SECONDS, step * np.diff(known) - gaps, 0))
    sound = np.diff(np.maximum.accumulate(times), prepend=-np.inf) > 0
    known, times = known[sound], times[sound]

    filled = np.interp(numbers, known, times) + step * (numbers - np.clip(numbers, known[0], known[-1]))
    microseconds = np.rint((filled - filled[0]) * 1e6).astype(np.int64)
    return np.maximum.accumulate(microseconds - numbers) + numbers
