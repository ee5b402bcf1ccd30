"""Which columns of a table give a clip's start, end or length, in which unit, and the spans that follow."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import flags
from tmask_cache.manifest.columns import column_option, header_words
from tmask_cache.manifest.sheet import Sheet, header_key

# ELAN heads its columns in the language of its menus.
_EDGES = {
    "start": "start|begin|beginning|onset|from|anfangszeit|tempsdedépart",
    "end": "end|stop|finish|to|offset|endzeit|tempsdefin",
    "duration": "duration|dur|length|dauer|durée",
}
_UNITS = {"frame": "frames?", "seconds": "s|secs?|seconds?|ssmsec", "ms": "ms|msecs?|millis|milliseconds?"}
SPAN_NAMES = tuple(f"{edge}_{unit}" for edge in _EDGES for unit in _UNITS)
# A clock's format is no unit: under mm:ss, 1.30 is not 1.3 seconds.
_FILLER = "(?:(?:hh)?mmss(?:ms)?|time|timestamp|timecode|t|clip|segment|action|event|in|at|no|number|idx|index){0,3}"
_UNIT = "|".join(_UNITS.values())
_PLAIN = re.compile(
    f"{_FILLER}(?P<before>{_UNIT})?{_FILLER}(?P<edge>{'|'.join(_EDGES.values())}){_FILLER}(?P<after>{_UNIT})?{_FILLER}"
)
_FRAME_COUNT = re.compile("(n|nb|num|numberof)frames|framecount")
_HINTS = re.compile(
    rf"\b((start|begin|onset|end|stop|offset|finish)(s|f|t|p?ed|[np]?ing)?|until|duration|dur|length|len)\b|\b({_UNIT})$"
    r"|^((first|last|total) ?frames?|(t|frame) ?([0-2]|min|max)|(in|out)( ?point)?|time ?(stamp|code|range)?s?)$"
    "|^(span|interval)$"
)
_CLOCK = "^[0-9]+:[0-9]+"
_NUMBERS = r"^[\[(]?[0-9][-0-9.,:; ]*[\])]?$"
_PAIR = r"[0-9]([-; ]|, )"
_THOUSANDS = "^[1-9][0-9]{0,2}[.,][0-9]{3}$"
POINT_EVENTS = "A point event has no length and so is no clip: give it a start and an end, or remove it"


class Bound(NamedTuple):
    edge: str
    unit: str | None
    """None where the header names none."""


def bound_of(header: str) -> Bound | None:
    """What a header plainly means, such as `Stop (s)` or `Begin Time - ss.msec`."""
    key = header_key(header)
    if _FRAME_COUNT.fullmatch(key):
        return Bound("duration", "frame")
    found = _PLAIN.fullmatch(key)
    if not found or (found["before"] and found["after"]):
        return None
    edge = next(edge for edge, words in _EDGES.items() if re.fullmatch(words, found["edge"]))
    typed = found["before"] or found["after"] or ""
    if typed == "s" and "s" not in header_words(header).split():  # `starts` is a plural.
        typed = ""
    return Bound(edge, next((unit for unit, words in _UNITS.items() if re.fullmatch(words, typed)), None))


def plain_bounds(sheet: Sheet, given: Mapping[str, str], free: Sequence[str]) -> dict[str, Bound]:
    """By header: the bounds that were `given` by name, and the `free` columns whose meaning and unit are plain."""
    bounds = {header: Bound(*name.split("_")) for name, header in given.items() if name in SPAN_NAMES}
    chosen = {bound.edge for bound in bounds.values()}
    if "end" in chosen:
        chosen.add("duration")
    # Without an onset beside it, an offset may as well shift the clock.
    onset = any("onset" in header_key(header) for header in sheet.columns)
    for header in free:
        bound = bound_of(header)
        if not bound or bound.edge in chosen or ("offset" in header_key(header) and not onset):
            continue
        if bound.unit or sheet.looks_like(header, _CLOCK):
            bounds[sheet.find(header) or header] = Bound(bound.edge, bound.unit or "seconds")
    return bounds


def settle_bounds(sheet: Sheet, bounds: dict[str, Bound], free: Sequence[str], video: str) -> dict[str, Bound]:
    """While a start or an end is lacking, no `free` column that may hold it is passed over."""
    bounds = {header: bound for header, bound in bounds.items() if sheet.looks_like(header, ".")}
    units = {bound.edge: bound.unit for bound in bounds.values()}
    if "start" in units and "end" in units:
        return bounds
    unclear = [header for header in free if _may_be_bound(sheet, header)]
    if "start" in units and "duration" in units:  # The length may be the video's, if another column gives the end.
        unclear = [header for header in unclear if _likely_edge(header, 0) == "end" and "offset" not in header.lower()]
    elif not unclear:
        unclear = _unnamed_bounds(sheet, free, video, "start" in units)
    if not unclear:
        return bounds
    # Beside a start in frames, a duration is as often in seconds.
    if [bound_of(header) for header in unclear] == [("duration", None)] and units.get("start") in ("seconds", "ms"):
        return bounds | {unclear[0]: Bound("duration", units["start"])}
    place = f"{sheet.path}, column {unclear[0]!r}"
    ignoring = " ".join(column_option("ignore", header) for header in unclear)
    if not bounds and len(unclear) == 1 and re.fullmatch(rf"(time|timestamp|frame)({_UNIT})?", header_key(unclear[0])):
        raise UserError(f"{place} gives one moment for each row. {POINT_EVENTS}. To use whole videos, give {ignoring}.")
    guesses = {header: _likely_edge(header, place) for place, header in enumerate(unclear, "start" in units)}
    reading = " ".join(column_option(f"{edge}_seconds", header) for header, edge in guesses.items())
    raise UserError(
        f"{place}: its {'unit' if bound_of(unclear[0]) else 'meaning'} is unclear, and it may be a clip's start, "
        f"end or length. For seconds, give {reading}; for milliseconds or frames (from 0, end exclusive), write "
        f"_ms or _frame in place of _seconds. If it says nothing about the clips, give {ignoring}."
    )


def _may_be_bound(sheet: Sheet, header: str) -> bool:
    words = header_words(header)
    hinted = bound_of(header) or (_HINTS.search(words) and not re.search(r"\b(date|focal|per)\b", words))
    if words in ("segment", "range"):
        return sheet.looks_like(header, _PAIR)
    return sheet.looks_like(header, "[0-9]" if hinted else f"{_CLOCK}[0-9:.,]*$")


def _unnamed_bounds(sheet: Sheet, free: Sequence[str], video: str, started: bool) -> list[str]:
    """Numbers under any header, in any language: beside a start, or where they alone tell a video's rows apart."""
    numeric = [header for header in free if sheet.looks_like(header, _NUMBERS)]
    if started or not numeric:
        return numeric
    table, videos = pa.table(sheet.columns), len(pc.unique(sheet.columns[video]))
    varying = [header for header in numeric if len(table.group_by([video, header]).aggregate([])) > videos]
    # One number alone is as likely to count the rows.
    return varying if len(varying) > 1 else [name for name in varying if sheet.looks_like(name, _PAIR)]


