"""For a dry run on much new video: read a random sample, and let it stand in for the rest."""

import random
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from tmask_cache.cache.videos import IMAGES_FPS, Video
from tmask_cache.extract.sources import identify, identify_all
from tmask_cache.manifest.footage import stamp
from tmask_cache.video.container import MAX_VIDEO_FRAMES

_READING_SECONDS = 4
_FEWEST_READ = 4


def estimate_all(
    clips: pa.Table, paths: Mapping[str, Path], known: Mapping[str, Video], fps: float | None
) -> tuple[dict[str, Video], dict[str, str], int]:
    """As `identify_all`, with the number of videos that there was no time to read. Those must never be stored."""
    deadline = time.monotonic() + _READING_SECONDS
    read: dict[str, Video] = {}
    unread: list[str] = []

    def glance(name: str, path: Path, recorded: Video | None, fps: float | None) -> Video:
        if not path.exists():
            return identify(name, path, recorded)
        size, now = stamp(path)
        if recorded and recorded.stamp == now and recorded.reading:
            return identify(name, path, recorded, fps)
        if now in read:  # Another name of the same file.
            return replace(read[now], name=name)
        if len(read) < _FEWEST_READ or time.monotonic() < deadline:
            return read.setdefault(now, identify(name, path, recorded, fps))
        unread.append(name)
        # A file that kept its size has most likely only been moved or touched.
        if recorded and recorded.size == size:
            return recorded
        return Video(name, int(now, 16) >> 1, size, now, np.empty(0, np.int64), b"")

    shuffled = {name: paths[name] for name in random.Random(0).sample(list(paths), len(paths))}
    videos, failures = identify_all(shuffled, known, fps, glance)
    blank = [videos.pop(name) for name in unread if not len(videos[name].microseconds)]
    videos |= _with_borrowed_times(blank, list(read.values()), clips) if blank else {}
    # A clip that no file of that size could hold is a mistake, and only reading the file can say which.
    doubtful = {name: paths[name] for name in unread if name not in videos}
    found, unreadable = identify_all(doubtful, known, fps)
    return videos | found, dict(sorted((failures | unreadable).items())), len(unread) - len(doubtful)


def _with_borrowed_times(blank: list[Video], read: list[Video], clips: pa.Table) -> dict[str, Video]:
    """Each gets the frame times of the read video nearest in size, carried on as far as its own clips reach."""
    read = sorted(read, key=lambda video: video.size)
    sizes = np.array([video.size for video in read])
    nearest = np.searchsorted((sizes[1:] + sizes[:-1]) / 2, [video.size for video in blank]).tolist()
    steps = [times[-1] / (len(times) - 1) if len(times := v.microseconds) > 1 else 1e6 / IMAGES_FPS for v in read]
    edges = [f"{edge}_{unit}" for unit in ("frame", "seconds") for edge in ("start", "end")]
    furthest = clips.group_by("video").aggregate([(edge, "max") for edge in edges])
    columns = [furthest[f"{edge}_max"].fill_null(0).to_numpy() for edge in edges]
    frames, seconds = (np.maximum(*pair).tolist() for pair in (columns[:2], columns[2:]))
    reaches = dict(zip(furthest["video"].to_pylist(), zip(frames, seconds, strict=True), strict=True))
    filled = {}
    for video, lender in zip(blank, nearest, strict=True):
        times, (frame, second) = read[lender].microseconds, reaches[video.name]
        length = max(frame, second * 1e6 / steps[lender]) + 1
        if length > min(video.size, MAX_VIDEO_FRAMES):
            continue
        if length > len(times):
            times = np.rint(np.arange(length) * steps[lender]).astype(np.int64)
        filled[video.name] = Video(video.name, video.id, video.size, video.stamp, times, b"")
    return filled
