"""The files that annotations mean when they leave out a suffix, give an id, or hold another machine's paths."""

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import video_path
from tmask_cache.manifest.videos import VIDEO_SUFFIXES, files_below, visible

_SUFFIXES = frozenset((*VIDEO_SUFFIXES, ".tif", ".tiff"))


def with_suffixes(root: Path, missing: Sequence[str]) -> dict[str, str]:
    """For each name that is the stem of one video in its folder, that video."""
    stems: dict[str, dict[str, list[str]]] = {}
    found = {}
    for video in missing:
        folder, slash, name = video.rpartition("/")
        folder += slash
        if folder not in stems:
            stems[folder] = defaultdict(list)
            path = video_path(root, folder)
            for entry in visible(path) if os.access(path, os.R_OK) and path.is_dir() else ():
                if (stem := _stem(entry.name)) != entry.name:
                    stems[folder][stem].append(folder + entry.name)
        if name in stems[folder]:
            found[video] = _only(video, stems[folder][name])
    return found


def by_name(root: Path, missing: Sequence[str], present: Iterable[str], key: Callable[[str], str]) -> dict[str, str]:
    """For each name the video below `root` whose stem has the same `key`; of several, the one whose path ends alike."""
    files = defaultdict(list)
    for entry in files_below(root):
        if entry.name.lower().endswith(VIDEO_SUFFIXES):
            files[key(_stem(entry.name))].append(Path(entry).relative_to(root).as_posix())
    claims = defaultdict(list)
    for video in missing:
        if candidates := files.get(key(_stem(video.rpartition("/")[2]))):
            claims[_only(video, _most_alike(video, candidates))].append(video)
    # day1/cam.mp4 and day2/cam.mp4 are two videos, also when only one of them is here.
    taken = set(present)
    owners = {file: _most_alike(file, videos) for file, videos in claims.items() if file not in taken}
    return {videos[0]: file for file, videos in owners.items() if len(videos) == 1}


def _stem(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if f"{dot}{suffix}".lower() in _SUFFIXES else name


def _most_alike(path: str, others: Sequence[str]) -> list[str]:
    def likeness(other: str) -> tuple[int, bool]:
        (name, *folders), (other_name, *other_folders) = path.split("/")[::-1], other.split("/")[::-1]
        return sum(takewhile(bool, map(operator.eq, folders, other_folders))), name == other_name

    best = max(map(likeness, others))
    return [other for other in others if likeness(other) == best]


def _only(video: str, files: Sequence[str]) -> str:
    if len(files) > 1:
        raise UserError(
            f"The video {video!r} may be any of {some(files)}. Write its path in full, or give a --root that holds "
            "only one of them."
        )
    return files[0]
