"""The CSV and JSON that `predict` writes, as they are or corrected."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from tmask_cache.manifest.clips import UNKNOWN
from tmask_cache.manifest.columns import ALIASES, Columns
from tmask_cache.manifest.importers.linked import NAMESAKE, Span, annotations, linked_video
from tmask_cache.manifest.importers.table import Annotations
from tmask_cache.manifest.sheet import Sheet
from tmask_cache.system.files import no_formula
from tmask_cache.system.pictures import picture_note

_COLUMNS = ("label", "start", "end", "start_frame", "end_frame", "confidence")


class Written(BaseModel, defer_build=True):
    """What the timeline beside a table notes of it: the video, which a CSV lacks, and the edges before any edit."""

    video: str
    """From the table's folder, as in a URL."""
    frames: list[int]
    seconds: list[float]

    @staticmethod
    def key(format: str) -> str:
        return f"/{format}"


class _Document(BaseModel, defer_build=True):
    video: str
    segments: list[dict[str, Any]]


def read_table(sheet: Sheet, root: Path, chosen: Columns) -> Annotations | None:
    """With a column for the video, or with `--column`, it is a table like any other."""
    headers = {name: header for name in _COLUMNS if (header := sheet.find(name))}
    if chosen or len(headers) < len(_COLUMNS) or sheet.find("video", *ALIASES["video"]):
        return None
    added = {header: cells for header, cells in sheet.columns.items() if header not in headers.values()}
    return _read(sheet.named(headers), root, "csv", [], added)


def read_json(path: Path, content: Any, root: Path) -> Annotations | None:
    if not isinstance(content, dict) or not content.keys() >= {"video", "run", "segments"}:
        return None
    document = _Document.model_validate(content)
    rows = [[segment.get(name) for name in _COLUMNS] for segment in document.segments]
    return _read(Sheet.of_rows(path, _COLUMNS, rows), root, "json", [document.video], {})


def _read(sheet: Sheet, root: Path, format: str, links: list[str], added: dict[str, pa.Array]) -> Annotations:
    """`added` are the user's own columns, such as a subject or a part."""
    note = (picture_note(sheet.path.with_suffix(".png")) or {}).get(Written.key(format))
    written = Written.model_validate(note) if note else None
    links = [*links, unquote(written.video)] if written else links
    notes = [] if written else ["its timeline is not beside it, so `start` and `end` are read, and not the frames."]
    notes += [NAMESAKE] * (not links)
    starts, ends = _seconds(sheet.without_thousands("end"), written)
    labels = [_as_named(cell) for cell in sheet.text("label").fill_null("").to_pylist()]
    spans = list(map(Span, labels, starts.tolist(), ends.tolist()))
    found = annotations(sheet.path, "segments of `predict`", linked_video(sheet.path, links, root), spans, notes)
    kept = np.flatnonzero(list(map(bool, labels)))
    columns = {header: cells.take(kept) for header, cells in added.items()} | found.sheet.columns
    return replace(found, sheet=replace(found.sheet, columns=columns, rows=sheet.rows[kept], row_word=sheet.row_word))


def _seconds(sheet: Sheet, written: Written | None) -> np.ndarray:
    """[2, rows]. Each edge is given twice and people correct one, so frames count where they have changed."""
    seconds = np.array([column.to_numpy(zero_copy_only=False) for column in sheet.decimals("start", "end")])
    if written:
        frames = np.array([sheet.integers(name).to_numpy(zero_copy_only=False) for name in _COLUMNS[3:5]], float)
        before = set(zip(written.frames, written.frames[1:], strict=False))
        changed = np.array([tuple(pair) not in before for pair in frames.T]) & ~np.isnan(frames)
        sheet.refuse("end_frame", frames[1] > written.frames[-1], f"at most {written.frames[-1]}, where the video ends")
        # A row's other edge may have been moved in seconds alone.
        changed &= ~np.isin(frames, written.frames) | np.isin(seconds.round(2), np.round(written.seconds, 2))
        seconds = np.where(changed, np.interp(frames, written.frames, written.seconds), seconds)
    for name, values in zip(("start", "end"), seconds, strict=True):
        sheet.refuse(name, ~(values >= 0), "seconds from 0")
    sheet.refuse("end", seconds[1] <= seconds[0], "an end after the start, in seconds and in frames")
    return seconds


def _as_named(cell: str) -> str:
    """Without the apostrophe that kept a spreadsheet from running it."""
    label = cell[1:] if no_formula(cell[1:]) == cell else cell
    return "" if label == UNKNOWN else label
