"""Tables as spreadsheets save them and people type them: their separator, their header and their rows."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import flags
from tmask_cache.manifest.sheet import Sheet, cell_text, check_rows, header_key
from tmask_cache.system.progress import log

MAX_BYTES = 2**30
MAX_COLUMNS = 1000
HEADER_ROWS = 50
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".list", *WORKBOOK_SUFFIXES)
_DELIMITERS = ",;\t|"
# Small batches keep Python's garbage collector from walking a million live rows.
_BATCH = 512

Meaning = Callable[[str], str | None]
"""Our name for the column with this header, if it has one."""


class NoHeader(UserError):
    """No row names two known columns, so the file may be a list."""


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with _reading(path), path.open(encoding="utf-8-sig", newline="") as file:
        yield file


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if not path.is_file():
            raise UserError(f"{path} is not a file. Check the path.")
        if path.stat().st_size > MAX_BYTES:
            raise UserError(
                f"{path} has {path.stat().st_size:,} bytes; the limit is {MAX_BYTES:,}. Import a part of it."
            )
        yield
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" and import that file.') from None
    except OSError as error:
        raise UserError(
            f"{path} cannot be read: {error.strerror or error}. Check the path and its permissions."
        ) from None


def read_lines(path: Path) -> Sheet:
    """A text file's lines as the column `line`, without blank ones and comments."""
    with open_text(path) as file:
        lines = pc.split_pattern(file.read().replace("\r\n", "\n").replace("\r", "\n"), "\n").values
    sheet = Sheet.of(path, {"line": lines})
    return sheet.take(flags(pc.invert(pc.starts_with(sheet.columns["line"], "# "))))


def read_sheet(path: Path, known: Mapping[str, Sequence[str]], required: Sequence[str]) -> Sheet:
    """The `known` columns under our names, each found by that name or else by one of its other names."""
    names = names_by_key(known)
    sheet = read_table(path, lambda header: names.get(header_key(header)), required)
    found = {name: header for name, others in known.items() if (header := sheet.find(name, *others))}
    if missing := [name for name in required if name not in found]:
        raise UserError(lacks_columns(sheet.header_row, sheet.columns, missing))
    return sheet.named(found)


def names_by_key(known: Mapping[str, Sequence[str]]) -> dict[str, str]:
    return {header_key(other): name for name, others in known.items() for other in (name, *others)}


def lacks_columns(place: str, headers: Iterable[str], missing: Iterable[str]) -> str:
    found = some((repr(header[:60]) for header in headers), 30)
    return f"{place}: the header has {found}, and no {' and no '.join(map(repr, missing))}."


