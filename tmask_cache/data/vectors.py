"""A source of vectors that lie in memory, one for each clip."""

from collections.abc import Generator, Sequence

import numpy as np
from torch import Tensor

from tmask_cache.data.windows import Batch, Windows
from tmask_cache.system.hardware import to_device


class Vectors:
    def __init__(self, rows: Tensor) -> None:
        self._rows = rows

    def epoch(self, seed: int, epoch: int) -> Windows:
        random = np.random.default_rng([seed, epoch])
        order = random.permutation(len(self._rows))
        return Windows(order, order, random.integers(2**32, size=len(order)))

    def scored(self, seed: int, middle_only: bool, variant: int) -> tuple[Windows, np.ndarray]:
        every = np.arange(len(self._rows))
        return Windows(every, every, every), every[:, None]

    def load(self, requests: Sequence[Windows]) -> Generator[Batch, None, None]:
        for windows in requests:
            yield Batch(windows.seeds, self._rows.index_select(0, to_device(windows.starts, self._rows.device)))
