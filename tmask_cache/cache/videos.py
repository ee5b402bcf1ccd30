"""The cache's list of source videos: each name's content id and frame times."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tmask_cache.cache.layout import REPAIR
from tmask_cache.cache.regions import Region
from tmask_cache.errors import CacheError
from tmask_cache.system.files import digest, replacing

IMAGES_FPS = 30
BARE_STREAM_FPS = 25
"""What FFmpeg takes for a stream that states no rate."""
GreyRange = tuple[int, int]
"""The values of a 16-bit source that become black and white."""

_BARE_SUFFIXES = (".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg", ".obu")
_COLUMNS = {"name": pa.string(), "id": pa.int64(), "size": pa.int64(), "stamp": pa.string(), "seek": pa.binary()}
_SCHEMA = pa.schema({**_COLUMNS, "reading": pa.string(), "microseconds": pa.large_list(pa.int64())})


class Reading(NamedTuple):
    """A source's content, and all else that decides which frames come of it."""

    content: int
    """63 bits of a hash of the source's bytes."""
    frames: str = ""
    """Which frames are taken, unless those of the first stream or of each image's first page."""
    nominal_fps: float | None = None
    """For a source that states no rate: the one that spaces its frames until a rate is given."""
    deep_grey: bool = False
    fps: float | None = None
    """The given rate, where it takes the place of another nominal one."""
    grey_range: GreyRange | None = None
    region: Region | None = None

    @property
    def id(self) -> int:
        """A source that is read as the first release read it keeps that release's id, and so its tokens and runs."""
        departures = [self.frames, self.fps, self.grey_range, *([self.region] if self.region else [])]
        return int(digest([self.content, departures]), 16) >> 1 if any(departures) else self.content


@dataclass(frozen=True)
class Video:
    name: str
    id: int
    """From the content and how it is read. The index knows a video by this, so names and dates can change freely."""
    size: int
    stamp: str
    """A digest of the file's size, dates and inode. While it holds, the content is not hashed again."""
    microseconds: np.ndarray
    seek: bytes
    """The decoder's notes on how to reach a frame."""
    reading: Reading | None = None
    """None until `extract` has looked again at a video that format 1 recorded."""

    @property
    def content(self) -> int:
        return self.reading.content if self.reading else self.id

    @property
    def region(self) -> Region | None:
        return self.reading.region if self.reading else None

    @property
    def uncropped_id(self) -> int:
        """The same in caches of any regions."""
        return self.reading._replace(region=None).id if self.reading and self.region else self.id

    @property
    def outside_fps(self) -> float | None:
        """The given or nominal rate behind `microseconds`. None if the source states its times."""
        if self.reading:
            return self.reading.fps or self.reading.nominal_fps
        # Format 1 shows a folder of images by a seek index that is a tag alone. Of a bare stream it leaves a doubt,
        # which `extract` settles.
        if self.name.lower().endswith(_BARE_SUFFIXES) and 10**6 // BARE_STREAM_FPS in self.microseconds[1:2]:
            return BARE_STREAM_FPS
        return IMAGES_FPS if self.seek == b"tmask-seek 1\n" else None


class Videos(Mapping[str, Video]):
    def __init__(self, path: Path) -> None:
        if (table := _sound_table(path)) is None:
            raise CacheError(f"{path}, the cache's list of videos, is missing or damaged. {REPAIR}")
        self._columns = {name: table[name].to_pylist() for name in ("id", "size", "stamp", "seek")}
        self._places = {name: place for place, name in enumerate(table["name"].to_pylist())}
        self._table = table
        times = table["microseconds"].combine_chunks()
        self._times, self._offsets = times.values.to_numpy(), times.offsets.to_numpy()

    @cached_property
    def _readings(self) -> list[Reading | None]:
        if "reading" not in self._table.column_names:
            return [None] * len(self)
        listed = json.loads(f"[{','.join(self._table['reading'].to_pylist())}]")
        return [fields and Reading(*fields[:5], *(last and tuple(last) for last in fields[5:])) for fields in listed]

    def __getitem__(self, name: str) -> Video:
        place = self._places[name]
        times = self._times[self._offsets[place] : self._offsets[place + 1]]
        stored = {key: column[place] for key, column in self._columns.items()}
        return Video(name, microseconds=times, reading=self._readings[place], **stored)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    @property
    def ids(self) -> np.ndarray:
        return np.array(self._columns["id"], np.int64)

    def names_of(self, ids: Iterable[int]) -> list[str]:
        wanted = set(ids)
        return [name for name, place in self._places.items() if self._columns["id"][place] in wanted]


def write_videos(path: Path, videos: Iterable[Video]) -> None:
    listed = sorted(videos, key=lambda video: video.name)
    columns = {name: [getattr(video, name) for video in listed] for name in _SCHEMA.names}
    table = pa.table(columns | {"reading": [json.dumps(reading) for reading in columns["reading"]]}, _SCHEMA)
    encodings = {"microseconds.list.element": "DELTA_BINARY_PACKED"}
    options = {"store_schema": False, "use_dictionary": False, "write_statistics": False, "column_encoding": encodings}
    with replacing(path) as partial, pq.ParquetWriter(partial, _SCHEMA, write_page_checksum=True, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"content_sha256": _content_digest(table)})


def _content_digest(table: pa.Table) -> bytes:
    """Of the values, since Parquet's page checksums leave out the footer that says how to read them."""
    times = table["microseconds"].combine_chunks()
    plain = [name for name in ("name", "id", "size", "stamp", "reading") if name in table.column_names]
    whole = hashlib.sha256(repr([table[name].to_pylist() for name in plain]).encode())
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
