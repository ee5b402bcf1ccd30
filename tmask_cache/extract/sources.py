"""Source videos, known by their content."""

import hashlib
import stat
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from tmask_cache.cache.videos import Video
from tmask_cache.errors import VideoError
from tmask_cache.system.files import digest
from tmask_cache.system.progress import progress
from tmask_cache.system.resources import cores
from tmask_cache.video.container import reading
from tmask_cache.video.timeline import scan, source_files

_MOST_BATCHES = 4096


def stamp(path: Path) -> tuple[int, str]:
    """A video's size, and a digest that changes whenever its files are written, even with their dates kept."""
    with reading(path):
        found = path.stat()
        plain = stat.S_ISREG(found.st_mode) and found.st_size
        stats = [found] if plain else [file.stat() for file in source_files(path)]
    return sum(s.st_size for s in stats), digest([(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in stats])


def content_id(path: Path) -> int:
    whole = hashlib.sha256()
    for file in source_files(path):
        with file.open("rb") as opened:
            whole.update(hashlib.file_digest(opened, "sha256").digest())
    return int.from_bytes(whole.digest()[:8]) >> 1


def identify(name: str, path: Path, known: Video | None = None) -> Video:
    """Describe a video, reading no more of it than `known` makes necessary."""
    if not path.exists():
        if known is None:
            raise VideoError(f"{path} is missing.")
        return known  # Its cached frames are still good. Asking for any other will say that the file is missing.
    with reading(path):
        size, now = stamp(path)
        if known is not None and known.stamp == now:
            return known
        content = content_id(path)
    if known is not None and known.id == content:
        return replace(known, stamp=now)
    timeline = scan(path)
    return Video(name, content, size, now, timeline.microseconds, timeline.seek)


def identify_all(
    paths: Mapping[str, Path],
    known: Mapping[str, Video],
    describe: Callable[[str, Path, Video | None], Video] = identify,
) -> tuple[dict[str, Video], dict[str, str]]:
    """The videos that can be read, and the cause for each that cannot."""

    def attempt(name: str) -> Video | str:
        try:
            with reading(paths[name]):
                return describe(name, paths[name], known.get(name))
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
