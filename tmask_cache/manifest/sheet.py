"""A table as text, with the rows that a spreadsheet shows, and its cells as checked names and numbers."""

import datetime
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import MAX_ROWS, flags

MAX_CELL = 4096
MAX_NUMBER = 10**9
_FORMULA_ERRORS = pa.array(["#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"])
NO_CLIPS = "holds no labelled clips. Add some."


class NoClips(UserError):
    """A file is sound, and labels nothing."""


@dataclass(frozen=True)
class Sheet:
    """Trimmed cells by column; an empty cell is null."""

    path: Path
    rows: np.ndarray
    columns: dict[str, pa.Array]
    headers: dict[str, str] = field(default_factory=dict)
    """What the file calls the columns that were renamed."""
    delimiter: str = ","
    titles: tuple[list[str], ...] = ()
    """The rows above the header."""
    row_word: str = "row"

    @classmethod
    def of(cls, path: Path, columns: Mapping[str, Any], rows: Any = None, row_word: str = "row") -> Self:
        """From columns of any type, so that the checks of a typed table hold for every source."""
        texts = {str(header).strip(): as_text(values) for header, values in columns.items()}
        if len(lengths := {len(cells) for cells in texts.values()}) > 1:
            raise UserError(
                f"The columns of {path} have {some(sorted(lengths))} rows. Give each a value for each clip."
            )
        if not (count := max(lengths, default=0)):
            raise NoClips(f"{path} {NO_CLIPS}")
        check_rows(path, count)
        return cls(path, np.arange(1, count + 1) if rows is None else np.asarray(rows), texts, row_word=row_word)

    @classmethod
    def of_rows(cls, path: Path, headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> Self:
        """For a file that is no table, and so has no row numbers."""
        columns = {header: [row[place] for row in rows] for place, header in enumerate(headers)}
        return cls.of(path, columns, row_word="annotation")

    @property
    def header_row(self) -> str:
        """Where a user finds the headers."""
        return f"{self.path}, row {len(self.titles) + 1}" if self.rows[0] > 1 else str(self.path)

    def find(self, *names: str, filled: bool = False) -> str | None:
        """The header of the first of these columns, in any case and spacing. `filled` prefers one that has values."""
        empty = None
        for name in names:
            found = [header for header in self.columns if header_key(header) == header_key(name)]
            if len(found) > 1:
                raise UserError(f"{self.header_row}: two columns are headed {name!r}. Remove or rename one.")
            if found and (not filled or self.looks_like(found[0], ".")):
                return found[0]
            empty = empty or next(iter(found), None)
        return empty

    def named(self, headers: Mapping[str, str]) -> Self:
        """These columns alone, under our names."""
        columns = {name: self.columns[header] for name, header in headers.items()}
        return replace(self, columns=columns, headers=dict(headers))

    def with_columns(self, columns: Mapping[str, Any]) -> Self:
        return replace(self, columns=self.columns | {header: as_text(values) for header, values in columns.items()})

    def without_thousands(self, name: str) -> Self:
        """For tools that write three decimals and never group digits: this column's mark is the decimal one."""
        return replace(self, delimiter=";" if self.looks_like(name, ",") else ",")

    def take(self, rows: Any) -> Self:
        """The rows that a mask or a list of positions picks."""
        picked = np.arange(len(self.rows))[rows]
        if not picked.size:
            raise NoClips(f"{self.path} {NO_CLIPS}")
        columns = {name: cells.take(picked) for name, cells in self.columns.items()}
        return replace(self, rows=self.rows[picked], columns=columns)

    def cells(self, *names: str) -> list[str]:
        """The column that `find` gives, as a list with "" for an empty cell or an absent column."""
        header = self.find(*names)
        return self.columns[header].fill_null("").to_pylist() if header else [""] * len(self.rows)

    def looks_like(self, name: str, pattern: str) -> bool:
        """Whether any of the column's first values holds the pattern."""
        return bool(pc.any(pc.match_substring_regex(self.columns[name].drop_null()[:100], pattern)).as_py())

    def refuse(self, name: str, bad: Any, expected: str) -> None:
        """Raise for the first cell of a column that `bad` marks, if there is one."""
        found = np.flatnonzero(flags(bad) if isinstance(bad, pa.Array) else bad)
        if found.size:
            cell = self.columns[name][found[0]].as_py()
            shown = "an empty cell" if cell is None else repr(cell[:80])
            others = f" The same goes for {self.row_word} {some(self.rows[found[1:]].tolist(), 5)}." * (found.size > 1)
            raise UserError(
                f"{self.path}, {self.row_word} {self.rows[found[0]]}, column {self.headers.get(name, name)!r}: "
                f"found {shown}; expected {expected}.{others}"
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

    def clock_times(self, name: str) -> pa.Array:
        """Seconds from `1:02:03.5` or `2:03.5`."""
        cells = self.text(name)
        clock = r"^(?:(?P<h>[0-9]{1,4}):(?P<m>[0-5]?[0-9])|(?P<only_m>[0-9]{1,4})):(?P<s>[0-5]?[0-9](?:[.,][0-9]+)?)$"
        fields = pc.extract_regex(pc.replace_substring(cells, ",", "."), clock)
        expected = "a time such as 0:01:23.5 or 1:23.5 throughout, without a date or a count of frames"
        self.refuse(name, pc.and_(cells.is_valid(), fields.is_null()), expected)
        hours, minutes, only_minutes, seconds = (
            pc.utf8_lpad(field, 1, "0").cast(pa.float64()) for field in fields.flatten()
        )
        whole_minutes = pc.add(pc.multiply(hours, 60), pc.add(minutes, only_minutes))
        return pc.round(pc.add(pc.multiply(whole_minutes, 60), seconds), 9)

    def _numbers(self, name: str, cells: pa.Array, expected: str) -> pa.Array:
        valid = pc.match_substring_regex(cells, r"^[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,3})?$")
        self.refuse(name, pc.invert(valid), expected)
        return pc.replace_substring(cells, ",", ".").cast(pa.float64())

    def _bounded(self, name: str, numbers: pa.Array) -> pa.Array:
        self.refuse(name, pc.greater(pc.abs(numbers), float(MAX_NUMBER)), f"at most {MAX_NUMBER:,}")
        return numbers


def check_rows(what: object, count: int) -> None:
    if count > MAX_ROWS:
        raise UserError(f"{what} has more than {MAX_ROWS:,} rows, which is the limit. Import fewer clips or folds.")


def header_key(header: str) -> str:
    """`Start Frame`, `start-frame` and `startFrame` are one header."""
    return re.sub(r"[\W_]+", "", header.casefold())


def as_text(values: Iterable[Any]) -> pa.Array:
    """A column as a CSV would hold it. None and NaN are empty cells."""
    try:
        cells = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
        if pa.types.is_nested(cells.type) or pa.types.is_temporal(cells.type):
            cells = pa.array([cell_text(value) for value in cells.to_pylist()], pa.string())
        cells = cells.cast(pa.string())
    except (pa.ArrowException, OverflowError):  # Paths, bytes, or values of several types.
        cells = pa.array([cell_text(value) for value in values], pa.string())
    cells = pc.utf8_trim_whitespace(cells)
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    return pc.if_else(pc.equal(cells, ""), None, cells)


def cell_text(value: Any) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"
    return "" if value is None else str(value)
