"""The files that make up a video, and whether their content has changed. Both stages ask, so nothing here decodes."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from tmask_cache.errors import VideoError, some
from tmask_cache.manifest.videos import IMAGE_SUFFIXES
from tmask_cache.system.files import digest

_NUMBER = re.compile(r"([0-9]+)")
# mmaction2 writes optical flow beside a video's frames.
_FLOW = ("flow_x_", "flow_y_", "x_", "y_")


class NoImages(VideoError):
    """A folder holds no images at all."""


def image_names(folder: Path) -> list[str]:
    """In order of their numbers. A stray image would shift every frame after it, so one is refused."""
    names = [name for name in os.listdir(folder) if name.lower().endswith(IMAGE_SUFFIXES) and name[0] != "."]  # noqa: PTH208
    if not names:
        raise NoImages(f"{folder} holds no images. Expected numbered files ending in {', '.join(IMAGE_SUFFIXES)}.")
    named = sorted((_name_parts(name), name) for name in names)
    series = {parts[0]: name for parts, name in reversed(named)}
    if "img_" in series and series.keys() <= {"img_", *_FLOW}:
        named = [pair for pair in named if pair[0][0] == "img_"]
    elif len(series) > 1:
        raise VideoError(
            f"{folder} holds more than one series of images: {some(sorted(series.values()))}. Expected names that "
            "are alike up to their number. Move the others out."
        )
    for (parts, name), (next_parts, next_name) in pairwise(named):
        if parts == next_parts:
            raise VideoError(f"{folder} has two images for one frame: {name} and {next_name}. Remove one.")
    return [name for _, name in named]


def _name_parts(name: str) -> list[str | int]:
    """Text and numbers in turn, so that 2 sorts before 10."""
    parts = _NUMBER.split(name.rpartition(".")[0].lower())
    parts[1::2] = map(int, parts[1::2])
    return parts


def source_files(path: Path) -> list[Path]:
    """The file itself, or a folder's images in frame order."""
    if path.is_dir():
        return [path / name for name in image_names(path)]
    if path.stat().st_size == 0 or not path.is_file():
        found = "empty" if path.is_file() else "not a regular file"
        raise VideoError(f"{path} is {found}. Expected a video. Copy or download it again.")
    return [path]


def stamp(path: Path) -> tuple[int, str]:
    """A video's size, and a digest that changes whenever its files are written, even with their dates kept."""
    found = path.stat()
    if stat.S_ISDIR(found.st_mode):
        return stamp_of(image_stats(path).values())
    plain = stat.S_ISREG(found.st_mode) and found.st_size
    return stamp_of([found] if plain else [file.stat() for file in source_files(path)])


def image_stats(folder: Path) -> dict[str, os.stat_result]:
    # Plain strings: making a Path takes longer than the system's answer.
    return {name: os.stat(f"{folder}/{name}") for name in image_names(folder)}  # noqa: PTH116


def stamp_of(files: Iterable[os.stat_result]) -> tuple[int, str]:
    facts = [(file.st_size, file.st_mtime_ns, file.st_ctime_ns, file.st_ino) for file in files]
    return sum(fact[0] for fact in facts), digest(facts)


def content_id(path: Path) -> int:
    whole = hashlib.sha256()
    for file in source_files(path):
        with file.open("rb") as opened:
            whole.update(hashlib.file_digest(opened, "sha256").digest())
    return int.from_bytes(whole.digest()[:8]) >> 1
