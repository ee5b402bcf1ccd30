"""Source videos, known by their content."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tmask_cache.cache.regions import Region
from tmask_cache.cache.videos import GreyRange, Reading, Video
from tmask_cache.errors import VideoError
from tmask_cache.manifest.footage import content_id, stamp
from tmask_cache.system.progress import progress
from tmask_cache.system.resources import cores
from tmask_cache.video.container import reading
from tmask_cache.video.stamps import even_times
from tmask_cache.video.timeline import scan_with_traits, traits

_MOST_BATCHES = 4096


def identify(name: str, path: Path, known: Video | None = None, fps: float | None = None) -> Video:
    """Describe a video, reading no more of it than `known` makes necessary. `fps` is for one that states no rate."""
    if not path.exists():
        if known is None:
            raise VideoError(f"{path} is missing.")
        return known  # Its cached frames are still good. Asking for any other will say that the file is missing.
    with reading(path):
        size, now = stamp(path)
        content = known.content if known and known.stamp == now else content_id(path)
    if known and known.content == content:
        # A record of format 1 stands if today's rules take the same frames as that release did.
        if known.reading:
            return _at_rate(known if known.stamp == now else replace(known, stamp=now), fps)
        if not (found := traits(path)).frames:
            return _at_rate(replace(known, stamp=now, reading=Reading(content, *found)), fps)
    timeline, found = scan_with_traits(path)
    how = Reading(content, *found)
    return _at_rate(Video(name, how.id, size, now, timeline.microseconds, timeline.seek, how), fps)


def _at_rate(video: Video, fps: float | None) -> Video:
    how = video.reading
    if not how or not how.nominal_fps or video.outside_fps == (rate := float(fps or how.nominal_fps)):
        return video
    how = how._replace(fps=None if rate == how.nominal_fps else rate)
    return replace(video, id=how.id, reading=how, microseconds=even_times(len(video.microseconds), rate))


def is_deep(video: Video) -> bool:
    """Whether it is grey of over 8 bits, and so needs a range."""
    return bool(video.reading and video.reading.deep_grey)


def with_range(video: Video, grey_range: GreyRange) -> Video:
    assert video.reading
    how = video.reading._replace(grey_range=grey_range)
    return replace(video, id=how.id, reading=how)


def with_region(video: Video, region: Region | None) -> Video:
    """Every `Resizer` then crops its pictures. A dry run's estimate of a video has no reading, and stays as it is."""
    if not video.reading or video.region == region:
        return video
    how = video.reading._replace(region=region)
    return replace(video, id=how.id, reading=how)


def identify_all(
    paths: Mapping[str, Path],
    known: Mapping[str, Video],
    fps: float | None = None,
    describe: Callable[[str, Path, Video | None, float | None], Video] = identify,
) -> tuple[dict[str, Video], dict[str, str]]:
    """The videos that can be read, and the cause for each that cannot."""

    def attempt(name: str) -> Video | str:
        try:
            with reading(paths[name]):
                return describe(name, paths[name], known.get(name), fps)
        except VideoError as error:
            return str(error)

    # Handing a thread one unchanged file costs more than looking at it.
    names, size = list(paths), 1 + len(paths) // _MOST_BATCHES
    batches = [names[start : start + size] for start in range(0, len(names), size)]
    found: dict[str, Video | str] = {}
    with ThreadPoolExecutor(cores()) as pool, progress("Scanning videos", len(paths), "videos") as advance:
        for batch in pool.map(lambda batch: {name: attempt(name) for name in batch}, batches):
            found |= batch
            advance(len(batch))
    videos = {name: video for name, video in found.items() if isinstance(video, Video)}
    return videos, {name: cause for name, cause in found.items() if isinstance(cause, str)}
