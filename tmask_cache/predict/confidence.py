"""Temperature scaling: one number that divides the logits, so that a probability says how often a label is right."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

_BOUNDS = np.log([0.05, 50])


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float | None:
    """By least cross-entropy, over the clips whose class was trained. None without any.

    As in Platt scaling, n clips can vouch for at most (n + 1) / (n + 2). Else a few clips that are all right would
    drive every confidence to 1.
    """
    known = labels < logits.shape[1]
    logits, labels, count = logits[known].astype(np.float64), labels[known], int(known.sum())
    if not count or logits.shape[1] < 2:
        return None
    targets = np.full_like(logits, 1 / (count + 2) / (logits.shape[1] - 1))
    targets[np.arange(count), labels] = (count + 1) / (count + 2)

    def loss(log_temperature: float) -> float:
        return -(targets * log_softmax(logits / np.exp(log_temperature), axis=1)).sum() / count

    return float(np.exp(minimize_scalar(loss, bounds=_BOUNDS, method="bounded").x))
