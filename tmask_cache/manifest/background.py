"""`--background`: a class from the gaps between annotated spans.

A gap's clips follow from its own video alone, so neither test clips nor a newly added video change the training clips.
"""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.checks import comparable_spans
from tmask_cache.manifest.clips import UNKNOWN, Manifest, codes, distinct, flags
from tmask_cache.manifest.draft import with_column
from tmask_cache.manifest.importers.table import Unlabelled
from tmask_cache.manifest.leaks import on_one_line, overlapping
from tmask_cache.manifest.sampling import ranges
from tmask_cache.manifest.sheet import MAX_CELL
from tmask_cache.settings import PARTS

# Shorter gaps come of rounding, or of ends that were meant as inclusive.
_SHORTEST = {"frame": 2, "seconds": 0.1}
_ABSENT = -1


class _Gaps(NamedTuple):
    """`before` and `after` are rows of the clips on either side. Ahead of a video's first span, both are that one."""

    before: np.ndarray
    after: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def where(self, kept: np.ndarray) -> "_Gaps":
        return _Gaps(*(column[kept] for column in self))


def chosen_background(typed: str | None, earlier: Manifest | None, notes: list[str]) -> str | None:
    """The class's name. Left out, it stays as in an `earlier` import."""
    if typed is None:
        if earlier and earlier.background:
            notes.append("The earlier import had --background, which is kept. To drop the class, add --replace.")
        return earlier.background if earlier else None
    name = unicodedata.normalize("NFC", typed.strip())
    if not name or not name.isprintable() or len(name.encode()) > MAX_CELL:
        raise UserError(f"--background is {typed[:80]!r}. Give the class a short, printable name, such as nothing.")
    if name == UNKNOWN:
        raise UserError(f"`predict` says {UNKNOWN!r} where it is unsure. Give --background another name.")
    return name


def with_background(
    clips: pa.Table, files: np.ndarray, name: str, drawn: bool, unlabelled: Sequence[Unlabelled] = ()
) -> tuple[pa.Table, np.ndarray, list[str]]:
    """The clips with those of the class `name` after them, each one's file, and notes.

    `drawn` says that the parts are ours.
    """
    tables, owners, notes, tasks = [clips], [np.arange(len(clips))], [], distinct(clips["task"])
    for task in tasks:
        rows = np.flatnonzero(flags(pc.equal(clips["task"], task)))
        made, owner, skipped = _task_background(clips.take(rows), files[rows], name, drawn, unlabelled)
        tables.append(made)
        owners.append(rows[owner])
        count = pc.sum(pc.equal(made["split"], pc.min(made["split"]))).as_py() or 0
        why = some((f"{number:,} {reason}" for reason, number in skipped.items() if number), separator="; ")
        of_task = f" of {task}" * (len(tasks) > 1)
        notes.append(f"Gaps gave {count:,} clips of the class {name!r}{of_task}.{f' Not used: {why}.' * bool(why)}")
    whole = pa.concat_tables(tables)
    if name not in distinct(whole["label"]):
        raise UserError(
            f"--background needs gaps before or between the spans of a training video. {' '.join(notes)} "
            "Give each clip a start and an end, or leave the option out."
        )
    if name in distinct(clips["label"]):
        notes.append(f"{name!r} is an annotated class too, and those clips join it.")
    return whole, files[np.concatenate(owners)], notes


