"""A video's segments, probabilities and picture. The picture records the table's checksum, so that an edit shows."""

import csv
import dataclasses
import io
import json
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from tmask_cache.errors import UserError
from tmask_cache.manifest.importers.predicted import Written
from tmask_cache.manifest.store import earlier_manifest
from tmask_cache.predict.model import Card
from tmask_cache.predict.segments import Probabilities, Segment
from tmask_cache.predict.timeline import timeline
from tmask_cache.predict.tools import as_elan, as_label_studio, as_webvtt, video_link
from tmask_cache.system.destinations import destination, protect
from tmask_cache.system.files import PathLike, no_formula, replacing, user_path
from tmask_cache.system.pictures import like_first_release, picture_note, save_picture
from tmask_cache.workspace import Workspace

FORMAT_VERSION = 1
TABLES = (".csv", ".json")
"""What the first release wrote."""
_COLUMNS = [field.name for field in dataclasses.fields(Segment)]
_ARRAYS = ("format_version", "classes", "frames", "seconds", "probabilities")
_PICTURE_WIDTH = 1500
# In the picture's note, beside the tables' names, none of which can hold a slash.
_MADE = "/made"


def _as_csv(segments: Sequence[Segment], *_: object) -> bytes:
    writer = csv.DictWriter(text := io.StringIO(), _COLUMNS)
    writer.writeheader()
    writer.writerows(
        dataclasses.asdict(one) | {"label": no_formula(one.label), "confidence": round(one.confidence, 4)}
        for one in segments
    )
    return text.getvalue().encode()


def _as_json(segments: Sequence[Segment], video: Path, out: Path, model: str, classes: Sequence[str]) -> bytes:
    rows = list(map(dataclasses.asdict, segments))
    described = {"format_version": FORMAT_VERSION, "video": str(video), "run": model, "segments": rows}
    return (json.dumps(described, indent=2) + "\n").encode()


FORMATS: dict[str, tuple[str, Callable[[Sequence[Segment], Path, Path, str, Sequence[str]], bytes]]] = {
    "csv": (".csv", _as_csv),
    "json": (".json", _as_json),
    "elan": (".eaf", as_elan),
    "label-studio": (".json", as_label_studio),
    "webvtt": (".vtt", as_webvtt),
}


def table_name(stem: str, format: str | None) -> str:
    """What a video's segments are called where the user does not say."""
    return f"{stem}-segments{_suffix(format or 'csv')}"


def _suffix(format: str) -> str:
    if format not in FORMATS:
        raise UserError(f"There is no format {format!r}. Give --format one of: {', '.join(FORMATS)}.")
    return FORMATS[format][0]


def imported_files(workspace: Workspace) -> set[Path]:
    manifest = earlier_manifest(workspace)
    sources = [manifest.source, *(file.path for file in manifest.source_files)] if manifest else []
    return {source.resolve() for source in sources if source}


@dataclass(frozen=True)
class Outputs:
    table: Path
    format: str
    overwrite: bool

    @property
    def picture(self) -> Path:
        return self.table.with_suffix(".png")

    @property
    def arrays(self) -> Path:
        return self.table.with_suffix(".npz")

    @classmethod
    def checked(
        cls, out: PathLike, format: str | None, inputs: Iterable[Path], imported: set[Path], overwrite: bool
    ) -> Self:
        """Without a `format`, the file's ending says which."""
        by_suffix = {_suffix(name): name for name in ([format] if format else reversed(FORMATS))}
        inputs, suffixes = tuple(inputs), sorted(by_suffix, key=lambda suffix: (suffix not in TABLES, suffix))
        destination(out, suffixes, inputs, lambda t: _may_be_our_table(t) and t.resolve() not in imported, overwrite)
        found = cls(user_path(out), by_suffix[user_path(out).suffix.lower()], overwrite)
        destination(found.picture, (".png",), inputs, is_our_timeline, overwrite)
        destination(found.arrays, (".npz",), inputs, _are_our_arrays, overwrite)
        return found

    def write(self, segments: Sequence[Segment], found: Probabilities, video: Path, card: Card, origin: str) -> None:
        """If the disk has no room for all three, none is replaced. `origin` stands for all that decided them."""
        table, content = self.table, FORMATS[self.format][1](segments, video, self.table, card.name, card.classes)
        if not self.overwrite:
            protect(table, lambda path: _unedited(path) or path.read_bytes() == content)
        made = {"origin": origin, "format": self.format, "segments": list(map(dataclasses.astuple, segments))}
        note = (picture_note(self.picture) or {}) | {table.name: zlib.crc32(content), _MADE: made}
        if self.format in ("csv", "json"):
            edges = [(one.start_frame, one.start) for one in segments] + [(segments[-1].end_frame, segments[-1].end)]
            written = Written(
                video=video_link(video, table), frames=[f for f, _ in edges], seconds=[s for _, s in edges]
            )
            note[Written.key(self.format)] = written.model_dump()
        title = f"{video.name}, labelled by {card.name}".encode(errors="replace").decode()
        values = (FORMAT_VERSION, card.classes, found.frames, found.seconds, found.values)
        # The picture takes its place last, since it says that the video is finished.
        with replacing(self.picture) as picture, replacing(table) as text, replacing(self.arrays) as arrays:
            text.write_bytes(content)
            with arrays.open("wb") as file:
                np.savez(file, **dict(zip(_ARRAYS, values, strict=True)))  # type: ignore[arg-type]
            save_picture(picture, timeline(segments, found, card.classes, title), note)

    def finished(self, origin: str) -> list[Segment] | None:
        """The segments as they were written, if these files are from this origin. The table may have been edited."""
        made = (picture_note(self.picture) or {}).get(_MADE, {})
        same = (made.get("origin"), made.get("format")) == (origin, self.format)
        whole = same and self.table.exists() and self.arrays.exists()
        return [Segment(*values) for values in made["segments"]] if whole else None


def _are_our_arrays(path: Path) -> bool:
    with np.load(path, allow_pickle=False) as arrays:
        return tuple(arrays) == _ARRAYS


def _may_be_our_table(table: Path) -> bool:
    """Where no checksum tells, `write` decides: it replaces the table if it has the same to write."""
    return _unedited(table) if table.name in (picture_note(table.with_suffix(".png")) or {}) else _has_our_form(table)


def is_our_timeline(picture: Path) -> bool:
    tables = (table for suffix in TABLES if (table := picture.with_suffix(suffix)).exists())
    released = like_first_release(picture, _PICTURE_WIDTH)
    return any(map(_has_our_form, tables)) if released else picture_note(picture) is not None


def _unedited(table: Path) -> bool:
    picture = table.with_suffix(".png")
    if like_first_release(picture, _PICTURE_WIDTH):
        # It recorded no checksum, but drew the picture after the table.
        return _has_our_form(table) and table.stat().st_mtime_ns < picture.stat().st_mtime_ns
    return (picture_note(picture) or {}).get(table.name) == zlib.crc32(table.read_bytes())


def _has_our_form(table: Path) -> bool:
    with table.open("rb") as file:
        start = file.read(100).decode(errors="replace")
    return start.startswith((_as_csv([]).decode(), f'{{\n  "format_version": {FORMAT_VERSION},\n  "video": '))
