"""What the trainer asks a source for, and what it gets."""

import itertools
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Windows:
    clips: np.ndarray
    starts: np.ndarray
    """Where each lies in its source."""
    seeds: np.ndarray
    """For whatever is drawn at random: a mask, queries, dropout."""

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, some: slice | np.ndarray) -> "Windows":
        return Windows(self.clips[some], self.starts[some], self.seeds[some])

    def split(self, size: int, never_alone: bool = False) -> list["Windows"]:
        """With `never_alone`, a single window that is left over joins the piece before it."""
        starts = list(range(0, len(self), size))
        if never_alone and len(self) > size and len(self) % size == 1:
            starts.pop()
        return [self[start:stop] for start, stop in itertools.pairwise([*starts, len(self)])]


@dataclass(frozen=True)
class Batch:
    """On the device. The next batch may overwrite `tokens`."""

    seeds: np.ndarray
    tokens: Tensor
    distances: Tensor | None = None
    inverse_norm: Tensor | None = None
    motion: Tensor | None = None


class Source(Protocol):
    def epoch(self, seed: int, epoch: int) -> Windows:
        """Every clip once, in an order that follows from the seed and the epoch."""

    def scored(self, seed: int, middle_only: bool, variant: int) -> tuple[Windows, np.ndarray]:
        """The windows that stand for the clips, each once, and [clips, n]: which of them belong to each clip."""

    def load(self, requests: Sequence[Windows]) -> Generator[Batch, None, None]: ...


def window_seeds(seed: int, videos: np.ndarray | int, first_frames: np.ndarray) -> np.ndarray:
    """For testing: a window's seed depends on its content, and not on which other clips are tested."""
    return (videos ^ first_frames * 0x9E3779B1 ^ seed * 0x45D9F3B) & 0xFFFFFFFF
