"""How well predicted stretches of whole videos match the annotated ones, in percent.

F1 and the edit score are those of Lea et al. (CVPR 2017), and mAP is that of temporal action detection.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tmask_cache.system.records import Value

F1_OVERLAPS = (10, 25, 50)
MAP_OVERLAPS = (30, 40, 50, 60, 70)
HEADINGS = {
    "frame_accuracy": "Frames right",
    **{f"f1_{n}": f"F1@{n}" for n in F1_OVERLAPS},
    "edit": "Edit",
    "map": "mAP",
}


class Span(NamedTuple):
    start: int
    end: int
    """In frames, exclusive."""
    label: str | None
    """None where the model gave no class."""
    confidence: float = 1.0


class Compared(Value):
    """One video."""

    video: str
    view: str
    seconds: float
    truth: list[Span]
    """From `merged`. They may overlap. A frame that lies in none is not scored."""
    predicted: list[Span]
    """They cover the video."""


class SegmentScores(Value):
    frame_accuracy: float
    f1_10: float
    f1_25: float
    f1_50: float
    edit: float
    map: float
    """The mean over `MAP_OVERLAPS`."""
    videos: int
    frames: int
    unscored_frames: int


def merged(spans: Sequence[Span]) -> list[Span]:
    """In order of time, with spans of one label that touch as one: datasets cut a long action into several clips."""
    joined: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.label or "", span.start)):
        if joined and joined[-1].label == span.label and span.start <= joined[-1].end:
            joined[-1] = joined[-1]._replace(end=max(span.end, joined[-1].end))
        else:
            joined.append(span)
    return sorted(joined, key=lambda span: span[:2])


def score_segments(videos: Sequence[Compared], background: str | None = None) -> SegmentScores:
    """The background counts in the frame accuracy alone, and there a prediction without a class is right for it."""
    right = frames = 0
    edits, truths, guesses = [], [], []
    for video in videos:
        scored, hit = np.zeros((2, video.predicted[-1].end), bool)
        labels = np.array([span.label or background for span in video.predicted], object)
        by_frame = labels.repeat([span.end - span.start for span in video.predicted])
        for start, end, label, _ in video.truth:
            scored[start:end] = True
            hit[start:end] |= by_frame[start:end] == label
        right, frames = right + int(hit.sum()), frames + int(scored.sum())
        truth, guess = (_actions(spans, scored, background) for spans in (video.truth, video.predicted))
        edits.append(edit_score([span.label for span in truth], [span.label for span in guess]))
        truths.append(truth)
        guesses.append(guess)
    return SegmentScores(
        frame_accuracy=100 * right / max(frames, 1),
        **{f"f1_{overlap}": f1_score(truths, guesses, overlap) for overlap in F1_OVERLAPS},
        edit=float(np.mean(edits)),
        map=float(np.mean([mean_average_precision(truths, guesses, overlap) for overlap in MAP_OVERLAPS])),
        videos=len(videos),
        frames=frames,
        unscored_frames=sum(video.predicted[-1].end for video in videos) - frames,
    )


def _actions(spans: Sequence[Span], scored: np.ndarray, background: str | None) -> list[Span]:
    """The spans of a class, as they lie once the frames that are not scored are cut out of the video."""
    place = np.append(0, scored.cumsum())
    moved = (span._replace(start=int(place[span.start]), end=int(place[span.end])) for span in spans)
    return [span for span in moved if span.end > span.start and span.label not in (None, background)]


def edit_score(truth: Sequence[str | None], guess: Sequence[str | None]) -> float:
    """100 less the Levenshtein distance between the orders of labels, as a share of the longer one."""
    steps = np.arange(len(guess) + 1)
    row, guessed = steps, np.array(guess, object)
    for number, label in enumerate(truth, 1):
        row = np.append(number, np.minimum(row[1:] + 1, row[:-1] + (guessed != label)))
        row = np.minimum.accumulate(row - steps) + steps
    return 100 * (1 - int(row[-1]) / max(len(truth), len(guess), 1))


Videos = Sequence[Sequence[Span]]


def f1_score(truths: Videos, guesses: Videos, overlap: int) -> float:
    found = sum(hit for hits in _matches(truths, guesses, overlap).values() for _, hit in hits)
    spans = sum(map(len, truths)) + sum(map(len, guesses))
    return 200 * found / spans if spans else 100.0


def mean_average_precision(truths: Videos, guesses: Videos, overlap: int) -> float:
    """Over the classes that occur in the truth. Precision is interpolated."""
    labels, counts = np.unique([str(span.label) for spans in truths for span in spans], return_counts=True)
    matches, precisions = _matches(truths, guesses, overlap), []
    for label, count in zip(labels.tolist(), counts, strict=True):
        hits = np.array([hit for _, hit in sorted(matches[label], key=lambda match: -match[0])], bool)
        precision = hits.cumsum() / np.arange(1, len(hits) + 1)
        precisions.append(np.maximum.accumulate(precision[::-1])[::-1][hits].sum() / count)
    return 100 * float(np.mean(precisions)) if precisions else 0.0


def _matches(truths: Videos, guesses: Videos, overlap: int) -> dict[str | None, list[tuple[float, bool]]]:
    """By label, each guess's confidence and whether it found a true span, which only one guess may find."""
    matches = defaultdict(list)
    for truth, guess in zip(truths, guesses, strict=True):
        starts, ends = np.array([span[:2] for span in truth], np.int64).reshape(-1, 2).T
        labels = np.array([span.label for span in truth], object)
        free = np.ones(len(truth), bool)
        for start, end, label, confidence in sorted(guess, key=lambda span: -span.confidence):
            shared = np.minimum(ends, end) - np.maximum(starts, start)
            union = np.maximum(ends, end) - np.minimum(starts, start)
            near = np.flatnonzero(free & (labels == label) & (100 * shared >= overlap * union))
            if len(near):
                free[near[(shared / union)[near].argmax()]] = False
            matches[label].append((confidence, bool(len(near))))
    return matches