def _likely_edge(header: str, place: int) -> str:
    words = header_words(header)
    if re.search(r"\b(total|len)\b", words):
        return "duration"
    named = (edge for edge, pattern in _EDGES.items() if re.search(rf"\b({pattern})\b", words))
    return bound.edge if (bound := bound_of(header)) else next(named, "end" if place else "start")


def read_spans(sheet: Sheet, bounds: Mapping[str, Bound], notes: list[str]) -> dict[str, pa.Array]:
    """The manifest's four columns of bounds."""
    values = _values(sheet, bounds)
    spans: dict[str, pa.Array] = {}
    headers: dict[str, str] = {}
    # Lengths come last, since they are added to the starts.
    for header, (edge, unit) in sorted(bounds.items(), key=lambda item: item[1].edge == "duration"):
        unit, found = "frame" if unit == "frame" else "seconds", values[header]
        sheet.refuse(header, pc.less(found, 0), "0 or more")
        if edge == "duration":
            start, end = spans.get(f"start_{unit}"), spans.get(f"end_{unit}")
            if start is None and any(name.startswith("start") for name in spans):
                ends = [flags(values.is_valid()) for name, values in spans.items() if name.startswith("end")]
                unended = flags(found.is_valid()) & ~np.any(ends, axis=0)
                sheet.refuse(header, unended, "a length in the unit of the start, frames or time")
                continue
            if start is not None and end is not None and flags(pc.less_equal(end, found)).all():
                continue  # The whole video's length.
            edge, found = "end", found if start is None else pc.round(pc.add(start.fill_null(0), found), 9)
        name = f"{edge}_{unit}"
        if name in spans:
            # Tools round each column by itself.
            whole = unit == "frame" or pc.all(pc.equal(values[header], pc.floor(values[header]))).as_py()
            apart = pc.abs(pc.subtract(found, spans[name]))
            differs = pc.greater(apart, 1) if unit == "frame" else pc.greater_equal(apart, 1 if whole else 0.15)
            remedy = f"To leave this column out, give {column_option('ignore', header)}"
            sheet.refuse(header, differs, f"a value that agrees with column {headers[name]!r}. {remedy}")
            found = pc.coalesce(spans[name], found)
        spans[name] = found
        headers.setdefault(name, header)
    return _one_unit(sheet, spans, headers, notes)


