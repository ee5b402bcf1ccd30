"""Rows of the benchmark table, and how they are timed."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from tmask_cache.system.hardware import synchronise

Rate = Callable[[], float]
"""Does some work and returns its rate."""


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: float
    baseline: float | None = None
    baseline_is: str = ""
    speed_up: float | None = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "speed_up", self.ours / self.baseline if self.baseline else None)


@dataclass(frozen=True)
class Rig:
    device: torch.device
    repeats: int
    small: bool = False
    """Toy sizes. They show that the benchmark runs, and nothing about speed."""
    quick: bool = False
    """Real sizes, but only the rows that show whether a GPU is well used."""

    def seconds(self, work: Callable[[], object]) -> float:
        synchronise(self.device)
        began = time.perf_counter()
        work()
        synchronise(self.device)
        return time.perf_counter() - began

    def rate(self, count: float, work: Callable[[], object]) -> Rate:
        return lambda: count / self.seconds(work)

    def median_seconds(self, work: Callable[[], object]) -> float:
        return statistics.median(self.seconds(work) for _ in range(self.repeats))

    def in_turn(self, rates: Sequence[Rate]) -> list[float]:
        """Medians. The contenders take turns, so that a slow spell of the machine falls on all of them."""
        rounds = [[rate() for rate in rates] for _ in range(self.repeats)]
        return [statistics.median(measured) for measured in zip(*rounds, strict=True)]
