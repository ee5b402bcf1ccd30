"""Clips that share frames."""

import numpy as np


def on_one_line(videos: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lay the videos end to end. Bounds become their ranks, so fractions, infinity and huge numbers stay exact."""
    bounds, ranks = np.unique(np.concatenate([starts, ends]), return_inverse=True)
    offsets = np.unique(videos, return_inverse=True)[1] * len(bounds)
    return offsets + ranks[: len(starts)], offsets + ranks[len(starts) :]


def overlapping(
    videos: np.ndarray, starts: np.ndarray, ends: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Which clips of `first` overlap one of `second` in one video. Ends are exclusive."""
    in_both = np.isin(videos, videos[first]) & np.isin(videos, videos[second])
    rows = np.flatnonzero(in_both & (first | second) & (ends > starts))
    starts, ends = on_one_line(videos[rows], starts[rows], ends[rows])
    ours, theirs = np.flatnonzero(first[rows]), np.flatnonzero(second[rows])
    theirs = theirs[np.argsort(starts[theirs], kind="stable")]
    furthest = np.concatenate([[-1], np.maximum.accumulate(ends[theirs])])
    found = np.zeros(len(videos), bool)
    found[rows[ours]] = furthest[np.searchsorted(starts[theirs], ends[ours])] > starts[ours]
    return found


def shared_frames(
    videos: np.ndarray, starts: np.ndarray, ends: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[int, int] | None:
    """The indices of one clip of `first` and one of `second` that overlap in one video."""
    if not (hits := overlapping(videos, starts, ends, first, second)).any():
        return None
    one = int(hits.argmax())
    others = np.flatnonzero(second & (videos == videos[one]) & (ends > np.maximum(starts, starts[one])))
    return one, int(others[starts[others].argmin()])


def overlap_links(videos: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Pairs of indices `[2, links]` that connect every two clips which share frames, directly or through others."""
    starts, ends = on_one_line(videos, starts, ends)
    order = np.argsort(starts, kind="stable")
    joined = starts[order[1:]] < np.maximum.accumulate(ends[order])[:-1]
    return np.stack([order[:-1][joined], order[1:][joined]])
