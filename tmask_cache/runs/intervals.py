"""How sure an accuracy or a difference is. A person's clips are not independent, so the unit is the person.

The standard error is the jackknife's, which leaves out one person at a time. Nothing is drawn at random.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

_TAIL = 0.025
_NORMAL = float(special.ndtri(1 - _TAIL))


@dataclass(frozen=True)
class Sample:
    """A score of clips: the mean over `groups` of the mean over `classes` of the mean of `values`.

    All four have an entry per clip, and all but `values` are numbers from 0. With one class for all clips the score
    is top-1 accuracy, and with their own it is balanced accuracy.
    """

    values: np.ndarray
    units: np.ndarray
    """The person of each clip, or whatever else is independent."""
    groups: np.ndarray
    classes: np.ndarray

    @cached_property
    def _cells(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each clip's cell, and the cells' sums and counts as [groups, classes]."""
        shape = self.groups.max() + 1, self.classes.max() + 1
        cells = self.groups * shape[1] + self.classes
        sums, counts = (np.bincount(cells, v, shape[0] * shape[1]).reshape(shape) for v in (self.values, None))
        return cells, sums, counts

    @cached_property
    def weights(self) -> np.ndarray:
        """Each clip's share in the score."""
        cells, _, counts = self._cells
        present = (counts > 0).sum(1)
        return 1 / (counts.ravel()[cells] * present[self.groups] * np.count_nonzero(present))

    @cached_property
    def score(self) -> float:
        return float((self.weights * self.values).sum())

    @cached_property
    def without_each(self) -> np.ndarray:
        """The score with each unit left out in turn. A class or a group that only it has goes with it."""
        cells, sums, counts = self._cells
        units = np.cumsum(np.bincount(self.units) > 0)[self.units] - 1
        pairs, pair = np.unique(units * counts.size + cells, return_inverse=True)
        unit, cell = np.divmod(pairs, counts.size)
        means, left = sums / np.maximum(counts, 1), counts.ravel()[cell] - np.bincount(pair)
        after = np.where(left, (sums.ravel()[cell] - np.bincount(pair, self.values)) / np.maximum(left, 1), 0)

        def by_unit_and_group(changes: np.ndarray) -> np.ndarray:
            places = unit * len(counts) + cell // counts.shape[1]
            return np.bincount(places, changes, (unit[-1] + 1) * len(counts)).reshape(-1, len(counts))

        totals = means.sum(1) + by_unit_and_group(after - means.ravel()[cell])
        present = (counts > 0).sum(1) - by_unit_and_group(left == 0)
        return (totals / np.maximum(present, 1)).sum(1) / np.maximum((present > 0).sum(1), 1)

    def _variance_and_quantile(self) -> tuple[float, float]:
        count = len(self.without_each)
        return (count - 1) * float(self.without_each.var()), float(special.stdtrit(count - 1, 1 - _TAIL))

    def share_interval(self) -> tuple[float, float]:
        """For values from 0 to 1: Korn and Graubard's interval, which stays within those and never has no width.

        It is Clopper and Pearson's, for as many independent clips as would give this variance, but never more than
        there are. That number then shrinks as far as Student's quantile for so few units exceeds the normal one.
        """
        if len(self.without_each) < 2:
            return 0.0, 1.0
        (variance, quantile), share = self._variance_and_quantile(), float(np.clip(round(self.score, 12), 0, 1))
        clips = 1 / float(np.square(self.weights).sum())
        if 0 < share < 1 and variance > 0:
            clips = min(clips, share * (1 - share) / variance)
        hits, misses = (part * clips * (_NORMAL / quantile) ** 2 for part in (share, 1 - share))
        low = float(special.betaincinv(hits, misses + 1, _TAIL)) if hits else 0.0
        return low, float(special.betaincinv(hits + 1, misses, 1 - _TAIL)) if misses else 1.0

    def difference_interval(self) -> tuple[float, float]:
        """For values from -1 to 1: Student's interval.

        A few people may agree by luck, so it is never narrower than if all clips were independent.
        """
        if len(self.without_each) < 2:
            return -1.0, 1.0
        variance, quantile = self._variance_and_quantile()
        of_clips = float(self.values.var() * np.square(self.weights).sum())
        margin = max(quantile * variance**0.5, _NORMAL * of_clips**0.5)
        return max(self.score - margin, -1.0), min(self.score + margin, 1.0)
