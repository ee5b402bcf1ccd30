"""Tables as spreadsheets save them and people type them, read as text, with the rows that a spreadsheet shows."""

import csv
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import MAX_ROWS, flags

MAX_BYTES = 2**30
MAX_COLUMNS = 1000
MAX_CELL = 4096
MAX_NUMBER = 10**9
HEADER_ROWS = 50
_DELIMITERS = ",;\t|"
# Small batches keep Python's garbage collector from walking a million live rows.
_BATCH = 512
_FORMULA_ERRORS = pa.array(["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!"])


class NoHeader(UserError):
    """No row names the required columns. `partly` says that some row names one of them."""

    def __init__(self, message: str, partly: bool) -> None:
        super().__init__(message)
        self.partly = partly


@dataclass(frozen=True)
class Sheet:
    """Trimmed cells under our column names; an empty cell is null."""

    path: Path
    rows: np.ndarray
    columns: dict[str, pa.Array]
    headers: dict[str, str]
    delimiter: str = " "
    ignored: tuple[str, ...] = ()

    def refuse(self, name: str, bad: pa.Array | np.ndarray, expected: str) -> None:
        """Raise for the first cell of a column that `bad` marks, if there is one."""
        found = np.flatnonzero(bad if isinstance(bad, np.ndarray) else flags(bad))
        if found.size:
            cell = self.columns[name][found[0]].as_py()
            shown = "an empty cell" if cell is None else repr(cell[:80])
            others = f" The same goes for row {some(self.rows[found[1:]].tolist(), 5)}." if found.size > 1 else ""
            raise UserError(
                f"{self.path}, row {self.rows[found[0]]}, column {self.headers[name]!r}: found {shown}; "
                f"expected {expected}.{others}"
            )

    def text(self, name: str, required: bool = False) -> pa.Array:
        cells = self.columns.get(name, pa.nulls(len(self.rows), pa.string()))
        if required:
            self.refuse(name, cells.is_null(), "a value in every row")
        self.refuse(name, pc.greater(pc.binary_length(cells), MAX_CELL), f"at most {MAX_CELL:,} bytes")
        self.refuse(
            name, pc.match_substring_regex(cells, r"[\x00-\x1f]"), "text without line breaks or control characters"
        )
        self.refuse(name, pc.is_in(cells, _FORMULA_ERRORS), "a value, not the error of a spreadsheet formula")
        return cells

    def integers(self, name: str, required: bool = False) -> pa.Array:
        cells = self.text(name, required)
        if pc.all(pc.ascii_is_decimal(cells)).as_py() is False:
            expected = "a whole number from 0, in plain digits without thousands separators"
            # 12.000 may be twelve thousand, except in a comma-separated file. A spreadsheet shows 1234 as 1.23E+03.
            marks = "," if self.delimiter == "," else ".,"
            lossy = rf"^[1-9][0-9]{{0,2}}[{marks}]000$|[.,][0-9]{{2}}E\+(0[3-9]|[1-9][0-9])$"
            self.refuse(name, pc.match_substring_regex(cells, lossy), expected)
            numbers = self._numbers(name, cells, expected)
            self.refuse(name, pc.or_(pc.less(numbers, 0), pc.not_equal(numbers, pc.floor(numbers))), expected)
        else:
            numbers = cells.cast(pa.float64())
        return self._bounded(name, numbers).cast(pa.int64())

    def decimals(self, *names: str, required: bool = False) -> list[pa.Array]:
        """Columns of numbers that share one decimal mark, a point or a comma."""
        columns = {name: self.text(name, required) for name in names}
        numbers = [self._bounded(name, self._numbers(name, columns[name], "a number such as 12.5")) for name in names]
        every = pa.concat_arrays(list(columns.values())).drop_null()
        usual, other = (",", ".") if self.delimiter == ";" else (".", ",")
        marked = every.filter(pc.match_substring(every, other))
        grouped = pc.all(pc.match_substring_regex(marked, r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$")).as_py()
        if grouped or pc.any(pc.match_substring(every, usual)).as_py():
            expected = f"{usual!r} as the decimal mark, since {other!r} may separate thousands here"
            for name, cells in columns.items():
                self.refuse(name, pc.match_substring(cells, other), expected)
        return numbers

    def _numbers(self, name: str, cells: pa.Array, expected: str) -> pa.Array:
        valid = pc.match_substring_regex(cells, r"^[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,3})?$")
        self.refuse(name, pc.invert(valid), expected)
        return pc.replace_substring(cells, ",", ".").cast(pa.float64())

    def _bounded(self, name: str, numbers: pa.Array) -> pa.Array:
        self.refuse(name, pc.greater(pc.abs(numbers), float(MAX_NUMBER)), f"at most {MAX_NUMBER:,}")
        return numbers


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        if not path.is_file():
            raise UserError(f"{path} is not a file. Check the path.")
        if path.stat().st_size > MAX_BYTES:
            raise UserError(
                f"{path} has {path.stat().st_size:,} bytes; the limit is {MAX_BYTES:,}. Import a part of it."
            )
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" and import that file.') from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def check_rows(what: object, count: int) -> None:
    if count > MAX_ROWS:
        raise UserError(f"{what} has more than {MAX_ROWS:,} rows, which is the limit. Import fewer clips or folds.")


def header_key(header: str) -> str:
    """`Start Frame`, `start-frame` and `startFrame` are one header."""
    return re.sub(r"[\W_]+", "", header.casefold())


def read_sheet(path: Path, known: Mapping[str, Sequence[str]], required: Sequence[str], prefix: str = "") -> Sheet:
    """Read the `known` columns, each under its own name or else one of its other names, and any with the `prefix`."""
    with open_text(path) as file:
        check_rows(path, sum(block.count("\n") for block in iter(lambda: file.read(2**20), "")) - HEADER_ROWS)
        file.seek(0)
        head = [file.readline(2**17) for _ in range(HEADER_ROWS)]
        delimiter, lines_above = _find_header(path, head, known, required)
        file.seek(0)
        above = sum(1 for _ in csv.reader(islice(file, lines_above), delimiter=delimiter))
        cells = _read_cells(path, file, delimiter, above)

    headers = [header.strip() for header in cells[0].as_py()]
    places = _places(headers, known)
    for name, place in places.items():
        if [header_key(header) for header in headers].count(header_key(headers[place])) > 1:
            raise UserError(f"{path}, row {above + 1}: two columns are headed {name!r}. Remove or rename one.")
    for place, header in enumerate(headers):
        if prefix and header.lower().startswith(prefix) and places.setdefault(header, place) != place:
            raise UserError(f"{path}, row {above + 1}: two columns are headed {header!r}. Remove or rename one.")
    ignored = [header for place, header in enumerate(headers) if header and place not in places.values()]
    _refuse_misspelt(f"{path}, row {above + 1}", ignored, [name for name in known if name not in places])

    values = pc.utf8_trim_whitespace(cells.flatten())
    filled = flags(pc.not_equal(values, ""))
    offsets = cells.offsets.to_numpy().astype(np.int64)
    filled_before = np.concatenate([[0], np.cumsum(filled)])
    kept = np.flatnonzero(np.diff(filled_before[offsets]))[1:]
    starts, ends = offsets[kept], offsets[kept + 1]
    width = max(place for place, header in enumerate(headers) if header) + 1
    overlong = kept[filled_before[ends] > filled_before[np.minimum(starts + width, ends)]]
    if overlong.size:
        raise UserError(
            f"{path}, row {above + overlong[0] + 1}: there is a value beyond the last column, {headers[width - 1]!r}. "
            f"Give that column a header, or put quotes round values that contain {delimiter!r}."
        )

    def column(place: int) -> pa.Array:
        at = np.minimum(starts + place, ends - 1)
        return values.take(pa.array(at, mask=(starts + place >= ends) | ~filled[at]))

    columns = {name: column(place) for name, place in places.items()}
    typed = {name: headers[place] for name, place in places.items()}
    # Files joined with `cat` repeat their header.
    repeated = np.all([flags(pc.equal(columns[name], typed[name])) for name in required], axis=0)
    if repeated.all():
        raise UserError(f"{path} has a header and no rows below it. Add the rows.")
    columns = {name: cells.filter(~repeated) for name, cells in columns.items()}
    return Sheet(path, above + kept[~repeated] + 1, columns, typed, delimiter, tuple(ignored))


def _places(headers: Sequence[str], known: Mapping[str, Sequence[str]]) -> dict[str, int]:
    keys = [header_key(header) for header in headers]
    places = {}
    for name, others in known.items():
        for key in map(header_key, (name, *others)):
            if key in keys:
                places[name] = keys.index(key)
                break
    return places


def _find_header(
    path: Path, lines: Sequence[str], known: Mapping[str, Sequence[str]], required: Sequence[str]
) -> tuple[str, int]:
    """The delimiter, and the number of lines above the row that names the most known columns."""
    best: tuple[tuple[int, int], str, int, list[str]] = ((0, 0), ",", 0, [])
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            headers = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            places = _places(headers[:MAX_COLUMNS], known)
            score = (sum(name in places for name in required), len(places))
            if score > best[0]:
                best = (score, delimiter, number, headers)
    (found, _), delimiter, number, headers = best
    if found == len(required):
        return delimiter, number
    if found:
        missing = some(repr(name) for name in required if name not in _places(headers, known))
        problem = f"{path}, row {number + 1}: the header has {some(map(repr, headers), 12)}, and no {missing}"
    else:
        problem = f"{path} has no header in its first {HEADER_ROWS} rows"
    raise NoHeader(f"{problem}. Expected a row that names the columns {', '.join(required)}.", partly=bool(found))


def _read_cells(path: Path, lines: Iterable[str], delimiter: str, above: int) -> pa.ListArray:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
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


def _refuse_misspelt(place: str, ignored: Sequence[str], absent: Sequence[str]) -> None:
    """Ignoring `end_frme` or `prat` would give other clips without a word."""
    for header in ignored:
        typed = header_key(header)
        for name in absent:
            key = header_key(name)
            if sorted(typed) == sorted(key) or difflib.get_close_matches(typed, [key], cutoff=0.85):
                raise UserError(
                    f"{place}, column {header!r}: is this {name!r}? Rename it to that, or to something less alike."
                )
