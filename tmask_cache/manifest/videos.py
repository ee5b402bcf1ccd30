"""What a manifest's videos are on disk, found by listing their folders and without opening any."""

import os
import unicodedata
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import codes, flags, video_path
from tmask_cache.workspace import Workspace

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".wmv", ".flv"),
    *(".ogv", ".3gp", ".gif", ".y4m", ".mxf", ".mjpeg", ".mjpg", ".h264", ".h265", ".hevc", ".nut", ".asf", ".vob"),
    *(".mod", ".tod", ".dv", ".dif", ".m2t", ".m2v", ".m1v", ".mpe", ".qt", ".f4v", ".3g2", ".divx", ".rm", ".rmvb"),
    *(".264", ".265", ".ivf", ".mj2", ".dav", ".wtv", ".cine"),
)
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_DEPTH = 5
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}


def visible(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries by name, without hidden ones and what operating systems leave behind."""
    try:
        with os.scandir(folder) as entries:
            kept = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_NAMES]
    except OSError as error:
        raise UserError(f"The folder {folder} cannot be read: {error.strerror}. Check the path.") from None
    return sorted(kept, key=lambda entry: entry.name)


def files_below(root: Path) -> Iterator[os.DirEntry[str]]:
    """The files in a folder and a few levels below it, through links and outside workspaces."""
    seen = set()
    queue = deque([(root, 0)])
    while queue:
        folder, depth = queue.popleft()
        real = os.path.realpath(folder)
        if real in seen or not os.access(folder, os.R_OK | os.X_OK) or (depth and Workspace(folder).manifest.exists()):
            continue
        seen.add(real)
        for entry in filter(lambda entry: is_text(entry.name), visible(folder)):
            if not entry.is_dir():
                yield entry
            elif depth < _DEPTH:
                queue.append((Path(entry), depth + 1))


@dataclass(frozen=True)
class Located:
    files: np.ndarray
    """For each clip a number, which is the same for every spelling of one file's path."""
    missing: list[str]


def locate(root: Path, videos: pa.ChunkedArray) -> Located:
    encoded = videos.combine_chunks().dictionary_encode()
    written = encoded.dictionary
    pieces = pc.split_pattern(
        pc.binary_join_element_wise("/", pc.utf8_rtrim(written, "/"), ""), "/", max_splits=1, reverse=True
    )
    folders, names = pc.list_element(pieces, 0).dictionary_encode(), pc.list_element(pieces, 1)
    real_folders = [os.path.realpath(video_path(root, f"{folder}/"[1:])) for folder in folders.dictionary.to_pylist()]
    paths = pc.binary_join_element_wise(pa.array(real_folders, pa.string()).take(folders.indices), names, "/")

    plain, links = _list(set(real_folders))
    present = flags(pc.is_in(paths, plain)).copy()
    # Links need resolving, and only the file system knows whether it ignores letter case and accent encoding.
    doubtful = np.zeros_like(present)
    if not present.all():
        unlisted = paths.filter(~present)
        listed = pa.concat_arrays([plain, links])
        doubtful[~present] = flags(pc.is_in(_loosely(unlisted), _loosely(listed)))
        doubtful |= flags(pc.is_in(names, pa.array([".", ".."])))
    resolved = [os.path.realpath(path) for path in paths.filter(doubtful).to_pylist()]
    present[doubtful] = [os.access(path, os.F_OK) for path in resolved]
    paths = pc.replace_with_mask(paths, pa.array(doubtful), pa.array(resolved, pa.string()))
    files = codes(pa.chunked_array([paths]))[encoded.indices.to_numpy()]
    return Located(files, written.filter(~present).to_pylist())


def _loosely(paths: pa.Array) -> pa.Array:
    return pc.utf8_lower(composed(paths))


def composed(texts: pa.Array) -> pa.Array:
    """One spelling for accented letters, which macOS writes as two characters."""
    accented = flags(pc.invert(pc.string_is_ascii(texts)))
    if not accented.any():
        return texts
    normal = [unicodedata.normalize("NFC", text) for text in texts.filter(accented).to_pylist()]
    return pc.replace_with_mask(texts, pa.array(accented), pa.array(normal, pa.string()))


def _list(folders: set[str]) -> tuple[pa.Array, pa.Array]:
    """The paths in these folders: those that are not links, and those that are."""
    found: tuple[list[str], list[str]] = ([], [])
    for folder in folders:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if is_text(entry.name):
                        found[entry.is_symlink()].append(f"{folder}/{entry.name}")
        except OSError:
            continue  # Its videos are reported as missing.
    return pa.array(found[0], pa.string()), pa.array(found[1], pa.string())


def is_text(name: str) -> bool:
    """False for a file name that is not valid UTF-8, which no manifest can hold."""
    return name.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in name)