def _values(sheet: Sheet, bounds: Mapping[str, Bound]) -> dict[str, pa.Array]:
    """Frames as integers, and every time in seconds."""
    timed = [header for header, bound in bounds.items() if bound.unit != "frame"]
    clocks = [header for header in timed if bounds[header].unit == "seconds" and sheet.looks_like(header, _CLOCK)]
    numbers = [header for header in timed if header not in clocks]
    values = dict(zip(numbers, sheet.decimals(*numbers) if numbers else (), strict=True))
    for header in (header for header in numbers if bounds[header].unit == "ms"):
        grouped, marked = (pc.match_substring_regex(sheet.columns[header], form) for form in (_THOUSANDS, "[.,]"))
        if grouped.equals(marked):
            sheet.refuse(header, grouped, "milliseconds without a mark that may separate thousands")
        values[header] = pc.divide(values[header], 1000)
    for header in clocks:
        values[header] = sheet.clock_times(header)
        # A spreadsheet turns a typed 1:30 into 01:30:00.
        if form := re.search(r"\b(h+:)?m+:s+|\bh+:m+", header.lower()):
            right = pc.equal(pc.count_substring(sheet.columns[header], ":"), 2 if "h" in form[0] else 1)
            sheet.refuse(header, pc.invert(right), f"{'hh:' * ('h' in form[0])}mm:ss, as the header says")
    if len(timed) == 2 and len(clocks) == 1 and bounds[numbers[0]].edge != "duration":
        expected = f"seconds, as in column {numbers[0]!r}, or hours, minutes and seconds"
        sheet.refuse(clocks[0], pc.less(pc.count_substring(sheet.columns[clocks[0]], ":"), 2), expected)
    return values | {header: sheet.integers(header) for header in bounds if header not in timed}


def _one_unit(
    sheet: Sheet, given: Mapping[str, pa.Array], headers: Mapping[str, str], notes: list[str]
) -> dict[str, pa.Array]:
    kinds = {"frame": pa.int64(), "seconds": pa.float64()}
    spans = {
        f"{edge}_{unit}": pa.nulls(len(sheet.rows), kind) for unit, kind in kinds.items() for edge in ("start", "end")
    }
    spans |= given
    in_frames = flags(pc.or_(spans["start_frame"].is_valid(), spans["end_frame"].is_valid()))
    twice = np.zeros_like(in_frames)
    for edge in ("start", "end"):
        seconds, frame = spans[f"{edge}_seconds"], spans[f"{edge}_frame"]
        both_units = in_frames & flags(seconds.is_valid())
        mixed = both_units & flags(frame.is_null())
        sheet.refuse(headers.get(f"{edge}_seconds", ""), mixed, "a span in frames or in seconds, not a mix")
        spans[f"{edge}_seconds"] = pc.if_else(both_units, None, seconds)
        twice |= both_units
    started, ended = (
        flags(spans[f"{edge}_frame"].is_valid()) | flags(spans[f"{edge}_seconds"].is_valid())
        for edge in ("start", "end")
    )
    if unended := sheet.rows[started & ~ended].tolist():
        notes.append(f"these rows have a start and no end, and run to their video's end: {some(unended, 5)}.")
    if twice.any():
        notes.append(f"{twice.sum():,} rows give both frames and seconds; the frames are used.")
    for unit in kinds:
        start, end, header = spans[f"start_{unit}"].fill_null(0), spans[f"end_{unit}"], headers.get(f"end_{unit}", "")
        sheet.refuse(header, pc.less(end, start), "more than the start")
        sheet.refuse(header, pc.equal(end, start), f"more than the start (the end is exclusive). {POINT_EVENTS}")
    return spans
