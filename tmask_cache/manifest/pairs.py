"""A table of synchronised footage without labels. Its columns and spans are read as those of a table of clips."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import DEFAULT, Manifest, codes, distinct, flags, video_path
from tmask_cache.manifest.columns import ALIASES, IGNORE, Columns, column_option, column_pairs, refuse_misspelt
from tmask_cache.manifest.draft import where, with_column
from tmask_cache.manifest.importers.table import Annotations, read_clips
from tmask_cache.manifest.sheet import Sheet, header_key
from tmask_cache.manifest.spans import bound_of
from tmask_cache.manifest.table_files import lacks_columns, names_by_key, read_table
from tmask_cache.manifest.video_names import with_suffixes
from tmask_cache.manifest.videos import locate
from tmask_cache.system.progress import log

REQUIRED = ("video", "view", "event")
_OFFSETS = tuple(
    name + unit
    for name in ("offset", "time_offset", "sync_offset", "delay", "lag", "shift")
    for unit in ("", "_s", "_sec", "_secs", "_seconds", "_in_seconds")
)
_NEVER_READ = names_by_key({name: ALIASES.get(name, ()) for name in ("label", "part", "split", "task")})


def read_pairs(path: Path, manifest: Manifest, root: Path | None, columns: Columns) -> pa.Table:
    """Draft rows with an `offset` in seconds. A video has the manifest's name for it, or else its whole path."""
    typed = {header_key(header): name for name, header in column_pairs(columns)}
    names = names_by_key(ALIASES) | typed

    def meaning(header: str) -> str | None:
        return names.get(header_key(header)) or (bound.edge if (bound := bound_of(header)) else None)

    whole = read_table(path, meaning, REQUIRED)
    if missing := [name for name in REQUIRED if name not in map(meaning, whole.columns) and name not in columns]:
        options = " ".join(f"--column {name}=HEADER" for name in missing)
        raise UserError(f"{lacks_columns(whole.header_row, whole.columns, missing)} Say which it is with {options}.")
    if unknown := [name for name in columns if name in _NEVER_READ.values()]:
        raise UserError(f"Pairs have no {unknown[0]}. Leave out --column {unknown[0]}=.")
    offset = _offset_header(whole, columns, typed)
    unread = [header for header in whole.columns if header_key(header) in _NEVER_READ.keys() - typed.keys()]
    kept = {header: cells for header, cells in whole.columns.items() if header not in (*unread, offset)}
    sheet = replace(whole, columns=kept).with_columns({"label": pa.repeat("?", len(whole.rows))})
    rows, notes = read_clips(Annotations(sheet), {name: h for name, h in columns.items() if name != "offset"}, "train")
    for note in [f"did not read the columns {some(map(repr, unread))}."] * bool(unread) + notes:
        log.info(f"{path.name}: {note}")

    unnamed = {"view": pc.equal(rows["view"], DEFAULT), "event": rows["event"].is_null()}
    for name, empty in unnamed.items():
        if (empty := flags(empty)).any() and not (name == "view" and DEFAULT in manifest.views):
            raise UserError(f"{where(rows, int(empty.argmax()))} has no {name}. Give one in every row.")
    rows = _renamed(rows, "view", _manifest_views(distinct(rows["view"]), manifest))
    _refuse_repeats(rows)
    offsets = whole.decimals(offset)[0].fill_null(0) if offset else np.zeros(len(rows))
    return _with_files(rows, manifest, root or path.parent, root is None).append_column("offset", [offsets])


def _offset_header(sheet: Sheet, columns: Columns, typed: Mapping[str, str]) -> str | None:
    """An offset that went unread would pair the wrong moments, so a column that may be one is never passed over."""
    for given in (header for name, header in column_pairs(columns) if name == "offset"):
        if not (found := sheet.find(given)):
            problem = lacks_columns(sheet.header_row, sheet.columns, [given])
            raise UserError(f"{problem} Correct {column_option('offset', given)}.")
        return found
    # Beside an onset, an offset is the span's end.
    onset = any("onset" in header_key(header) for header in sheet.columns)
    free = [h for h in sheet.columns if header_key(h) not in typed and not (onset and bound_of(h))]
    if found := sheet.named({header: header for header in free}).find(*_OFFSETS):
        return found
    for header in free:
        if any(word in header_key(header) for word in ("offset", "delay", "sync")):
            raise UserError(
                f"{sheet.header_row}, column {header!r}: it may be an offset, which must be in seconds. If it is, give "
                f"{column_option('offset', header)}; if it is no offset, {column_option(IGNORE, header)}."
            )
    refuse_misspelt(sheet, free, ["offset"])
    return None


def _manifest_views(typed: list[str], manifest: Manifest) -> dict[str, str]:
    """`Front` is the manifest's `front`, and not a further camera."""
    names = manifest.view_aliases | {view: view for view in manifest.views}
    loosely = {header_key(name): view for name, view in names.items()}
    return {name: names.get(name) or loosely.get(header_key(name), name) for name in typed}


def _renamed(rows: pa.Table, column: str, names: Mapping[str, str]) -> pa.Table:
    old, new = (pa.array(list(side), pa.string()) for side in (names.keys(), names.values()))
    return with_column(rows, column, pc.coalesce(new.take(pc.index_in(rows[column], old)), rows[column]))


def _refuse_repeats(rows: pa.Table) -> None:
    sides = codes(rows["event"]) * len(rows) + codes(rows["view"])
    _, firsts, side = np.unique(sides, return_index=True, return_inverse=True)
    if (again := np.flatnonzero(firsts[side] != np.arange(len(rows)))).size:
        row = int(again[0])
        raise UserError(
            f"{where(rows, row)}: the event {rows['event'][row].as_py()!r} has the view {rows['view'][row].as_py()} "
            f"in row {rows['row'][firsts[side[row]]]} too. An event is one stretch of time, with a row for each "
            "camera: remove one row, or name the events apart."
        )


def _with_files(rows: pa.Table, manifest: Manifest, root: Path, or_manifests: bool) -> pa.Table:
    """With `or_manifests`, paths that lead nowhere from `root` may be written as the manifest's are."""
    missing = locate(root, rows["video"]).missing
    if or_manifests and missing and not locate(manifest.root, rows["video"]).missing:
        root, missing = manifest.root, []
    completed = with_suffixes(root, missing)
    if lacking := [name for name in missing if name not in completed]:
        raise UserError(
            f"{where(rows, pc.index(rows['video'], lacking[0]).as_py())}: {len(lacking):,} videos were not found from "
            f"{root}: {some(lacking, 3)}. Check the paths, or give --root."
        )
    paths = {name: str(video_path(root, completed.get(name, name)).resolve()) for name in distinct(rows["video"])}
    imported = distinct(manifest.table["video"])
    files = locate(manifest.root, pa.chunked_array([[*imported, *paths.values()]])).files.tolist()
    known = dict(zip(files, imported, strict=False))
    named = zip(paths.items(), files[len(imported) :], strict=True)
    return _renamed(rows, "video", {name: known.get(file, path) for (name, path), file in named})
