"""The cache's list of source videos: each name's content id and frame times."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tmask_cache.cache.layout import REPAIR
from tmask_cache.errors import CacheError
from tmask_cache.system.files import replacing

_COLUMNS = {"name": pa.string(), "id": pa.int64(), "size": pa.int64(), "stamp": pa.string(), "seek": pa.binary()}
_SCHEMA = pa.schema({**_COLUMNS, "microseconds": pa.large_list(pa.int64())})


@dataclass(frozen=True)
class Video:
    name: str
    id: int
    """63 bits of a hash of the content. The index knows a video by this, so names and dates can change freely."""
    size: int
    stamp: str
    """A digest of the file's size, dates and inode. While it holds, the content is not hashed again."""
    microseconds: np.ndarray
    seek: bytes
    """The decoder's notes on how to reach a frame."""


class Videos(Mapping[str, Video]):
    def __init__(self, path: Path) -> None:
        if (table := _sound_table(path)) is None:
            raise CacheError(f"{path}, the cache's list of videos, is missing or damaged. {REPAIR}")
        self._columns = {name: table[name].to_pylist() for name in ("id", "size", "stamp", "seek")}
        self._places = {name: place for place, name in enumerate(table["name"].to_pylist())}
        times = table["microseconds"].combine_chunks()
        self._times, self._offsets = times.values.to_numpy(), times.offsets.to_numpy()

    def __getitem__(self, name: str) -> Video:
        place = self._places[name]
        times = self._times[self._offsets[place] : self._offsets[place + 1]]
        return Video(name, microseconds=times, **{key: column[place] for key, column in self._columns.items()})

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def names_of(self, ids: Iterable[int]) -> list[str]:
        wanted = set(ids)
        return [name for name, place in self._places.items() if self._columns["id"][place] in wanted]


def write_videos(path: Path, videos: Iterable[Video]) -> None:
    listed = sorted(videos, key=lambda video: video.name)
    columns = {name: [getattr(video, name) for video in listed] for name in _SCHEMA.names}
    table = pa.table(columns, _SCHEMA)
    encodings = {"microseconds.list.element": "DELTA_BINARY_PACKED"}
    options = {"store_schema": False, "use_dictionary": False, "write_statistics": False, "column_encoding": encodings}
    with replacing(path) as partial, pq.ParquetWriter(partial, _SCHEMA, write_page_checksum=True, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"content_sha256": _content_digest(table)})


def _content_digest(table: pa.Table) -> bytes:
    """Of the values, since Parquet's page checksums leave out the footer that says how to read them."""
    times = table["microseconds"].combine_chunks()
    whole = hashlib.sha256(repr([table[name].to_pylist() for name in _COLUMNS if name != "seek"]).encode())
    for part in (*table["seek"].to_pylist(), times.offsets.to_numpy().astype("<i8"), times.values.to_numpy()):
        whole.update(part)
    return whole.hexdigest().encode()


def _sound_table(path: Path) -> pa.Table | None:
    data = path.read_bytes() if path.exists() else b""
    try:
        file = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
        if stated := file.metadata.metadata.get(b"checksum", b"").removeprefix(b"sha256:"):
            # Format version 1: the hash of the file, with zeros in the hash's place.
            return (
                file.read() if hashlib.sha256(data.replace(stated, b"0" * 64)).hexdigest().encode() == stated else None
            )
        table = file.read()
        return table if _content_digest(table) == file.metadata.metadata[b"content_sha256"] else None
    except (pa.ArrowException, OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
