"""The rows of a table of pairs as spans of known videos that show the same moments."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.videos import Video
from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import codes, flags
from tmask_cache.manifest.draft import where, with_column
from tmask_cache.manifest.sampling import sample_clips
from tmask_cache.predict.windows import edge_seconds
from tmask_cache.settings import Sampling
from tmask_cache.system.progress import log

BOUNDS = ("start_frame", "end_frame", "start_seconds", "end_seconds")
# Cameras differ in their rates, and people round the times that they type.
_SAME_LENGTH_SECONDS = 0.5
_SAME_TIME_SECONDS = 0.1
_MEANING = "An offset is how many seconds later a moment comes in that video"


def described(rows: pa.Table, videos: Mapping[str, Video]) -> pa.Table:
    """With each video's `content`, `size`, `seconds` and `outside_fps`, and whether the row is `spanned`."""
    found = [videos[name] for name in rows["video"].to_pylist()]
    lengths = {name: edge_seconds(video.microseconds)[-1] for name, video in videos.items()}
    added = {
        "content": pa.array([video.content for video in found], pa.int64()),
        "size": pa.array([video.size for video in found], pa.int64()),
        "seconds": pa.array([lengths[name] for name in rows["video"].to_pylist()], pa.float64()),
        "outside_fps": pa.array([video.outside_fps for video in found], pa.float64()),
        "spanned": pa.array(np.any([flags(rows[name].is_valid()) for name in BOUNDS], axis=0)),
    }
    return resolved(pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | added), videos)


def resolved(rows: pa.Table, videos: Mapping[str, Video]) -> pa.Table:
    """With every span both in frames and in seconds."""
    times = {name: video.microseconds for name, video in videos.items()}
    spans, _ = sample_clips(rows, times, Sampling(sampling="spread", frames=2))
    for row, fault in spans.faults.items():
        raise UserError(f"{where(rows, row)}: {fault}. Correct the span.")
    sizes = np.array([len(frames) + 1 for frames in times.values()])
    firsts = (np.cumsum(sizes) - sizes)[pc.index_in(rows["video"], pa.array(list(times))).to_numpy()]
    edges = np.concatenate([edge_seconds(frames) for frames in times.values()])
    values = spans.starts, spans.ends, edges[firsts + spans.starts], edges[firsts + spans.ends]
    for name, bounds in zip(BOUNDS, values, strict=True):
        rows = with_column(rows, name, pa.array(bounds))
    return rows


def timed(rows: pa.Table, starts: np.ndarray, ends: np.ndarray, videos: Mapping[str, Video]) -> pa.Table:
    """The rows with other spans, given in seconds."""
    absent = pa.nulls(len(rows), pa.int64())
    for name, bounds in zip(BOUNDS, (absent, absent, pa.array(starts), pa.array(ends)), strict=True):
        rows = with_column(rows, name, bounds)
    return resolved(rows, videos)


def synchronised(rows: pa.Table, videos: Mapping[str, Video]) -> pa.Table:
    """Cut each event's spans down to the time that all its cameras show, so that they start at the same moment."""
    event = codes(rows["event"])
    start, end, offset, seconds = (rows[name].to_numpy() for name in (*BOUNDS[2:], "offset", "seconds"))

    def most(values: np.ndarray) -> np.ndarray:
        found = np.full(event.max() + 1, -np.inf)
        np.maximum.at(found, event, values)
        return found[event]

    def differ(values: np.ndarray, by: float) -> np.ndarray:
        return most(values) + most(-values) > by

    shifted, all_spanned = differ(offset, 0), most(~flags(rows["spanned"])) == 0
    as_given = ~shifted & ~differ(end - start, _SAME_LENGTH_SECONDS)
    if (unclear := ~shifted & ~as_given & all_spanned & differ(start, _SAME_TIME_SECONDS)).any():
        raise _fault(rows, unclear, "differ in both start and length. Give each camera the same stretch of time")
    # The spans agree once the offsets are negated, so taking them as typed would pair the wrong moments.
    mirrored = ~differ(start + offset, _SAME_TIME_SECONDS) & ~differ(end + offset, _SAME_TIME_SECONDS)
    # One span that is repeated for every camera is on the event's clock, and any other is on its video's.
    repeated = all_spanned & ~differ(start, _SAME_TIME_SECONDS) & ~differ(end, _SAME_TIME_SECONDS)
    if (backwards := mirrored & all_spanned & ~repeated & differ(offset, _SAME_TIME_SECONDS)).any():
        raise _fault(rows, backwards, f"are shifted one way and its offsets the other. {_MEANING}")
    lead = np.where(shifted & repeated, 0, offset)
    low, high = most(np.maximum(start - lead, -offset)), -most(-np.minimum(end - lead, seconds - offset))
    if (apart := ~as_given & (high - low < _SAME_TIME_SECONDS)).any():
        raise _fault(rows, apart, f"share no moment. {_MEANING}")
    starts = np.where(as_given, start, low + offset).clip(0)
    if shifted.any():
        # Nothing else shows a wrong sign in whole recordings.
        shown = np.flatnonzero(event == event[shifted.argmax()])
        moments = (f"{starts[row]:.2f} s of {rows['video'][row]}" for row in shown)
        log.info(f"By the offsets, these are one moment: {', '.join(moments)}.")
    return timed(rows, starts, np.where(as_given, end, high + offset), videos)


def _fault(rows: pa.Table, bad: np.ndarray, problem: str) -> UserError:
    row = int(bad.argmax())
    return UserError(f"{where(rows, row)}: the spans of the event {rows['event'][row].as_py()!r} {problem}.")
