"""Accuracy, in percent."""

from collections.abc import Sequence

import numpy as np

from tmask_cache.runs.stored import Value

METRICS = ("balanced", "top1", "top5")


class Scores(Value):
    balanced: float
    """The mean recall of the classes that are present."""
    top1: float
    top5: float
    clips: int


def label_numbers(labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Each label's place in `classes`. Labels that are not there get numbers past its end, and are never predicted."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*classes, *sorted(set(labels))]))}
    return np.array([numbers[label] for label in labels], np.int64)


def label_ranks(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many classes are preferred to each clip's own: 0 is a correct prediction. Ties go to the earlier class."""
    known = labels < logits.shape[1]
    own = np.take_along_axis(logits, np.where(known, labels, 0)[:, None], axis=1)
    ahead = (logits > own) | ((logits == own) & (np.arange(logits.shape[1]) < labels[:, None]))
    return np.where(known, ahead.sum(1), np.iinfo(np.int64).max)


def score(logits: np.ndarray, labels: np.ndarray) -> Scores:
    ranks = label_ranks(logits, labels)
    counts, hits = np.bincount(labels), np.bincount(labels, ranks == 0)
    recalls = hits[counts > 0] / counts[counts > 0]
    return Scores(
        balanced=100 * recalls.mean(), top1=100 * (ranks == 0).mean(), top5=100 * (ranks < 5).mean(), clips=len(labels)
    )
