"""Whether the videos at hand are still those that a cache encoded. It writes to the workspace, never to a cache."""

import contextlib
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tmask_cache.cache.videos import Video
from tmask_cache.errors import UserError, VideoError
from tmask_cache.manifest.clips import Manifest
from tmask_cache.manifest.footage import NoImages, content_id, image_stats, stamp, stamp_of
from tmask_cache.system.progress import log, progress
from tmask_cache.system.records import Record
from tmask_cache.system.resources import cores
from tmask_cache.workspace import Workspace

# An overview asks the file system about this many images at most. Beyond that, it glances at each folder.
_MOST_IMAGES_IN_OVERVIEW = 50_000


class _Glance(NamedTuple):
    """While a folder and these of its images keep the stamp `seen`, all its images are taken to keep `whole`."""

    images: list[str]
    seen: str
    whole: tuple[int, str]


class _KnownSources(Record):
    """By video name. A stamp names one state of one file, so a note may be useless but is never wrong."""

    contents: dict[str, tuple[str, int]] = {}
    """A stamp that the cache does not know, with its content id."""
    glances: dict[str, _Glance] = {}


class SourceCheck:
    _of_manifest: "dict[int, SourceCheck]" = {}

    def __init__(self, workspace: Workspace, manifest: Manifest) -> None:
        self._file = workspace.root / "sources.json"
        self._path = manifest.path
        self._stamps: dict[tuple[str, bool], tuple[int, str] | None] = {}
        self._unsaved = False

    @classmethod
    def shared(cls, workspace: Workspace, manifest: Manifest) -> "SourceCheck":
        """A command loads its manifest once, so it looks at each video once, for any number of runs."""
        if id(manifest) not in cls._of_manifest:
            # It holds a copy, or the manifest would never be freed.
            cls._of_manifest[id(manifest)] = cls(workspace, replace(manifest))
            weakref.finalize(manifest, cls._of_manifest.pop, id(manifest))
        return cls._of_manifest[id(manifest)]

    def replaced(self, videos: Sequence[Video], overview: bool = False) -> list[str]:
        """The names of those that are at hand with other content. An `overview` computes nothing from the tokens."""
        images = sum(len(video.microseconds) for video in videos if video.outside_fps)
        many = images > _MOST_IMAGES_IN_OVERVIEW
        found, touched = set(), []
        try:
            for video in videos:
                key = video.name, many and overview
                if key not in self._stamps:
                    self._stamps[key] = self._stamp(video.name, many and bool(video.outside_fps), overview)
                size, now = self._stamps[key] or (video.size, video.stamp)
                if size != video.size:
                    found.add(video.name)
                elif now != video.stamp:
                    touched.append((video, now))
            if touched:
                self._hash([(video.name, now) for video, now in touched])
        finally:
            self._save()
        for video, now in touched:
            if self._notes.contents.get(video.name) != (now, video.content):
                found.add(video.name)
        return [video.name for video in videos if video.name in found]

    def restamped(self, video: Video) -> Video:
        """With the stamp under which its content was last confirmed, if the files still have that."""
        noted, content = self._notes.contents.get(video.name, (video.stamp, None))
        if content != video.content or noted == video.stamp:
            return video
        return replace(video, stamp=noted) if self._stamp(video.name, False, False) == (video.size, noted) else video

    def seen_replaced(self, video: Video) -> bool:
        """Whether its file had other content when it was last hashed here. The file may be gone since."""
        return self._notes.contents.get(video.name, ("", video.content))[1] != video.content

    def _stamp(self, name: str, note_glance: bool, overview: bool) -> tuple[int, str] | None:
        """None for a video that is not at hand."""
        path = self._path(name)
        try:
            return self._folder_stamp(name, path, overview) if note_glance and path.is_dir() else stamp(path)
        except (OSError, NoImages):
            return None
        except VideoError:
            return -1, ""

    def _folder_stamp(self, name: str, folder: Path, overview: bool) -> tuple[int, str]:
        itself, noted = folder.stat(), self._notes.glances.get(name)
        if overview and noted:
            with contextlib.suppress(OSError):
                if stamp_of([itself, *((folder / image).stat() for image in noted.images)])[1] == noted.seen:
                    return noted.whole
        stats = image_stats(folder)
        images = [list(stats)[place] for place in (0, len(stats) // 2, -1)]
        glance = _Glance(images, stamp_of([itself, *(stats[image] for image in images)])[1], stamp_of(stats.values()))
        self._notes.glances[name] = glance
        self._unsaved |= glance != noted
        return glance.whole

    def _hash(self, stamps: list[tuple[str, str]]) -> None:
        contents = self._notes.contents
        unknown = [(name, now) for name, now in stamps if name not in contents or contents[name][0] != now]

        def note(name: str, now: str) -> None:
            try:
                contents[name] = now, content_id(self._path(name))
            except (OSError, VideoError) as error:
                raise UserError(
                    f"{self._path(name)} has been copied or changed, and cannot be read to tell which ({error}). "
                    "Make it readable, or move it away."
                ) from None

        self._unsaved |= bool(unknown)
        with ThreadPoolExecutor(cores()) as pool, progress("Checking videos", len(unknown), "videos") as advance:
            for _ in pool.map(note, *zip(*unknown, strict=True)):
                advance(1)

    @cached_property
    def _notes(self) -> _KnownSources:
        try:
            return _KnownSources.read(self._file)
        except (OSError, UserError):
            return _KnownSources()

    def _save(self) -> None:
        if self._unsaved:
            self._unsaved = False
            try:
                self._notes.write(self._file)
            except OSError as error:
                log.info(f"{self._file} cannot be written ({error.strerror}), so each command checks the videos anew.")
