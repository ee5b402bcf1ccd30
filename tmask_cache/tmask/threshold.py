"""Equation 2: tau is the mode of the distances plus delta."""

import numpy as np
from numpy.typing import ArrayLike

from tmask_cache.errors import UserError

_BINS = 4096


def distance_mode(distances: ArrayLike) -> float:
    """The peak of a Gaussian kernel density with Silverman's bandwidth. A histogram's peak would depend on its bins."""
    values = np.asarray(distances, np.float64).ravel()
    if not len(values) or not np.isfinite(values).all():
        raise UserError("A mode needs at least one distance, and all of them finite.")
    # The rule needs the width of the peak, which the long tail of moving tokens must not inflate. So it is taken
    # from the shortest interval that holds a quarter of the values: 0.637 standard deviations of a Gaussian.
    values, quarter = np.sort(values), max(1, len(values) // 4) % len(values)
    spans = values[quarter:] - values[: len(values) - quarter]
    densest, deviation = values[spans.argmin()], spans.min() / 0.637
    if deviation == 0:
        return float(densest)
    bandwidth = 0.9 * deviation * len(values) ** -0.2
    # Bins far finer than the bandwidth turn the density into one convolution.
    counts, edges = np.histogram(values, _BINS, (max(values[0], densest - 20 * deviation), densest + 20 * deviation))
    width = edges[1] - edges[0]
    reach = min(int(4 * bandwidth / width) + 1, _BINS // 2 - 1)
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) * width / bandwidth) ** 2)
    return float(edges[np.convolve(counts, kernel, "same").argmax()] + width / 2)


def kl_divergence(full: ArrayLike, sample: ArrayLike) -> float:
    """KL(full || sample) between two histograms, in nats. Half a count is added where the sample has none."""
    p, q = np.asarray(full, np.float64), np.asarray(sample, np.float64)
    p, q = p[p > 0], np.maximum(q[p > 0], 0.5)
    p, q = p / p.sum(), q / q.sum()
    return float((p * np.log(p / q)).sum())
