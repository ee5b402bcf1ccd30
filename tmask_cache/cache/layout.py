"""The files of one cache, and its description. docs/formats.md has the same in prose."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from tmask_cache.cache.identity import Identity
from tmask_cache.cache.settings import PIXELS
from tmask_cache.cache.shards import IndexArray, RowArray
from tmask_cache.errors import CacheError
from tmask_cache.settings import Sampling
from tmask_cache.system.files import check_version, digest, write_json

FORMAT_VERSION = 3
"""Version 2 knows no pixels, windows or regions. Version 1 also lacks the identity's `blocks` and `grey_ranges`, and
its list of videos has no `reading` and another checksum. All are read."""
REPAIR = "Run `tmask-cache verify --repair`, and then extract what it dropped."
DESCRIPTIONS = ("records/zarr.json", "zarr.json")
"""The description is kept twice: it is the one thing that repair could not otherwise rebuild."""

_SHARD_BYTES = 64 * 2**20
_MOST_SHARD_ROWS = 256
# A GPU can fill a shard in less than filelock's usual wait between attempts.
_LOCK_POLL_SECONDS = 0.005


def shard_rows(identity: Identity) -> int:
    """Frames in each shard of a new cache."""
    return max(1, min(_MOST_SHARD_ROWS, _SHARD_BYTES // (identity.patches * identity.dim)))


class Measured(NamedTuple):
    """The 16-bit range of a view."""

    grey_range: tuple[int, int]
    clips: dict[str, int]
    """The clips that it was measured on, each with the content id of its video."""


@dataclass(frozen=True)
class Layout:
    path: Path
    identity: Identity
    shard_rows: int
    samplings: tuple[Sampling, ...] = ()
    measured_on: dict[str, dict[str, int]] = field(default_factory=dict)
    """By view: the clips behind the identity's `grey_ranges`."""

    @classmethod
    def new(cls, path: Path, identity: Identity) -> "Layout":
        return cls(path, identity, shard_rows(identity))

    @classmethod
    def read(cls, path: Path, file: str = "zarr.json") -> "Layout":
        try:
            content = json.loads((path / file).read_bytes())
            described = content["attributes"]
            sound = content == _group({key: value for key, value in described.items() if key != "checksum"})
        except (FileNotFoundError, NotADirectoryError):
            raise CacheError(
                f"{path} has no {file}, so it is not a token cache, or a damaged one. If damaged: {REPAIR}"
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            sound = False
        if not sound:
            raise CacheError(f"{path / file} is damaged. {REPAIR}")
        if described["format_version"] not in (1, 2):
            check_version(path, described["format_version"], FORMAT_VERSION)
        samplings = tuple(Sampling(**sampling) for sampling in described["samplings"])
        identity = Identity(**described["identity"])
        return cls(path, identity, described["shard_rows"], samplings, described.get("measured_on", {}))

    def write(self) -> None:
        described = {
            "format_version": FORMAT_VERSION,
            "fingerprint": self.identity.fingerprint,
            "identity": asdict(self.identity),
            "shard_rows": self.shard_rows,
            "samplings": [sampling.model_dump() for sampling in self.samplings],
            "measured_on": self.measured_on,
            "index_columns": ["video", "variant", "frame", *(f"{name}_crc32c" for name in self.arrays)],
        }
        for file in DESCRIPTIONS:
            write_json(self.path / file, _group(described))

    def serving(self, sampling: Sampling) -> "Layout":
        return replace(self, samplings=tuple(dict.fromkeys([*self.samplings, sampling.canonical()])))

    @property
    def measured(self) -> dict[str, Measured]:
        ranges = self.identity.grey_ranges or {}
        return {view: Measured((low, high), self.measured_on[view]) for view, (low, high) in ranges.items()}

    def with_measured(self, measured: Mapping[str, Measured]) -> "Layout":
        views = self.measured | dict(measured)
        identity = replace(self.identity, grey_ranges={view: list(one.grey_range) for view, one in views.items()})
        return replace(self, identity=identity, measured_on={view: one.clips for view, one in views.items()})

    def with_depth(self, blocks: int | None) -> "Layout":
        return replace(self, identity=replace(self.identity, blocks=self.identity.blocks or blocks))

    @cached_property
    def arrays(self) -> dict[str, RowArray]:
        if self.identity.is_pixels:
            shape = self.identity.image_size, self.identity.image_size, 3
            return {PIXELS: RowArray(self.path / PIXELS, shape, "uint8", ("height", "width", "rgb"), self.shard_rows)}
        patches, dim, storage = self.identity.patches, self.identity.dim, self.identity.storage
        shapes = {"tokens": (patches, storage, "patches"), "pooled": (2, "float16", "cls_mean")}
        if storage == "uint8":
            shapes["scale"] = (2, "float16", "minimum_step")
        return {
            name: RowArray(self.path / name, (length, dim), dtype, (axis, "dim"), self.shard_rows)
            for name, (length, dtype, axis) in shapes.items()
        }

    @cached_property
    def index(self) -> IndexArray:
        return IndexArray(self.path / "index", (3 + len(self.arrays),), "int64", ("columns",), self.shard_rows)

    @property
    def frame_bytes(self) -> int:
        return sum(array.row_bytes + 20 for array in self.arrays.values()) + self.index.row_bytes

    @property
    def videos(self) -> Path:
        return self.path / "records" / "videos.parquet"

    @property
    def claims(self) -> Path:
        return self.path / "records" / "claims"

    def claimed(self) -> set[int]:
        """The shards that a writer has begun and not finished."""
        return {int(file.stem) for file in self.claims.glob("[0-9]*.npy")}

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Held briefly by whoever changes the list of shards, of videos or of samplings."""
        with FileLock(self.path / "records" / "lock").acquire(poll_interval=_LOCK_POLL_SECONDS):
            yield

    def resize(self, shards: int) -> None:
        # The index goes last: its length is the number of shards.
        for array in (*self.arrays.values(), self.index):
            array.resize(shards)


def _group(described: dict[str, Any]) -> dict[str, Any]:
    return {"zarr_format": 3, "node_type": "group", "attributes": {**described, "checksum": digest(described)}}
