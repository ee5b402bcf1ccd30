"""A new video, read as the run's cache read its videos."""

import contextlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from tmask_cache.cache.choice import cache_paths
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import GreyRange, Video
from tmask_cache.errors import CacheError, VideoError, some
from tmask_cache.extract.sources import identify, is_deep, with_range, with_region
from tmask_cache.predict.model import NEW_VIEW, Card
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.system.progress import log
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.grey import measure_range
from tmask_cache.video.timeline import Timeline
from tmask_cache.workspace import Workspace

_FRAMES_MEASURED = 64


def open_source(path: Path, card: Card, settings: PredictSettings, workspace: Workspace) -> Video:
    video = identify(path.name, path, fps=settings.video_fps)
    if video.outside_fps and settings.video_fps is None:
        raise VideoError(
            f"{path} states no frame rate, so its seconds are unknown. Give the rate with --video-fps. If the run's "
            f"clips were imported without a rate too, --video-fps {video.outside_fps:g} spaces the frames as theirs."
        )
    if not video.outside_fps and settings.video_fps:
        log.info(f"{path} states its frame times, so --video-fps is not used.")
    if is_deep(video) and (
        found := recorded_range(path, card, settings.view, workspace, partial(_measure, path, video))
    ):
        video = with_range(video, found)
    return with_region(video, card.region(settings.view))


def recorded_range(
    source: object, card: Card, view: str | None, workspace: Workspace, measure: Callable[[], GreyRange | None] | None
) -> GreyRange | None:
    """The range of 16-bit frames. Where none is recorded for them, it is measured if it can be."""
    recorded = card.backbone.grey_ranges
    if recorded is None:
        log.info("The run's cache used the whole 16-bit range, and so does this. For more contrast, extract and train.")
        return None
    ranges = _ranges_in_cache(card, workspace) | {name: (low, high) for name, (low, high) in recorded.items()}
    if view is None and len(set(ranges.values())) == 1:
        view = min(ranges)
    if view in ranges:
        log.info(f"16-bit values {ranges[view][0]:,} to {ranges[view][1]:,} become black to white, as in {view}.")
        return ranges[view]
    if not measure or (ranges and view != NEW_VIEW):
        raise VideoError(
            f"{source} has 16-bit frames, whose range depends on the camera. Give --view one of: {some(ranges, 20)}; "
            "or --view new to measure the range on a video file."
        )
    return measure()


def _measure(path: Path, video: Video) -> GreyRange | None:
    frames = np.unique(np.linspace(0, len(video.microseconds) - 1, _FRAMES_MEASURED).astype(int))
    with FrameReader(path, Timeline.of(video)) as reader:
        if measured := measure_range(reader.read(frames.tolist())):
            log.info(f"16-bit values {measured[0]:,} to {measured[1]:,} become black to white, from this video.")
    return measured


def _ranges_in_cache(card: Card, workspace: Workspace) -> dict[str, GreyRange]:
    """The cache may have gained views since the run was trained."""
    cache = find_cache(card, workspace)
    return {view: measured.grey_range for view, measured in cache.layout.measured.items()} if cache else {}


def find_cache(card: Card, workspace: Workspace) -> TokenCache | None:
    for path in cache_paths(workspace):
        with contextlib.suppress(CacheError):
            if (cache := TokenCache(path)).identity.fingerprint == card.backbone.fingerprint:
                return cache
    return None
