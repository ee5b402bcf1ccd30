"""A table that a program hands over: Arrow, a DataFrame, a dict of columns or a list of dicts."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from tmask_cache.errors import UserError
from tmask_cache.manifest.assembly import Dataset
from tmask_cache.manifest.columns import Columns
from tmask_cache.manifest.importers.table import Annotations, read_clips, stated_rate
from tmask_cache.manifest.sheet import Sheet

_NAME = Path("the table")


def read_in_memory(table: Any, root: Path, columns: Columns) -> Dataset:
    sheet = Sheet.of(_NAME, _by_column(table))
    clips, notes = read_clips(Annotations(replace(sheet, rows=sheet.rows - 1)), columns)
    return Dataset("table", None, root, clips, [note[0].upper() + note[1:] for note in notes], stated_rate(sheet))


def _by_column(table: Any) -> Mapping[str, Any]:
    if hasattr(table, "items"):  # A dict, or pandas' DataFrame.
        columns = dict(table.items())
        for name, values in columns.items():
            if isinstance(values, str | Mapping | set) or not isinstance(values, Iterable):
                raise UserError(
                    f"The table's column {name!r} is {values!r:.80}. Give it a value for each clip, in a list."
                )
        return columns
    if hasattr(table, "__arrow_c_stream__"):
        table = pa.table(table)
        return dict(zip(table.column_names, table.columns, strict=True))
    rows = list(table) if isinstance(table, Iterable) else [table]
    if not all(isinstance(row, Mapping) for row in rows):
        raise UserError(
            f"The table is a {type(table).__name__}. Give an Arrow table, a DataFrame, a dict of columns or a list of "
            "dicts; for a file, use import_csv."
        )
    return {name: [row.get(name) for row in rows] for name in dict.fromkeys(name for row in rows for name in row)}
