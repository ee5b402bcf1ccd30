"""From the logits of overlapping windows to labelled stretches of the video."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from tmask_cache.predict.windows import Slides

UNKNOWN = "unknown"
"""The label of a segment whose confidence is too low."""


@dataclass(frozen=True)
class Segment:
    start: float
    """In seconds, as is `end`."""
    end: float
    label: str
    confidence: float
    """The label's softmax probability, as a mean over the segment's frames."""
    start_frame: int
    end_frame: int
    """Exclusive."""


def find_segments(slides: Slides, logits: np.ndarray, classes: Sequence[str], seconds: np.ndarray) -> list[Segment]:
    """Segments that cover the video without gaps. `seconds` is `edge_seconds` of it."""
    length = len(seconds) - 1
    edges, means = (np.array([0, length]), logits) if slides.whole else _pieces(slides, logits, length)
    labels, confidence, sizes = means.argmax(1), softmax(means, axis=1).max(1), np.diff(edges)
    changes = [*np.flatnonzero(np.diff(labels, prepend=-1)), len(labels)]
    return [
        Segment(
            start=float(seconds[edges[first]]),
            end=float(seconds[edges[end]]),
            label=classes[labels[first]],
            confidence=float(np.average(confidence[first:end], weights=sizes[first:end])),
            start_frame=int(edges[first]),
            end_frame=int(edges[end]),
        )
        for first, end in itertools.pairwise(changes)
    ]


def _pieces(slides: Slides, logits: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Cut the video wherever a window starts or ends. Returns the cuts, and each piece's windows' mean logits."""
    ends = slides.starts + slides.window
    cuts = np.union1d(slides.starts, ends)
    # A frame goes with the nearest sampled one.
    edges = np.concatenate([[0], (slides.pool[cuts[1:-1] - 1] + slides.pool[cuts[1:-1]]) // 2 + 1, [length]])
    held = np.diff(edges) > 0
    first, end = (np.searchsorted(bounds, cuts[:-1][held], side="right") for bounds in (ends, slides.starts))
    sums = np.concatenate([np.zeros((1, logits.shape[1])), logits.cumsum(0, np.float64)])
    return np.unique(edges), (sums[end] - sums[first]) / (end - first)[:, None]
