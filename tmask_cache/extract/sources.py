"""Source videos, known by their content."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tmask_cache.cache.videos import Video
from tmask_cache.errors import VideoError
from tmask_cache.system.files import digest
from tmask_cache.system.progress import progress
from tmask_cache.system.resources import cores
from tmask_cache.video.timeline import scan, source_files


def stamp(path: Path) -> tuple[int, str]:
    """A video's size, and a digest that changes whenever its files are written, even with their dates kept."""
    stats = [file.stat() for file in source_files(path)]
    return sum(s.st_size for s in stats), digest([(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in stats])


def content_id(path: Path) -> int:
    whole = hashlib.sha256()
    for file in source_files(path):
        with file.open("rb") as opened:
            whole.update(hashlib.file_digest(opened, "sha256").digest())
    return int.from_bytes(whole.digest()[:8]) >> 1


def identify(name: str, path: Path, known: Video | None = None) -> Video:
    """Describe a video, reading no more of it than `known` makes necessary."""
    if known is not None and not path.exists():
        return known  # Its cached frames are still good. Asking for any other will say that the file is missing.
    try:
        if not path.exists():
            raise VideoError(f"{path} is missing.")
        size, now = stamp(path)
        if known is not None and known.stamp == now:
            return known
        content = content_id(path)
    except OSError as error:
        raise VideoError(f"{path} cannot be read: {error.strerror}.") from error
    if known is not None and known.id == content:
        return replace(known, stamp=now)
    timeline = scan(path)
    return Video(name, content, size, now, timeline.microseconds, timeline.seek)


def identify_all(paths: Mapping[str, Path], known: Mapping[str, Video]) -> tuple[dict[str, Video], dict[str, str]]:
    """The videos that can be read, and the cause for each that cannot."""

    def attempt(name: str) -> Video | str:
        try:
            return identify(name, paths[name], known.get(name))
        except VideoError as error:
            return str(error)

    videos, failures = {}, {}
    with ThreadPoolExecutor(cores()) as pool, progress("Scanning videos", len(paths), "videos") as advance:
        for name, found in zip(paths, pool.map(attempt, paths), strict=True):
            if isinstance(found, Video):
                videos[name] = found
            else:
                failures[name] = found
            advance(1)
    return videos, failures
