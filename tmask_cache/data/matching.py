"""Which row of an embedding file is which clip of the manifest. Neither the videos nor a cache are needed."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tmask_cache.data.embedding_file import EmbeddingFile
from tmask_cache.errors import UserError
from tmask_cache.manifest.sampling import MAX_OVERRUN_FRAMES

Clip = dict[str, Any]
Span = tuple[int, int] | None


def describe(clip: Clip) -> str:
    unit = "seconds" if _timed(clip) else "frame"
    start, end = clip[f"start_{unit}"], clip[f"end_{unit}"]
    span = f" ({unit.removesuffix('s')}s {start or 0} to {'the end' if end is None else end})"
    return clip["video"] + span * (start is not None or end is not None)


def match_rows(file: EmbeddingFile, manifest_clips: pa.Table) -> np.ndarray:
    """For each clip of one task and split its row in the file, or -1. Rows that contradict their clip are refused."""
    clips_of: dict[str, dict[int, Clip]] = defaultdict(dict)
    for number, clip in enumerate(manifest_clips.to_pylist()):
        clips_of[clip["video"]][number] = clip
    # Import adds the suffix to a name that lacks it, and the file may still have the name as it was typed.
    stems = Counter(video.rpartition(".")[0] for video in clips_of)
    in_full = {stem: video for video in clips_of if stems[stem := video.rpartition(".")[0]] == 1}
    rows_at: dict[str, dict[Span, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, typed in enumerate(file.videos):
        video = typed if typed in clips_of else in_full.get(typed, typed)
        rows_at[video][file.spans[row] if file.spans else None].append(row)

    matched = np.full(len(manifest_clips), -1)
    for video in (name for name in clips_of if name in rows_at):
        clips, rows = clips_of[video], rows_at[video]
        spans = _spans(file, clips, set(rows))
        # A manifest may list one span several times, with several labels; the file may too.
        listed = Counter(spans.values())
        for number, span in spans.items():
            if len(rows[span]) > listed[span]:
                raise UserError(
                    f"{file.path} has {len(rows[span])} rows for {describe(clips[number])}, "
                    f"and the manifest has {listed[span]}. Write each clip once."
                )
            agreeing = [row for row in rows[span] if not _disagreement(file, row, clips[number])]
            if not agreeing:
                raise UserError(
                    f"{file.row_name(rows[span][0])}, {describe(clips[number])}, "
                    f"{_disagreement(file, rows[span][0], clips[number])}. "
                    "Give the --task and --split that the model was trained with, or correct the file."
                )
            matched[number] = agreeing[0]
    if file.readings is not None:
        _refuse_doubtful_order(file.path, file.readings[:, matched[matched >= 0]], manifest_clips.filter(matched >= 0))
    return matched


def _refuse_doubtful_order(path: Path, readings: np.ndarray, clips: pa.Table) -> None:
    """The labels never choose the order, which would raise the score. They only show that it is in doubt."""
    taken, other = (readings == np.array(clips["label"].to_pylist(), str)).sum(1)
    if other > taken:
        raise UserError(
            f"The lists of logits in {path} do not name their classes, which sort in one way as numbers (1, 2, 10) and "
            f"in another as text (1, 10, 2). The order is ambiguous: {taken:,} clips are right in the expected one, "
            f"and {other:,} in the other. Write a column logit_CLASS for each class."
        )


def _disagreement(file: EmbeddingFile, row: int, clip: Clip) -> str | None:
    for name, values in file.checked.items():
        if values[row] != clip[name]:
            return f"has the {name} {values[row]!r}, and the manifest has {clip[name]!r}"
    return None


def _timed(clip: Clip) -> bool:
    return any(clip[f"{edge}_frame"] is None and clip[f"{edge}_seconds"] is not None for edge in ("start", "end"))


def _spans(file: EmbeddingFile, clips: dict[int, Clip], spans: set[Span]) -> dict[int, Span]:
    """The file's span for those clips of one video that have one."""
    if file.spans is None:
        if len({describe(clip) for clip in clips.values()}) > 1:
            raise UserError(
                f"{file.path} has no start_frame and end_frame, and the manifest has {len(clips):,} clips of "
                f"{next(iter(clips.values()))['video']}. Write both; only whole videos can do without."
            )
        return dict.fromkeys(clips)
    ordered = sorted(span for span in spans if span)
    if any(map(_timed, clips.values())):
        return _in_order(file, clips, ordered)
    last_end = max(end for _, end in ordered)
    found: dict[int, Span] = {}
    for number, clip in clips.items():
        start, end = clip["start_frame"] or 0, clip["end_frame"]
        # An open end, or one that overruns by a frame or two, is written as the video's end.
        if (start, end) not in spans and (end is None or 0 < end - last_end <= MAX_OVERRUN_FRAMES):
            end = last_end
        if (start, end) in spans:
            found[number] = start, end
    return found


def _in_order(file: EmbeddingFile, clips: dict[int, Clip], spans: list[tuple[int, int]]) -> dict[int, Span]:
    """Only the video could turn seconds into frames, so its clips and its rows are paired in order of time."""
    times = {n: (clip["start_seconds"] or 0, clip["end_seconds"] or math.inf) for n, clip in clips.items()}
    video, distinct = next(iter(clips.values()))["video"], sorted(set(times.values()))
    if any(clip["start_frame"] or clip["end_frame"] for clip in clips.values()):
        raise UserError(f"The manifest gives clips of {video} in both frames and seconds. Import it with one of them.")
    if len(distinct) != len(spans):
        raise UserError(
            f"{file.path} has {len(spans):,} spans of {video}, and the manifest has {len(distinct):,}, in seconds. "
            "These are paired in order of time, so write all of the video's clips, or import the spans as frames."
        )
    paired = dict(zip(distinct, spans, strict=True))
    return {number: paired[seconds] for number, seconds in times.items()}
