"""Reading a token cache. What is absent or damaged raises; nothing reads as zeros."""

import fcntl
import itertools
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from tmask_cache.cache.identity import Identity
from tmask_cache.cache.index import STEP_BITS, Index, make_keys, window_keys
from tmask_cache.cache.layout import REPAIR, Layout
from tmask_cache.cache.settings import PIXELS, Encoding
from tmask_cache.cache.shards import Damage, RowArray
from tmask_cache.cache.videos import Video, Videos
from tmask_cache.errors import CacheError, UserError, some
from tmask_cache.system.command_line import command_line
from tmask_cache.system.files import PathLike, user_path


class _ReadLock:
    """A shared lock on a folder while this object lives. It writes nothing, and a pickled copy takes its own."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        with suppress(OSError):  # Some file systems have no locks.
            descriptor = os.open(folder, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return _ReadLock, (self._folder,)


class TokenCache:
    """A snapshot of a cache. It keeps no file position, so threads and forked workers can share it."""

    def __init__(self, path: PathLike) -> None:
        self.path = user_path(path)
        self.layout = Layout.read(self.path)
        self.identity: Identity = self.layout.identity
        self._lock: _ReadLock | None = None

    def hold(self) -> Self:
        """Make `remove` refuse the cache for as long as this object lives. The first `read` does so too."""
        self._lock = self._lock or _ReadLock(self.path)
        return self

    def require_tokens(self) -> Self:
        if self.identity.is_pixels:
            raise UserError(
                f"The cache {self.path.name} holds pixels, and this needs a backbone's tokens. Choose a token cache, "
                f"or make one with `{command_line('extract', backbone=Encoding().backbone)}`."
            )
        return self

    @cached_property
    def index(self) -> Index:
        return Index(self.layout)

    @cached_property
    def videos(self) -> Videos:
        """The videos by their names in the manifest."""
        return Videos(self.layout.videos)

    def frames(self, video: str, variant: int = 0) -> np.ndarray:
        """The source frame numbers that the cache holds of a video, ascending."""
        if self.identity.by_window:
            raise CacheError(
                f"The cache {self.path.name} holds windows, not single frames. Give `tokens` the frames of a window, "
                "or read the clips with `ClipDataset`."
            )
        found = self._video(video)
        self.index.refuse_damage(f"The frames of {video} cannot be listed")
        every = np.arange(len(found.microseconds))
        return every[self.index.rows(make_keys(found.id, variant, every)) >= 0]

    def plain_rows(self, video: str) -> np.ndarray:
        """The rows of a video without its variants: by frame, or else window by window."""
        if not self.identity.by_window:
            return self.rows(video, self.frames(video))
        self.index.refuse_damage(f"The windows of {video} cannot be listed")
        rows, videos = self._plain_steps
        found = self._video(video).id
        return rows[np.searchsorted(videos, found) : np.searchsorted(videos, found, "right")]

    @cached_property
    def _plain_steps(self) -> tuple[np.ndarray, np.ndarray]:
        """Their rows by video, window's first frame and step, and the video of each. A window's rows lie together."""
        entries = self.index.entries
        rows = self.index.used[entries[self.index.used, 1] >> STEP_BITS & 1 == 0]
        rows = rows[np.lexsort((entries[rows - self.steps(rows), 2], entries[rows, 0]))]
        return rows, entries[rows, 0]

    def steps(self, rows: np.ndarray) -> np.ndarray:
        """Of a video backbone's rows: each one's number in its window."""
        return self.index.entries[rows, 1] % 2**STEP_BITS

    def seconds(self, video: str, frames: Sequence[int] | np.ndarray) -> np.ndarray:
        """When each frame is shown, from the video's start."""
        return self._video(video).microseconds[np.asarray(frames, np.int64)] / 1e6

    def tokens(self, video: str, frames: Sequence[int] | np.ndarray, variant: int = 0) -> np.ndarray:
        """float32 patch tokens [frames, patches, dim] of the given source frames.

        For a video backbone, give all the frames of one cached window. The first axis is then its time steps.
        """
        return self.tokens_in(self.rows(video, frames, variant))

    def tokens_in(self, rows: np.ndarray) -> np.ndarray:
        import torch

        from tmask_cache.cache.quantise import dequantise

        scale = torch.from_numpy(self.read("scale", rows)) if "scale" in self.layout.arrays else None
        return dequantise(torch.from_numpy(self.read("tokens", rows)), scale).numpy()

    def pooled(self, video: str, frames: Sequence[int] | np.ndarray, variant: int = 0) -> np.ndarray:
        """float32 [frames, 2, dim]: each frame's CLS token and its mean patch token."""
        return self.read("pooled", self.rows(video, frames, variant)).astype(np.float32)

    def pixels(self, video: str, frames: Sequence[int] | np.ndarray, variant: int = 0) -> np.ndarray:
        """Of a pixel cache: uint8 RGB [frames, size, size, 3]."""
        if not self.identity.is_pixels:
            command = command_line("extract", backbone=PIXELS)
            raise UserError(f"The cache {self.path.name} holds tokens. For pixels, run `{command}`.")
        return self.read(PIXELS, self.rows(video, frames, variant))

    def rows(self, video: str, frames: Sequence[int] | np.ndarray, variant: int = 0) -> np.ndarray:
        numbers = np.asarray(frames)
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            raise CacheError(f"Frames of {video} must be a list of whole numbers, not {frames!r}.")
        found = self._video(video)
        keys = make_keys(found.id, variant, numbers.astype(np.int64))
        if self.identity.by_window and len(keys):
            if ((rows := self.index.rows(window_keys(keys[None], self.identity.tubelet)[0])) >= 0).all():
                return rows
            absent = f"The cache {self.path.name} has no window of the frames {some(numbers)} of {video}"
            self.index.refuse_damage(absent)
            raise CacheError(f"{absent}. Give all the frames of one, or extract with a sampling that has this window.")
        rows = self.index.rows(keys)
        if (rows < 0).any():
            absent = f"Frames {some(numbers[rows < 0])} of {video} are not in the cache {self.path.name}"
            self.index.refuse_damage(absent)
            raise CacheError(
                f"{absent}. The video has {len(found.microseconds):,} frames, and `frames(video)` lists the cached "
                "ones. Extract with a sampling that includes these."
            )
        return rows

    def read(self, array: str, rows: np.ndarray, out: np.ndarray | None = None, direct: bool = False) -> np.ndarray:
        """Rows of `tokens`, `scale`, `pooled` or `pixels` in their stored type, each checked against its checksum.

        `direct` bypasses the system's file cache, which only slows the reading of data that it cannot keep.
        """
        if array != PIXELS:
            self.require_tokens()
        source = self.hold().layout.arrays[array]
        out = source.empty(len(rows)) if out is None else out
        targets = out.view(np.uint8).reshape(len(rows), source.row_bytes)
        checksums = self.index.entries[rows, 3 + list(self.layout.arrays).index(array)]
        shards, offsets = np.divmod(rows, source.shard_rows)
        edges = [*np.flatnonzero(shards[1:] != shards[:-1]) + 1, len(rows)] if len(rows) else []
        for start, end in itertools.pairwise([0, *edges]):
            wanted = offsets[start:end].tolist(), checksums[start:end].tolist(), list(targets[start:end]), direct
            self._read_shard(source, int(shards[start]), wanted, rows)
        return out

    def check_shards(self, rows: np.ndarray) -> None:
        """Raise if a file that holds any of these rows is missing or truncated. This reads no tokens."""
        for shard in np.flatnonzero(np.bincount(rows // self.layout.shard_rows)).tolist():
            for source in self.layout.arrays.values():
                self._read_shard(source, shard, ([], [], [], False), rows)

    def _read_shard(
        self, source: RowArray, shard: int, wanted: tuple[list, list, list, bool], rows: np.ndarray
    ) -> None:
        try:
            source.read(shard, int(self.index.counts[shard]), *wanted)
        except Damage as damage:
            names = self.videos.names_of(self.index.entries[rows[rows // source.shard_rows == shard], 0].tolist())
            held = PIXELS if self.identity.is_pixels else "tokens"
            raise CacheError(f"The {held} of {some(names)} cannot be read: {damage}. {REPAIR}") from None

    def _video(self, name: str) -> Video:
        try:
            return self.videos[name.replace("\\", "/")]
        except KeyError:
            raise CacheError(
                f"The cache {self.path.name} has no video {name!r}. It has: {some(self.videos, 3) or 'none'}. "
                "Name the video as the manifest does, or extract it."
            ) from None


def open_cache(path: PathLike) -> TokenCache:
    """Open the cache at `path`, which is the `cache` that `extract` reports."""
    return TokenCache(path)
