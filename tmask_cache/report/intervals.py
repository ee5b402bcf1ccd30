"""How sure a difference in accuracy is. Neighbouring clips are not independent, so whole subjects are resampled."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse, stats

FEWEST_SUBJECTS = 8
RESAMPLES = 4000
_AT_ONCE = 250


@dataclass(frozen=True)
class Interval:
    low: float
    high: float

    def verdict(self, method: str) -> str:
        # Gains that cancel leave rounding errors of either sign.
        low, high = round(self.low, 9), round(self.high, 9)
        return f"{method} better" if low > 0 else f"{method} worse" if high < 0 else "within noise"


class Gains:
    """Per clip, how much more often one method is right than another, summed by subject.

    A score is the mean over `groups` (views) of the mean over `labels` of the mean gain. With one label for all
    clips that is the difference in top-1; with their classes, in balanced accuracy. In percentage points.
    """

    def __init__(self, gains: np.ndarray, subjects: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> None:
        (self.subjects, subject), (group_names, group), (label_names, label) = (
            np.unique(values, return_inverse=True) for values in (subjects, groups, labels)
        )
        self._shape = len(group_names), len(label_names)
        places = subject, np.ravel_multi_index((group, label), self._shape)
        size = len(self.subjects), len(group_names) * len(label_names)
        self._sums, self._counts = (sparse.csr_array((v, places), size) for v in (100.0 * gains, np.ones(len(gains))))

    def _scores(self, weights: np.ndarray) -> np.ndarray:
        """One for each row of `weights`, which says how often each subject counts."""
        sums, counts = ((weights @ table).reshape(-1, *self._shape) for table in (self._sums, self._counts))
        present = (counts > 0).sum(2)
        by_group = (sums / np.maximum(counts, 1)).sum(2) / np.maximum(present, 1)
        return by_group.sum(1) / (present > 0).sum(1)

    def difference(self) -> float:
        return float(self._scores(np.ones((1, len(self.subjects))))[0])

    def by_subject(self) -> dict[str, float]:
        return dict(zip(self.subjects.tolist(), self._scores(np.eye(len(self.subjects))).tolist(), strict=True))

    def interval(self) -> Interval | None:
        """A 95% bootstrap interval, or None with too few subjects."""
        count = len(self.subjects)
        if count < FEWEST_SUBJECTS:
            return None
        random = np.random.default_rng(0)
        draws = (random.multinomial(count, np.full(count, 1 / count), _AT_ONCE) for _ in range(RESAMPLES // _AT_ONCE))
        scores = np.concatenate([self._scores(weights) for weights in draws])
        # Plain percentiles are too narrow for few subjects. These give a mean the width of Student's interval.
        tail = stats.norm.cdf(stats.t.ppf(0.025, count - 1) * np.sqrt(count / (count - 1)))
        return Interval(*np.quantile(scores, [tail, 1 - tail]).tolist())
