"""Another model's logits: a table with one row per clip, in Parquet or in any form that a manifest may have."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tmask_cache.data.embedding_file import EmbeddingFile
from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import flags
from tmask_cache.manifest.columns import ALIASES
from tmask_cache.manifest.draft import PART_NAMES
from tmask_cache.manifest.sheet import Sheet, header_key
from tmask_cache.manifest.table_files import TABLE_SUFFIXES, lacks_columns, names_by_key, read_table
from tmask_cache.manifest.videos import composed

_PREFIX = re.compile(r"logits?[\W_]|logit(?!s$)", re.IGNORECASE)
_FRAMES = ("start_frame", "end_frame")
_CHECKED = ("label", "view")
# `label` has no other names here, since a column `class` may as well hold the prediction.
_COLUMNS = {name: ALIASES[name] for name in ("video", "view")} | {
    "label": (),
    "part": (*ALIASES["part"], "split"),
    "start_frame": ("frame_start",),
    "end_frame": ("frame_end", "stop_frame"),
}
_NAMES = names_by_key(_COLUMNS)
_RUN_COLUMNS = {"video", *_FRAMES, "view", "subject", "event", "part", "label"}


def read_logits(path: Path, classes: list[str]) -> EmbeddingFile:
    """The test rows, whose `embeddings` are the logits in the order of `classes`."""
    parquet = path.suffix.lower() == ".parquet"
    if not path.is_file() or not (parquet or path.suffix.lower() in TABLE_SUFFIXES):
        raise UserError(f"{path} is not a .csv, .tsv, .xlsx or .parquet file. Give --predictions a table of logits.")
    try:
        table, rows = _read_parquet(path) if parquet else _read_typed(path)
        if "part" in table.column_names:
            tested = pa.array(typed for typed, part in PART_NAMES.items() if part == "test")
            keep = flags(pc.is_in(pc.utf8_lower(table["part"].cast(pa.string())), tested))
            table, rows = table.filter(keep), rows[keep]
        if not len(table):
            raise UserError(f"{path} has no test rows. Write one row for each test clip.")
        columns, rival = (
            _listed(path, table, classes) if "logits" in table.column_names else (_named(path, table, classes), None)
        )
        logits = _in_order(path, columns, classes)
        texts = {
            name: table[name].cast(pa.string()).to_pylist()
            for name in ("video", *_CHECKED)
            if name in table.column_names
        }
        spans = _spans(path, table)
    except (pa.ArrowException, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as a table of logits: {error}. Write it again.") from None
    videos = texts.pop("video")
    if len(bad := np.flatnonzero(~np.isfinite(logits).all(1))):
        raise UserError(
            f"In {path}, {len(bad):,} rows have a logit that is empty or not finite in float32, such as those of "
            f"{some(dict.fromkeys(videos[row] for row in bad), 3)}. Give every class a finite number."
        )
    best = np.stack(list(columns.values()), axis=1).argmax(1) if rival else None
    readings = np.array([list(columns), rival])[:, best] if rival else None
    return EmbeddingFile(path, logits, np.empty((len(table), 0, 0)), videos, spans, texts, rows, not parquet, readings)


def _read_parquet(path: Path) -> tuple[pa.Table, np.ndarray]:
    table = pq.ParquetFile(path).read()
    if repeated := {name for name in table.column_names if table.column_names.count(name) > 1}:
        raise UserError(f"{path} has several columns named {some(sorted(repeated))}. Keep one of each.")
    rows = np.arange(len(table))
    headers = _headers(Sheet(path, np.zeros(1), dict(zip(table.column_names, table.columns, strict=True))))
    names = {header: name for name, header in headers.items()}
    renamed = table.rename_columns([names.get(header, header) for header in table.column_names])
    return renamed.replace_schema_metadata(table.schema.metadata), rows


def _read_typed(path: Path) -> tuple[pa.Table, np.ndarray]:
    sheet = read_table(path, lambda typed: typed if _PREFIX.match(typed) else _NAMES.get(header_key(typed)), ["video"])
    logits = [header for header in sheet.columns if _PREFIX.match(header)]
    columns = dict(zip(logits, sheet.decimals(*logits, required=True) if logits else (), strict=True))
    for name, header in _headers(sheet).items():
        columns[name] = sheet.integers(header) if name in _FRAMES else sheet.text(header, required=name == "video")
    columns["video"] = pc.replace_substring(columns["video"], "\\", "/")
    columns |= {name: composed(columns[name]) for name in _CHECKED if name in columns}
    return pa.table(columns), sheet.rows


def _headers(sheet: Sheet) -> dict[str, str]:
    headers = {name: header for name, others in _COLUMNS.items() if (header := sheet.find(name, *others))}
    if "video" not in headers:
        problem = lacks_columns(sheet.header_row, sheet.columns, ["video"])
        raise UserError(f"{problem} Expected a row that names the columns video and logit_CLASS.")
    # A column `split` may hold the split's number.
    if header_key(part := headers.get("part", "")) == "split":
        named = pc.is_in(pc.utf8_lower(sheet.columns[part].cast(pa.string())), pa.array(PART_NAMES))
        if not pc.any(named).as_py():
            del headers["part"]
    return headers


def _named(path: Path, table: pa.Table, classes: list[str]) -> dict[str, np.ndarray]:
    """Letter case and punctuation matter only where they tell two classes apart."""
    keys = [header_key(name) for name in classes]
    columns = {}
    for header in filter(_PREFIX.match, table.column_names):
        name = _PREFIX.sub("", header, count=1).strip()
        if name not in classes and keys.count(header_key(name)) == 1:
            name = classes[keys.index(header_key(name))]
        if name in columns:
            raise UserError(f"{path} has several columns of logits for {name}. Keep one.")
        columns[name] = table[header].cast(pa.float32(), safe=False).to_numpy()
    return columns


def _listed(path: Path, table: pa.Table, classes: list[str]) -> tuple[dict[str, np.ndarray], list[str] | None]:
    """The columns of a list of logits by class, and another order of the classes that the list may have."""
    stated = json.loads((table.schema.metadata or {}).get(b"tmask_cache", "{}")).get("classes")
    by_number = sorted(classes, key=lambda name: re.sub("[0-9]+", lambda digits: digits[0].zfill(30), name))
    if stated or (set(table.column_names) > _RUN_COLUMNS and pa.types.is_fixed_size_list(table["logits"].type)):
        # `export predictions` names its classes, and a run's own file has them sorted as text.
        names, rival = stated or classes, None
    elif all(name.isdecimal() for name in classes):
        names, rival = by_number, classes
    else:
        names, rival = classes, by_number
    widths = pc.list_value_length(table["logits"]).unique().to_pylist()
    if widths != [len(names)]:
        raise UserError(
            f"In {path}, the column 'logits' holds lists of {some(widths)} values. Expected {len(names)}, one for "
            f"each class in this order: {some(names)}."
        )
    values = pc.list_flatten(table["logits"]).cast(pa.float32(), safe=False).to_numpy().reshape(len(table), -1)
    return dict(zip(names, values.T, strict=True)), None if rival == names else rival


def _in_order(path: Path, columns: dict[str, np.ndarray], classes: list[str]) -> np.ndarray:
    if lacking := [name for name in classes if name not in columns]:
        raise UserError(
            f"{path} has no logits for {some(lacking)}. Give each class a column, such as {'logit_' + lacking[0]!r}, "
            "or in Parquet one list column 'logits'."
        )
    if extra := [name for name in columns if name not in classes]:
        raise UserError(
            f"{path} has logits for {some(extra)}, of which there are no training clips. Remove them, or give the "
            "--task, --split and --train-view that the model was trained with."
        )
    return np.stack([columns[name] for name in classes], axis=1)


def _spans(path: Path, table: pa.Table) -> list[tuple[int, int]] | None:
    given = [table[name] for name in _FRAMES if name in table.column_names and table[name].null_count < len(table)]
    if not given:
        return None
    if len(given) < len(_FRAMES) or any(column.null_count for column in given):
        raise UserError(f"{path} gives only some of start_frame and end_frame. Give both in every row, or neither.")
    return list(zip(*(column.cast(pa.int64()).to_pylist() for column in given), strict=True))
