"""Segments as a table and as a picture. The picture records the table's checksum, so that an edit of it shows."""

import csv
import dataclasses
import io
import json
import zlib
from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

from tmask_cache.predict.segments import Segment
from tmask_cache.system.destinations import protect
from tmask_cache.system.files import no_formula, replacing
from tmask_cache.system.pictures import like_first_release, picture_note, save_picture

FORMAT_VERSION = 1
TABLES = (".csv", ".json")
_COLUMNS = [field.name for field in dataclasses.fields(Segment)]
_PICTURE_WIDTH = 1500
_MOST_INCHES = 60
_LONGEST_NAME = 48


def write_segments(table: Path, segments: Sequence[Segment], video: Path, run: str, overwrite: bool) -> None:
    """The table and its picture. If the disk has no room for both, neither is replaced."""
    rows, picture = [dataclasses.asdict(segment) for segment in segments], table.with_suffix(".png")
    described = {"format_version": FORMAT_VERSION, "video": str(video), "run": run, "segments": rows}
    content = (json.dumps(described, indent=2) + "\n" if table.suffix.lower() == ".json" else _as_csv(rows)).encode()
    if not overwrite:
        protect(table, lambda path: _unedited(path) or path.read_bytes() == content)
    checksums = (picture_note(picture) or {}) | {table.name: zlib.crc32(content)}
    title = f"{video.name}, labelled by {run}".encode(errors="replace").decode()
    with replacing(table) as partial_table, replacing(picture) as partial_picture:
        partial_table.write_bytes(content)
        save_picture(partial_picture, timeline(segments, title), checksums)


def _as_csv(rows: list[dict]) -> str:
    writer = csv.DictWriter(text := io.StringIO(), _COLUMNS)
    writer.writeheader()
    writer.writerows(
        row | {"label": no_formula(row["label"]), "confidence": round(row["confidence"], 4)} for row in rows
    )
    return text.getvalue()


def may_be_our_table(table: Path) -> bool:
    """Where no checksum tells, `write_segments` decides: it replaces the table if it has the same to write."""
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
    return start.startswith((_as_csv([]), f'{{\n  "format_version": {FORMAT_VERSION},\n  "video": '))


def class_colours(segments: Sequence[Segment]) -> dict[str, tuple[float, float, float]]:
    """For the labels that occur, in sorted order. The dark half of the palette is used first."""
    labels = sorted({segment.label for segment in segments})
    return {label: colormaps["tab20"](2 * n % 20 + n // 10 % 2)[:3] for n, label in enumerate(labels)}


def timeline(segments: Sequence[Segment], title: str) -> Figure:
    """A row for each label that occurs, and the confidence below."""
    colours = class_colours(segments)
    inches = min(_MOST_INCHES, 0.3 + 0.26 * len(colours))
    figure = Figure(figsize=(10, inches + 1.8), layout="constrained")
    rows, below = figure.subplots(2, sharex=True, height_ratios=[inches, 0.8])
    for row, (label, colour) in enumerate(colours.items()):
        spans = [(segment.start, segment.end - segment.start) for segment in segments if segment.label == label]
        # The outline keeps a segment in sight that is narrower than a pixel.
        rows.broken_barh(spans, (row - 0.38, 0.76), color=colour, linewidth=0.4)
    names = [label if len(label) <= _LONGEST_NAME else label[: _LONGEST_NAME - 1] + "…" for label in colours]
    rows.set_yticks(range(len(colours)), names, parse_math=False, usetex=False)
    rows.set_ylim(len(colours) - 0.4, -0.6)
    rows.set_title(title, parse_math=False, usetex=False, fontsize="medium")
    edges = [*(segment.start for segment in segments), segments[-1].end]
    below.stairs([segment.confidence for segment in segments], edges, fill=True, color="#7fa8cf")
    below.set(xlim=(0, edges[-1]), ylim=(0, 1), xlabel="Time (s)", ylabel="Confidence")
    for axes in (rows, below):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="x", alpha=0.25)
    return figure
