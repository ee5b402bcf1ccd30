"""Zarr v3 arrays whose first axis is cut into files of rows, every row with a checksum.

This module owns the bytes on disk. It reads rows straight into the caller's memory, which is several times faster
than a Zarr library, is safe after a fork, and can tell a missing file from zeros. The tests read it all back with
zarr-python.
"""

import fcntl
import functools
import itertools
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from tmask_cache.system.files import replacing

_CHECKED_BYTES = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
# A row takes two buffers, and one `preadv` takes at most 1,024.
_ROWS_PER_READ = 512
_SECTOR_BYTES = 4096
_HUGE_PAGE_BYTES = 2**21


class Damage(Exception):
    """A file is absent or is not as it was written. The text completes a sentence that starts with its path."""

    def __init__(self, path: Path, what: str) -> None:
        super().__init__(f"{path} {what}")


def with_checksum(data: bytes) -> bytes:
    return data + google_crc32c.value(data).to_bytes(4, "little")


@functools.lru_cache(maxsize=1024)
def _footer(count: int, capacity: int, row_bytes: int) -> bytes:
    """Zarr's shard index: each row's offset and length, all ones for the rows that a shard does not hold."""
    entries = np.full((capacity, 2), 2**64 - 1, "<u8")
    entries[:count, 0] = np.arange(count) * (row_bytes + 4)
    entries[:count, 1] = row_bytes + 4
    return with_checksum(entries.tobytes())


def _read_direct(descriptor: int, buffers: list[Any], offset: int) -> None:
    """As `os.preadv`, but round Linux's page cache, which takes whole sectors and aligned memory."""
    skipped = offset % _SECTOR_BYTES
    size = math.ceil((skipped + sum(map(len, buffers))) / _SECTOR_BYTES) * _SECTOR_BYTES
    # NumPy asks for huge pages for an array of this size. The disk then fills a few large pieces, not many small ones.
    memory = np.empty(size + 2 * _HUGE_PAGE_BYTES, np.uint8)
    aligned = memory[-memory.ctypes.data % _HUGE_PAGE_BYTES :][:size]
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
        os.preadv(descriptor, [aligned.data], offset - skipped)
    except OSError:  # Not every file system allows it. A real fault shows again in the plain read.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
        os.preadv(descriptor, buffers, offset)
        return
    for buffer in buffers:
        buffer[:] = aligned[skipped : skipped + len(buffer)]
        skipped += len(buffer)


@dataclass(frozen=True)
class RowArray:
    folder: Path
    row_shape: tuple[int, ...]
    dtype: str
    axes: tuple[str, ...]
    shard_rows: int

    @functools.cached_property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * np.dtype(self.dtype).itemsize

    def file(self, shard: int) -> Path:
        return self.folder / f"c.{shard}{'.0' * len(self.row_shape)}"

    def empty(self, count: int) -> np.ndarray:
        return np.empty((count, *self.row_shape), self.dtype)

    def metadata(self, shards: int) -> str:
        """The text of zarr.json for an array of this many shards."""
        return json.dumps(
            {
                "zarr_format": 3,
                "node_type": "array",
                "shape": [shards * self.shard_rows, *self.row_shape],
                "data_type": self.dtype,
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [self.shard_rows, *self.row_shape]}},
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
                "dimension_names": ["frames", *self.axes],
                **self._encoding(),
            }
        )

    def _encoding(self) -> dict[str, Any]:
        sharding = {"chunk_shape": [1, *self.row_shape], "codecs": _CHECKED_BYTES, "index_codecs": _CHECKED_BYTES}
        codecs = [{"name": "sharding_indexed", "configuration": {**sharding, "index_location": "end"}}]
        return {"fill_value": "NaN" if self.dtype == "float16" else 0, "codecs": codecs}

    def resize(self, shards: int) -> None:
        with replacing(self.folder / "zarr.json") as partial:
            partial.write_text(self.metadata(shards))

    def shards(self) -> int:
        """How many shards the array spans."""
        path = self.folder / "zarr.json"
        try:
            text = path.read_text()
            shards = int(json.loads(text)["shape"][0]) // self.shard_rows
        except FileNotFoundError:
            raise Damage(path, "is missing") from None
        except (ValueError, LookupError, TypeError):
            raise Damage(path, "is not Zarr metadata") from None
        if text != self.metadata(shards):
            raise Damage(path, "has changed")
        return shards

    def write(self, shard: int, rows: np.ndarray) -> list[int]:
        """Write a shard, whole or not at all, and return its rows' checksums."""
        rows = np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)
        assert rows.shape[1] == self.row_bytes and len(rows) <= self.shard_rows
        checksums = [google_crc32c.value(row) for row in rows]
        with replacing(self.file(shard)) as partial, partial.open("wb") as file:
            for row, checksum in zip(rows, checksums, strict=True):
                file.write(row.data)
                file.write(checksum.to_bytes(4, "little"))
            file.write(_footer(len(rows), self.shard_rows, self.row_bytes))
        return checksums

    def read(
        self,
        shard: int,
        count: int,
        rows: list[int],
        checksums: list[int],
        targets: list[np.ndarray],
        direct: bool = False,
    ) -> None:
        """From a shard of `count` rows, read each row into its target's bytes. `checksums` are the index's."""
        path, stride = self.file(shard), self.row_bytes + 4
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            raise Damage(path, "is missing") from None
        stored = np.zeros((len(rows), 4), np.uint8)
        try:
            footer = _footer(count, self.shard_rows, self.row_bytes)
            if os.pread(descriptor, len(footer) + 1, count * stride) != footer:
                raise Damage(path, "is truncated or has a damaged table of contents")
            buffers: list[Any] = [buffer for pair in zip(targets, stored, strict=True) for buffer in pair]
            runs = [place for place, row in enumerate(rows) if not place % _ROWS_PER_READ or row != rows[place - 1] + 1]
            for start, end in itertools.pairwise([*runs, len(rows)]):
                (_read_direct if direct else os.preadv)(descriptor, buffers[2 * start : 2 * end], rows[start] * stride)
        finally:
            os.close(descriptor)
        for row, expected, target, in_file in zip(
            rows, checksums, targets, stored.view("<u4").ravel().tolist(), strict=True
        ):
            if not google_crc32c.value(target) == expected == in_file:
                raise Damage(path, f"fails its checksum in row {row}")


class IndexArray(RowArray):
    """int64 rows that are always read a whole shard at a time, so that one checksum covers the file. Unused: -1."""

    def _encoding(self) -> dict[str, Any]:
        return {"fill_value": -1, "codecs": _CHECKED_BYTES}

    def record(self, shard: int, rows: np.ndarray) -> None:
        entries = np.full((self.shard_rows, *self.row_shape), -1, "<i8")
        entries[: len(rows)] = rows
        with replacing(self.file(shard)) as partial:
            partial.write_bytes(with_checksum(entries.tobytes()))

    def entries(self, shard: int) -> np.ndarray:
        """The used rows of one shard."""
        path = self.file(shard)
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            raise Damage(path, "is missing") from None
        if len(data) != self.shard_rows * self.row_bytes + 4 or with_checksum(data[:-4]) != data:
            raise Damage(path, "is truncated or fails its checksum")
        entries = np.frombuffer(data[:-4], "<i8").reshape(self.shard_rows, -1)
        return entries[: np.count_nonzero(entries[:, 0] >= 0)]
