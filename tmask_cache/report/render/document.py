"""What a report is made of. Every string here is plain text; each output format escapes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tmask_cache.runs.pooling import Interval

if TYPE_CHECKING:  # `compare` uses the report's methods, and draws nothing.
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Number:
    value: float
    spread: float | None = None
    digits: int = 1
    signed: bool = False
    guessing: bool = False
    """A balanced accuracy that is not shown to be above guessing."""
    interval: Interval | None = None
    """Shown in place of the spread."""
    best: bool = False

    def rounded(self, value: float) -> str:
        return f"{value:{'+' * self.signed}z.{self.digits}f}"

    def doubt(self) -> str:
        """What follows the value."""
        if self.interval:
            between = " to " if self.signed else "\N{EN DASH}"
            return f" ({self.rounded(self.interval.low)}{between}{self.rounded(self.interval.high)})"
        return "" if self.spread is None else f" ± {self.spread:.{self.digits}f}"


Cell = str | int | Number | None
"""None is shown as a dash."""
Heading = str | tuple[str, str]
"""A column's name, or the name of a group of columns and then its own."""


@dataclass(frozen=True)
class Table:
    name: str
    """The stem of its files."""
    title: str
    caption: str
    columns: Sequence[Heading]
    rows: Sequence[Sequence[Cell]]
    grouped: bool = True
    """The first column is shown as a line above each stretch of rows that share it."""
    folded: bool = False

    @property
    def full_caption(self) -> str:
        guessing = any(isinstance(cell, Number) and cell.guessing for row in self.rows for cell in row)
        return self.caption + " † Not above guessing, by a one-sided test at 5%." * guessing

    @property
    def headings(self) -> list[tuple[str, str]]:
        return [("", column) if isinstance(column, str) else column for column in self.columns]


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    caption: str
    figure: "Figure"


Block = Table | Plot | str
"""A string is a paragraph."""


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]


@dataclass(frozen=True)
class Chapter:
    title: str
    prefix: str
    """Put before the names of its files."""
    sections: list[Section]
