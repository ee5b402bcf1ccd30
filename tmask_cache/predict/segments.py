"""From the logits of overlapping windows to probabilities over time, and on to labelled stretches of the video."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from tmask_cache.manifest.clips import UNKNOWN
from tmask_cache.predict.search import search
from tmask_cache.predict.windows import Slides
from tmask_cache.system.records import result


@dataclass(frozen=True)
class Segment:
    start: float
    """In seconds, as is `end`."""
    end: float
    label: str
    confidence: float
    """The label's probability, as a mean over the segment's frames. For `UNKNOWN`, that of the labels it replaces."""
    start_frame: int
    end_frame: int
    """Exclusive."""


@result
class Probabilities:
    """The video in short pieces, without gaps."""

    frames: np.ndarray
    """[pieces + 1]: where each begins, and then where the last ends."""
    seconds: np.ndarray
    """The same places."""
    values: np.ndarray
    """[pieces, classes]."""


def over_time(
    slides: Slides, logits: np.ndarray, likeness: Sequence[np.ndarray], seconds: np.ndarray, frames: range | None = None
) -> Probabilities:
    """`logits` are calibrated. `seconds` is `edge_seconds` of the video, and the windows cover its `frames`."""
    if slides.whole:
        cuts, values = np.array([0, len(slides.pool)]), softmax(logits, axis=1)
    elif slides.tiles:
        cuts, values = slides.tiles.cuts, search(slides.tiles, logits, likeness)
    else:
        cuts = np.union1d(slides.starts, slides.ends)
        first, end = (np.searchsorted(bounds, cuts[:-1], side="right") for bounds in (slides.ends, slides.starts))
        sums = np.concatenate([np.zeros((1, logits.shape[1])), logits.cumsum(0, np.float64)])
        values = softmax((sums[end] - sums[first]) / (end - first)[:, None], axis=1)
    frames = frames or range(len(seconds) - 1)
    edges = slides.frame_edges(cuts, frames.start, frames.stop)
    # Where sampled frames repeat, a piece may have none of its own.
    edges, values = np.unique(edges), values[np.diff(edges) > 0]
    return Probabilities(edges, seconds[edges], values.astype(np.float32))


def find_segments(
    found: Probabilities, classes: Sequence[str], min_seconds: float = 0, min_confidence: float = 0
) -> list[Segment]:
    """Segments that cover the video without gaps."""
    sizes = np.diff(found.frames)
    labels = _likeliest(found.values * sizes[:, None], found.seconds, min_seconds)
    sums = np.append(0, np.cumsum(found.values[np.arange(len(labels)), labels] * sizes))

    def stretches() -> tuple[np.ndarray, np.ndarray]:
        cuts = np.append(np.flatnonzero(np.diff(labels, prepend=-1)), len(labels))
        return cuts, (np.diff(sums[cuts]) / np.diff(found.frames[cuts])).clip(0, 1)

    names = [*classes, UNKNOWN]
    cuts, confidences = stretches()
    labels[np.repeat(confidences < min_confidence, np.diff(cuts))] = names.index(UNKNOWN)
    cuts, confidences = stretches()
    return [
        Segment(
            start=float(found.seconds[first]),
            end=float(found.seconds[end]),
            label=names[labels[first]],
            confidence=float(confidence),
            start_frame=int(found.frames[first]),
            end_frame=int(found.frames[end]),
        )
        for (first, end), confidence in zip(itertools.pairwise(cuts), confidences, strict=True)
    ]


def _likeliest(gains: np.ndarray, seconds: np.ndarray, shortest: float) -> np.ndarray:
    """Each piece's label, so that the sum of their `gains` is greatest and no label lasts under `shortest`."""
    if shortest <= np.diff(seconds).min():
        return gains.argmax(1)
    sums = np.concatenate([np.zeros((1, gains.shape[1])), gains.cumsum(0)])
    # For a segment that ends at each cut: the last cut at which it can start. The whole video always may be one.
    latest = np.searchsorted(seconds, seconds - shortest + 1e-9, side="right") - 1
    latest[-1] = max(latest[-1], 0)
    best, (came_from, label_of) = np.full(len(seconds), -np.inf), np.zeros((2, len(seconds)), np.int64)
    lead, began, offered = np.zeros(gains.shape[1]), np.zeros(gains.shape[1], np.int64), 0
    for end in np.flatnonzero(latest >= 0).tolist():
        for start in range(offered + 1, latest[end] + 1):
            better = best[start] - sums[start] > lead
            lead[better], began[better] = best[start] - sums[start, better], start
        offered, label = latest[end], (lead + sums[end]).argmax()
        best[end], came_from[end], label_of[end] = lead[label] + sums[end, label], began[label], label
    labels, end = np.empty(len(gains), np.int64), len(gains)
    while end:
        labels[came_from[end] : end], end = label_of[end], came_from[end]
    return labels