def _task_background(
    clips: pa.Table, files: np.ndarray, name: str, drawn: bool, unlabelled: Sequence[Unlabelled]
) -> tuple[pa.Table, np.ndarray, dict[str, int]]:
    """The new clips, the row that each took its columns from, and what was skipped by cause."""
    units = dict(zip(_SHORTEST, comparable_spans(clips), strict=False))
    in_seconds = ~units["frame"][0]
    starts, ends = (np.where(in_seconds, units.get("seconds", units["frame"])[n], units["frame"][n]) for n in (1, 2))
    mixed = np.intersect1d(files[in_seconds], files[~in_seconds])
    # Splits may list different clips of a video. What any of them labels is no gap.
    _, rows, span_of = np.unique(np.stack([files, starts, ends], 1), axis=0, return_index=True, return_inverse=True)
    rows = rows[~np.isin(files[rows], mixed)]
    gaps = _neighbours(rows, files, starts, ends)
    unmatched = _differ_between_cameras(gaps, codes(clips["event"]))

    sizes = np.bincount(files[rows], minlength=files.max() + 1)
    lengths = (ends - starts)[rows]
    ordered = np.append(lengths[np.lexsort((lengths, files[rows]))], np.inf)
    typical = ordered[np.cumsum(sizes) - sizes + (sizes - 1) // 2][files]
    shortest = np.maximum(typical / 2, np.where(in_seconds, _SHORTEST["seconds"], _SHORTEST["frame"]))
    shortest = np.where(in_seconds, shortest, np.ceil(shortest))
    # As long as the clip beside it, so that length does not give the class away.
    piece = np.maximum(np.where(np.isfinite(ends), ends - starts, typical), shortest)
    # Annotation may have begun anywhere, so only the stretch next to the first span counts as seen.
    first = gaps.before == gaps.after
    gaps.starts[first] = np.maximum(gaps.ends[first] - piece[gaps.before[first]], 0)

    subjects = codes(clips["subject"])
    both_named = (subjects[gaps.before] >= 0) & (subjects[gaps.after] >= 0)
    faults = {
        "gaps shorter than half of their video's typical clip": gaps.ends - gaps.starts < shortest[gaps.before] - 1e-9,
        "gaps that hold a span without a label": _touching(gaps, clips["video"], unlabelled),
        "gaps between two people": both_named & (subjects[gaps.before] != subjects[gaps.after]),
        "gaps in which another camera has a clip": unmatched,
    }
    kept, skipped = gaps.ends > gaps.starts, {"videos with spans in both frames and seconds": len(mixed)}
    for cause, fault in faults.items():
        skipped[cause], kept = int((kept & fault).sum()), kept & ~fault
    gaps = gaps.where(kept)

    named = flags(pc.equal(clips["label"], name))
    allowed = _largest_class(files[rows], codes(clips["label"])[rows], len(sizes))
    allowed -= np.bincount(files[rows[named[rows]]], minlength=len(sizes))
    pieces, numbers = _cut(gaps, piece[gaps.before], files[gaps.before], allowed)
    chosen, owners, skipped["clips between two parts, or in a split that trains on no gap"] = _in_each_split(
        pieces, clips, span_of, named, drawn
    )
    made = _as_clips(clips.take(owners), pieces.where(chosen), numbers[chosen], in_seconds[owners], name)
    return made, owners, skipped


def _neighbours(rows: np.ndarray, files: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> _Gaps:
    """What lies ahead of each span that reaches beyond the earlier ones, however little. `rows` are in order."""
    reach = on_one_line(files[rows], starts[rows], ends[rows])[1]
    after = rows[np.diff(np.maximum.accumulate(reach), prepend=-1) > 0]
    before = np.where(np.diff(files[after], prepend=-1) > 0, after, np.roll(after, 1))
    return _Gaps(before, after, np.where(before == after, 0, ends[before]), starts[after])


def _differ_between_cameras(gaps: _Gaps, events: np.ndarray) -> np.ndarray:
    """Where one camera lacks an event, its gap shows that action, and may be in another part than it."""
    before, after = np.where(gaps.before == gaps.after, -1, events[gaps.before]), events[gaps.after]
    pairs = np.unique(np.stack([before, after])[:, (before != after) & (after >= 0)], axis=1)
    forks = [np.flatnonzero(np.bincount(side[side >= 0]) > 1) for side in pairs]
    # Of A-B, B-C and A-C, only the last has another choice at both ends.
    return (np.isin(before, forks[0]) | (before < 0)) & np.isin(after, forks[1])


def _touching(gaps: _Gaps, videos: pa.ChunkedArray, spans: Sequence[Unlabelled]) -> np.ndarray:
    if not spans:
        return np.zeros(len(gaps.starts), bool)
    theirs, starts, ends = zip(*spans, strict=True)
    names = codes(pa.chunked_array([*videos.take(gaps.before).chunks, pa.array(theirs)]))
    is_gap = np.arange(len(names)) < len(gaps.starts)
    return overlapping(names, np.append(gaps.starts, starts), np.append(gaps.ends, ends), is_gap, ~is_gap)[is_gap]


def _largest_class(files: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` files, how many clips its most frequent label has."""
    pairs, sizes = np.unique(np.stack([files, labels]), axis=1, return_counts=True)
    np.maximum.at(largest := np.zeros(count, np.int64), pairs[0], sizes)
    return largest


def _cut(gaps: _Gaps, lengths: np.ndarray, files: np.ndarray, allowed: np.ndarray) -> tuple[_Gaps, np.ndarray]:
    """Pieces of at most these `lengths`, and their numbers within their gaps.

    Each gap gives one. Long gaps share what is left of the number that their file is `allowed`.
    """
    sizes = gaps.ends - gaps.starts
    further = np.maximum(np.floor(sizes / lengths + 1e-9) - 1, 0)
    spare = np.maximum(allowed - np.bincount(files, minlength=len(allowed)), 0)
    wanted = np.bincount(files, further, len(allowed))
    counts = 1 + (further * np.minimum(spare, wanted)[files] // np.maximum(wanted, 1)[files]).astype(np.int64)
    numbers, of_gap = ranges(np.zeros_like(counts), counts), np.repeat(np.arange(len(counts)), counts)
    middles = gaps.starts[of_gap] + (numbers + 0.5) * (sizes / counts)[of_gap]
    half = np.minimum(lengths, sizes)[of_gap] / 2
    return _Gaps(gaps.before[of_gap], gaps.after[of_gap], middles - half, middles + half), numbers


def _in_each_split(
    pieces: _Gaps, clips: pa.Table, span_of: np.ndarray, named: np.ndarray, drawn: bool
) -> tuple[np.ndarray, np.ndarray, int]:
    """The pieces that each split takes, the rows whose part they get, and the most that a split leaves out."""
    splits, parts = clips["split"].to_numpy(), pc.index_in(clips["part"], pa.array(PARTS)).to_numpy()
    chosen, owners, most_left = [], [], 0
    for split in np.unique(splits):
        rows = np.flatnonzero(splits == split)
        row_of = np.full(span_of.max() + 1, _ABSENT)
        row_of[span_of[rows]] = rows
        before, after = row_of[span_of[pieces.before]], row_of[span_of[pieces.after]]
        present = (before != _ABSENT) & (after != _ABSENT)
        # Between given parts a gap may be there to keep them apart. Drawn ones share a video only when split by event.
        taken = present & (drawn | (parts[before] == parts[after]))
        taken &= PARTS.index("train") in parts[np.append(before[taken], rows[named[rows]])]
        chosen.append(np.flatnonzero(taken))
        owners.append(before[taken])
        most_left = max(most_left, int((present & ~taken).sum()))
    return np.concatenate(chosen), np.concatenate(owners), most_left


def _as_clips(owners: pa.Table, pieces: _Gaps, numbers: np.ndarray, in_seconds: np.ndarray, name: str) -> pa.Table:
    clips = with_column(owners, "label", pa.repeat(name, len(owners)))
    places = pa.array(np.where(pieces.before == pieces.after, 0, numbers + 1)).cast(pa.string())
    clips = with_column(clips, "event", pc.binary_join_element_wise(owners["event"], places, "/gap "))
    for edge, values in (("start", pieces.starts), ("end", pieces.ends)):
        frames = np.floor(values + 1e-6).astype(np.int64)
        clips = with_column(clips, f"{edge}_frame", pa.array(frames, mask=in_seconds))
        clips = with_column(clips, f"{edge}_seconds", pa.array(np.maximum(values.round(9), 0), mask=~in_seconds))
    return clips
