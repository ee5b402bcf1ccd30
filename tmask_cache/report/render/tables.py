"""A table as CSV and as LaTeX, and the grid that LaTeX and HTML share."""

import csv
import io
import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tmask_cache.report.render.document import Cell, Number, Table
from tmask_cache.system.files import no_formula

_LATEX_LINES = 36
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # After a row's end, a bare [ or * would be read as its argument.
    **{sign: f"{{{sign}}}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
    "†": r"\textdagger{}",
    **{letter: f"\\{name}{{}}" for letter, name in zip("ßæÆøØłŁ", ("ss", "ae", "AE", "o", "O", "l", "L"), strict=True)},
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)


@dataclass(frozen=True)
class Grid:
    spans: list[tuple[str, int]]
    """The upper line of headings, each with its number of columns. Empty if there is none."""
    names: list[str]
    numeric: list[bool]
    groups: list[tuple[str, list[Sequence[Cell]]]]


def grid_of(table: Table) -> Grid:
    first = int(table.grouped)
    headings = table.headings[first:]
    spans = [(name, len(list(columns))) for name, columns in itertools.groupby(group for group, _ in headings)]
    groups = itertools.groupby(table.rows, lambda row: str(row[0]) if table.grouped else "")
    return Grid(
        spans if any(name for name, _ in spans) else [],
        [name for _, name in headings],
        [not any(isinstance(row[n], str) for row in table.rows) for n in range(first, len(table.columns))],
        [(name, [row[first:] for row in rows]) for name, rows in groups],
    )


def shown(cell: Cell) -> str:
    if isinstance(cell, Number):
        return "†" * cell.guessing + cell.rounded(cell.value) + cell.doubt()
    return "\N{EN DASH}" if cell is None else cell if isinstance(cell, str) else f"{cell:,}"


def as_csv(table: Table) -> str:
    """Numbers are not rounded, spreads, intervals and marks have columns of their own, and a dash is an empty cell."""
    columns: list[list[object]] = []
    for number, heading in enumerate(table.headings):
        name, cells = ": ".join(filter(None, heading)), [row[number] for row in table.rows]
        columns.append([name, *(cell.value if isinstance(cell, Number) else cell for cell in cells)])
        spreads = [cell.spread if isinstance(cell, Number) else None for cell in cells]
        if any(spread is not None for spread in spreads):
            columns.append([f"{name} (SD)", *spreads])
        intervals = [cell.interval if isinstance(cell, Number) else None for cell in cells]
        if any(intervals):
            columns += [[f"{name} ({end})", *(getattr(one, end, None) for one in intervals)] for end in ("low", "high")]
        marks = ["yes" if isinstance(cell, Number) and cell.guessing else None for cell in cells]
        if any(marks):
            columns.append([f"{name} (not above guessing)", *marks])
    text = io.StringIO()
    csv.writer(text).writerows([no_formula(cell) for cell in row] for row in zip(*columns, strict=True))
    return text.getvalue()


def latex_text(text: str) -> str:
    escaped = "".join(map(_latex_character, unicodedata.normalize("NFC", text)))
    return escaped.replace("--", "-{}-").replace("--", "-{}-")


def _latex_character(character: str) -> str:
    if character in _LATEX:
        return _LATEX[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    # pdfLaTeX stops at a character that it has no font for. XeLaTeX and LuaLaTeX, which define \Umathcode, do not.
    code = f"(U+{ord(character):04X})"
    return f"\\ifdefined\\Umathcode{{}}{character}\\else{{}}{code}\\fi{{}}" if character.isprintable() else code


def _latex_cell(cell: Cell) -> str:
    if isinstance(cell, Number):
        value = rf"\mathbf{{{cell.rounded(cell.value)}}}" if cell.best else cell.rounded(cell.value)
        value = r"{}^\dagger" * cell.guessing + value
        if ends := cell.interval:
            low, between, high = cell.rounded(ends.low), " to " if cell.signed else "--", cell.rounded(ends.high)
            return rf"${value}$ {{\scriptsize (${low}${between}${high}$)}}"
        return "$" + value + cell.doubt().replace("±", r"\pm") + "$"
    return "--" if cell is None else latex_text(shown(cell))


def as_latex(table: Table, label: str) -> str:
    """A float cannot break across pages, so a long table becomes several."""
    parts: list[list[Sequence[Cell]]] = [[]]
    for row in table.rows:
        groups = len({earlier[0] for earlier in parts[-1]}) if table.grouped else 0
        # A group's name and its rule take about a line and a half.
        if len(parts[-1]) + 1.5 * groups >= _LATEX_LINES:
            parts.append([])
        parts[-1].append(row)
    first, *rest = (replace(table, rows=rows) for rows in parts)
    floats = [_latex_float(first, label)]
    floats += [_latex_float(replace(part, caption="Continued."), f"{label}-{n}") for n, part in enumerate(rest, 2)]
    return "".join(["% Needs \\usepackage{booktabs,graphicx}\n", *floats])


def _latex_float(table: Table, label: str) -> str:
    grid = grid_of(table)
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{latex_text(f'{table.title}. {table.full_caption}')}}}",
        rf"\label{{tab:{label}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{''.join('r' if numeric else 'l' for numeric in grid.numeric)}}}",
        r"\toprule",
    ]
    if grid.spans:
        lines.append(" & ".join(rf"\multicolumn{{{n}}}{{c}}{{{latex_text(name)}}}" for name, n in grid.spans) + r" \\")
        ends = itertools.accumulate(count for _, count in grid.spans)
        rules = (
            rf"\cmidrule(lr){{{end - n + 1}-{end}}}" for (name, n), end in zip(grid.spans, ends, strict=True) if name
        )
        lines.append(" ".join(rules))
    # The braces keep a rule from reading an opening bracket in the next cell as its own option.
    lines.append("{}" + " & ".join(map(latex_text, grid.names)) + r" \\")
    for name, rows in grid.groups:
        lines.append(r"\midrule")
        if name:
            lines.append(rf"\multicolumn{{{len(grid.names)}}}{{l}}{{\emph{{{latex_text(name)}}}}} \\")
        lines += [" & ".join(map(_latex_cell, row)) + r" \\" for row in rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])
