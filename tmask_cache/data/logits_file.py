"""Another model's logits: a CSV or Parquet table with one row per clip."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tmask_cache.data.embedding_file import EmbeddingFile
from tmask_cache.errors import UserError, some
from tmask_cache.manifest.sheet import header_key, read_sheet

PREFIX = "logit_"
_FRAMES = ("start_frame", "end_frame")
_CHECKED = ("label", "view")


def read_logits(path: Path, classes: list[str]) -> EmbeddingFile:
    """The test rows, whose `embeddings` are the logits in the order of `classes`."""
    if not path.is_file() or path.suffix.lower() not in (".csv", ".parquet"):
        raise UserError(f"{path} is not a .csv or .parquet file. Give --predictions a table of logits.")
    try:
        table = _read(path)
        if "video" not in table.column_names:
            raise UserError(f"{path} has no column 'video'. It has: {some(table.column_names)}.")
        if repeated := {name for name in table.column_names if table.column_names.count(name) > 1}:
            raise UserError(f"{path} has several columns named {some(sorted(repeated))}. Keep one of each.")
        if "part" in table.column_names:
            table = table.filter(pc.equal(pc.utf8_lower(table["part"].cast(pa.string())), "test"))
        if not len(table):
            raise UserError(f"{path} has no test rows. Write one row for each test clip.")
        logits = _logits(path, table, classes)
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
    return EmbeddingFile(path, logits, np.empty((len(table), 0, 0)), videos, spans, texts)


def _read(path: Path) -> pa.Table:
    if path.suffix.lower() == ".parquet":
        return pq.ParquetFile(path).read()
    texts = ("video", "part", *_CHECKED)
    sheet = read_sheet(path, dict.fromkeys((*texts, *_FRAMES), ()), ["video"], PREFIX)
    named = [name for name in sheet.columns if name not in (*texts, *_FRAMES)]
    columns = {name: sheet.text(name, required=name == "video") for name in texts if name in sheet.columns}
    columns |= {name: sheet.integers(name) for name in _FRAMES if name in sheet.columns}
    return pa.table(columns | dict(zip(named, sheet.decimals(*named, required=True) if named else (), strict=True)))


def _class_of(header: str, classes: list[str]) -> str:
    """Letter case and punctuation matter only where they tell two classes apart."""
    typed = header[len(PREFIX) :]
    alike = [] if typed in classes else [name for name in classes if header_key(name) == header_key(typed)]
    return alike[0] if len(alike) == 1 else typed


def _logits(path: Path, table: pa.Table, classes: list[str]) -> np.ndarray:
    if "logits" in table.column_names:
        # `export predictions` names the classes. Any other list must follow the sorted names.
        names = json.loads((table.schema.metadata or {}).get(b"tmask_cache", "{}")).get("classes", classes)
        widths = pc.list_value_length(table["logits"]).unique().to_pylist()
        if widths != [len(names)]:
            raise UserError(
                f"In {path}, the column 'logits' holds lists of {some(widths)} values. Expected {len(names)}, one for "
                f"each class in this order: {some(names)}."
            )
        values = pc.list_flatten(table["logits"]).cast(pa.float32(), safe=False).to_numpy().reshape(len(table), -1)
        columns = dict(zip(names, values.T, strict=True))
    else:
        columns = {}
        for header in (name for name in table.column_names if name.lower().startswith(PREFIX)):
            if (name := _class_of(header, classes)) in columns:
                raise UserError(f"{path} has several columns of logits for {name}. Keep one.")
            columns[name] = table[header].cast(pa.float32(), safe=False).to_numpy()
    if lacking := [name for name in classes if name not in columns]:
        raise UserError(
            f"{path} has no logits for {some(lacking)}. Give each class a column, such as {PREFIX + lacking[0]!r}, "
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
