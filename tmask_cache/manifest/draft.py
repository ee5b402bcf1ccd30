"""Clips on their way into a manifest: its columns, and the file and row that each clip came from."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from tmask_cache.manifest.clips import DEFAULT, SCHEMA

DRAFT = pa.schema(
    [
        *(column.with_nullable(True) for column in SCHEMA),
        ("file", pa.dictionary(pa.int32(), pa.string())),
        ("row", pa.int64()),
    ]
)

PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def draft(file: Path, **given: Any) -> pa.Table:
    """A table from whole columns and single values. Columns that are not given take their default, or null."""
    count = len(given["video"])
    given = {"view": DEFAULT, "task": DEFAULT, "split": 0, **given}
    columns = {"file": pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), [str(file)])}
    for column in DRAFT:
        value = given.get(column.name)
        if column.name not in columns:
            single = value is None or isinstance(value, str | int)
            columns[column.name] = pa.repeat(pa.scalar(value, column.type), count) if single else value
    return pa.table(columns, schema=DRAFT)


def with_column(clips: pa.Table, name: str, values: Any) -> pa.Table:
    return clips.set_column(DRAFT.get_field_index(name), DRAFT.field(name), values)


def where(clips: pa.Table, index: int) -> str:
    """Where a user finds this clip."""
    row = clips["row"][index].as_py()
    return clips["video"][index].as_py() if row is None else f"{clips['file'][index].as_py()}, row {row}"


def finished(clips: pa.Table) -> pa.Table:
    return clips.select(SCHEMA.names).cast(SCHEMA).combine_chunks()
