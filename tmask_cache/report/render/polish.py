"""A table of accuracies made fit for a paper."""

from dataclasses import replace
from statistics import median

from tmask_cache.report.render.document import Cell, Number, Table
from tmask_cache.report.render.tables import shown
from tmask_cache.runs.pooling import caution


def polished(table: Table, names: int = 2) -> Table:
    """The cells with an interval are rounded to what it bears, and the best of each column is marked.

    After the first `names` columns, an empty one goes, and a plain one with a single value moves into the caption.
    """
    intervals = [cell.interval for row in table.rows for cell in row if isinstance(cell, Number) and cell.interval]
    # The typical margin keeps two significant digits.
    margin = median((one.high - one.low) / 2 for one in intervals) if intervals else 1
    digits = 0 if margin >= 10 else 1 if margin >= 1 else 2
    kept, said = {}, []
    for number, (heading, *cells) in enumerate(zip(table.columns, *table.rows, strict=True)):
        scores = [round(cell.value, digits) for cell in cells if isinstance(cell, Number) and cell.interval]
        if scores:
            kept[number] = [_rounded(cell, digits, max(scores) if len(set(scores)) > 1 else None) for cell in cells]
        elif number < names or len(set(map(shown, cells))) > 1:
            kept[number] = cells
        elif cells[0] is not None:
            said.append(f"{heading}: {shown(cells[0])}.")
    bold = any(isinstance(cell, Number) and cell.best for cells in kept.values() for cell in cells)
    notes = ["In brackets is the 95% interval over people."] * any(one.over == "people" for one in intervals)
    notes += [caution(intervals), "Bold is the highest in its column, which need not be beyond noise." * bold]
    caption = " ".join(filter(None, [table.caption.strip(), *said, *notes]))
    return replace(
        table, caption=caption, columns=[table.columns[n] for n in kept], rows=list(zip(*kept.values(), strict=True))
    )


def _rounded(cell: Cell, digits: int, best: float | None) -> Cell:
    return replace(cell, digits=digits, best=round(cell.value, digits) == best) if isinstance(cell, Number) else cell
