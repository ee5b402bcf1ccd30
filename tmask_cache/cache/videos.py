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

# Parquet's own checksums leave out its footer, so a hash of the whole file is written into a blank in that footer.
_SEAL = b"sha256:"
_BLANK = b"0" * 64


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
        data = path.read_bytes() if path.exists() else b""
        at = data.rfind(_SEAL) + len(_SEAL)
        if hashlib.sha256(data[:at] + _BLANK + data[at + 64 :]).hexdigest().encode() != data[at : at + 64]:
            raise CacheError(f"{path}, the cache's list of videos, is missing or damaged. {REPAIR}")
        table = pq.ParquetFile(pa.BufferReader(data)).read()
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
    types = {"name": pa.string(), "id": pa.int64(), "size": pa.int64(), "stamp": pa.string(), "seek": pa.binary()}
    types["microseconds"] = pa.large_list(pa.int64())
    table = pa.table({key: pa.array([getattr(video, key) for video in listed], kind) for key, kind in types.items()})
    sink = pa.BufferOutputStream()
    encodings = {"microseconds.list.element": "DELTA_BINARY_PACKED"}
    options = {"store_schema": False, "use_dictionary": False, "write_statistics": False, "column_encoding": encodings}
    with pq.ParquetWriter(sink, table.schema, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"checksum": _SEAL + _BLANK})
    data = sink.getvalue().to_pybytes()
    at = data.rfind(_SEAL) + len(_SEAL)
    with replacing(path) as partial:
        partial.write_bytes(data[:at] + hashlib.sha256(data).hexdigest().encode() + data[at + 64 :])
