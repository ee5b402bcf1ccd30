"""Fitted thresholds."""

from pathlib import Path
from typing import Any

from pydantic import Field

from tmask_cache.runs.record import now
from tmask_cache.system.records import Record, Value
from tmask_cache.workspace import Workspace


class Convergence(Value):
    """KL divergence of a sample's distances from those of all training clips, over repeated draws."""

    clips: int
    mean: float
    spread: float


class Threshold(Record):
    name: str
    cache_fingerprint: str
    training_data: str
    """A digest of the sampling and of the training clips. A threshold serves only the same again."""
    settings: dict[str, Any]
    clips: int
    mode: float
    delta: float
    tau: float
    masked_fraction: float
    """Of all tokens of the clips that were fitted on."""
    bin_width: float
    histogram: list[int]
    """Counts of distances in equal bins from 0. The last bin also holds all larger ones."""
    convergence: list[Convergence] = []
    fitted: str = Field(default_factory=now)

    def path(self, workspace: Workspace) -> Path:
        return workspace.thresholds / f"{self.name}.json"


def list_thresholds(workspace: Workspace) -> list[Threshold]:
    """Oldest first."""
    found = (Threshold.read(path) for path in workspace.thresholds.glob("[!.]*.json"))
    return sorted(found, key=lambda threshold: threshold.fitted)
