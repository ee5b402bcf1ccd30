"""Accuracy, in percent."""

import numpy as np

from tmask_cache.system.records import Value

METRICS = ("balanced", "top1", "top5")


class Scores(Value):
    balanced: float
    """The mean recall of the classes that are present."""
    top1: float
    top5: float
    clips: int


def label_ranks(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many classes are preferred to each clip's own: 0 is a correct prediction. Ties go to the earlier class."""
    known = labels < logits.shape[1]
    true = np.take_along_axis(logits, np.where(known, labels, 0)[:, None], axis=1)
    # Written so that a NaN is never a hit.
    ahead = ~(logits <= true) | ((logits == true) & (np.arange(logits.shape[1]) < labels[:, None]))
    return np.where(known, ahead.sum(1), np.iinfo(np.int64).max)


def score(logits: np.ndarray, labels: np.ndarray) -> Scores:
    ranks = label_ranks(logits, labels)
    counts, hits = np.bincount(labels), np.bincount(labels, ranks == 0)
    recalls = hits[counts > 0] / counts[counts > 0]
    return Scores(
        balanced=100 * recalls.mean(), top1=100 * (ranks == 0).mean(), top5=100 * (ranks < 5).mean(), clips=len(labels)
    )


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    """The mean over the clips whose class was trained."""
    known = labels < logits.shape[1]
    with np.errstate(invalid="ignore"):
        shifted = logits[known].astype(np.float64) - logits[known].max(1, keepdims=True)
    losses = np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(shifted)), labels[known]]
    return float(losses.mean()) if len(losses) else 0.0