def read_table(path: Path, meaning: Meaning, required: Sequence[str]) -> Sheet:
    """Every column under its own header. The header is the row near the top that names the most known columns."""
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        rows = _workbook_rows(path)
        _, above = _find_header(path, [(",", *row) for row in enumerate(rows[:HEADER_ROWS])], meaning, required)
        return _sheet(path, _batched(path, iter(rows[above:]), above), ",", rows[:above])
    with open_text(path) as file:
        check_rows(path, sum(block.count("\n") for block in iter(lambda: file.read(2**20), "")) - HEADER_ROWS)
        file.seek(0)
        readings = [
            (delimiter, number, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
            for number, line in enumerate(file.readline(2**17) for _ in range(HEADER_ROWS))
            for delimiter in _DELIMITERS
        ]
        delimiter, lines_above = _find_header(path, readings, meaning, required)
        file.seek(0)
        titles = list(csv.reader(islice(file, lines_above), delimiter=delimiter))
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        return _sheet(path, _batched(path, reader, len(titles)), delimiter, titles)


def _workbook_rows(path: Path) -> list[list[str]]:
    from python_calamine import CalamineError, CellError, load_workbook

    try:
        with _reading(path), load_workbook(path) as workbook:
            sheet = workbook.get_sheet_by_index(0, load_merged_cells=True)
            if others := workbook.sheet_names[1:]:
                log.info(f"{path.name}: read the first sheet, {sheet.name!r}, and not {some(map(repr, others))}.")
            cells = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    except CalamineError as error:
        raise UserError(f"{path} cannot be read as a workbook ({error}). Save it again, or as CSV.") from None
    rows = [[cell.value if isinstance(cell, CellError) else cell_text(cell) for cell in row] for row in cells]
    # A cell that is merged over several rows, such as a person's name, holds for each of them.
    for (top, column), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:
            row[column : column + 1] = rows[top][column : column + 1]
    return rows


def _find_header(
    path: Path, readings: Sequence[tuple[str, int, list[str]]], meaning: Meaning, required: Sequence[str]
) -> tuple[str, int]:
    """Of several readings of the first lines (delimiter, line number, cells), the header's delimiter and number."""
    meaning = cache(meaning)

    def named(cells: list[str]) -> set[str]:
        return {name for cell in cells[:MAX_COLUMNS] if (name := meaning(cell.strip()[:200]))}

    def score(reading: tuple[str, int, list[str]]) -> tuple[bool, int, int, int]:
        names, filled = named(reading[2]), sum(bool(cell.strip()) for cell in reading[2])
        return len(names) > 1, len(names.intersection(required)), len(names), filled

    delimiter, number, cells = max(readings, key=score, default=(",", 0, []))
    missing = [name for name in required if name not in named(cells)]
    if not missing or len(named(cells)) > 1:
        return delimiter, number
    if len(headers := [cell.strip() for cell in cells if cell.strip()]) > 1 or named(cells):
        problem = lacks_columns(f"{path}, row {number + 1}", headers, missing)
    else:
        problem = f"{path} has no header in its first {HEADER_ROWS} rows."
    raise NoHeader(f"{problem} Expected a row that names the columns {', '.join(required)}.")


def _batched(path: Path, reader: Iterator[list[str]], above: int) -> pa.ListArray:
    batches: list[pa.Array] = []
    count = above
    while True:
        batch: list[list[str]] = []
        try:
            batch.extend(islice(reader, _BATCH))
        except csv.Error as error:
            raise UserError(f"{path}, row {count + len(batch) + 1}: {error}. Look for a stray quote.") from None
        if not batch:
            return pa.concat_arrays(batches)
        if not batches and len(batch[0]) > MAX_COLUMNS:
            raise UserError(f"{path} has {len(batch[0]):,} columns; the limit is {MAX_COLUMNS:,}. Remove unused ones.")
        count += len(batch)
        check_rows(path, count - above - 1)
        batches.append(pa.array(batch, pa.list_(pa.string())))


def _sheet(path: Path, cells: pa.ListArray, delimiter: str, titles: Sequence[list[str]]) -> Sheet:
    values = pc.utf8_trim_whitespace(cells.flatten())
    filled = flags(pc.not_equal(values, ""))
    offsets = cells.offsets.to_numpy().astype(np.int64)
    headers = values[: offsets[1]].to_pylist()
    filled_before = np.concatenate([[0], np.cumsum(filled)])
    kept = np.flatnonzero(np.diff(filled_before[offsets]))[1:]
    starts, ends = offsets[kept], offsets[kept + 1]
    width = max(place for place, header in enumerate(headers) if header) + 1
    overlong = kept[filled_before[ends] > filled_before[np.minimum(starts + width, ends)]]
    if overlong.size:
        raise UserError(
            f"{path}, row {len(titles) + overlong[0] + 1}: there is a value beyond the last column, "
            f"{headers[width - 1]!r}. Give that column a header, or put quotes round values that contain {delimiter!r}."
        )

    columns: dict[str, pa.Array] = {}
    # Files joined with `cat` repeat their header.
    repeated = np.ones(len(kept), bool)
    for place, header in enumerate(headers):
        if header:
            at = np.minimum(starts + place, ends - 1)
            column = values.take(pa.array(at, mask=(starts + place >= ends) | ~filled[at]))
            repeated[repeated] = flags(pc.equal(column.filter(repeated), header))
            while header in columns:  # A header that comes twice is a fault only if its column is wanted.
                header += " "
            columns[header] = column
    if repeated.all():
        raise UserError(f"{path} has a header and no rows below it. Add the rows.")
    sheet = Sheet(path, len(titles) + kept + 1, columns, delimiter=delimiter, titles=tuple(titles))
    return sheet.take(~repeated) if repeated.any() else sheet
