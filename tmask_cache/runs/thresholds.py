"""Fitted thresholds."""

from pathlib import Path
from typing import Any

from pydantic import Field

from tmask_cache.errors import DamagedFile, UserError
from tmask_cache.runs.record import now
from tmask_cache.settings import ThresholdSettings
from tmask_cache.system.command_line import command_line
from tmask_cache.system.files import digest
from tmask_cache.system.pictures import picture_note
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

    def picture_note(self) -> dict[str, Any]:
        """Should the record be damaged, its picture still tells which clips it was for, and how to fit it again."""
        options = {name: value for name, value in self.settings.items() if name not in ("backbone", "layer")}
        return {"fitted_on": [self.cache_fingerprint, self.training_data], "options": options}


def threshold_paths(workspace: Workspace) -> list[Path]:
    return sorted(workspace.thresholds.glob("[!.]*.json"))


def read_threshold(path: Path) -> Threshold:
    try:
        return Threshold.read(path)
    except DamagedFile as error:
        removal = f"`{command_line('remove', path.stem)}`"
        options = (picture_note(path.with_suffix(".png")) or {}).get("options")
        remedy = f"`{command_line('fit-threshold', **options)}`, or {removal}" if options else removal
        raise DamagedFile(f"{path} is damaged. Run {remedy}.") from error


def stored_thresholds(workspace: Workspace) -> tuple[list[Threshold], dict[Path, str]]:
    """The sound ones, oldest first, and what is wrong with each of the others."""
    sound, damaged = [], {}
    for path in threshold_paths(workspace):
        try:
            sound.append(read_threshold(path))
        except UserError as error:
            damaged[path] = str(error)
    return sorted(sound, key=lambda threshold: threshold.fitted), damaged


def threshold_name(cache_fingerprint: str, training_data: str, settings: ThresholdSettings) -> str:
    return digest([cache_fingerprint, training_data, settings.videos, settings.seed, settings.delta])


def latest_threshold(workspace: Workspace, cache_fingerprint: str, training_data: str) -> Threshold | None:
    """The last that was fitted on these clips. If that may be a damaged one, no other takes its place."""
    (sound, damaged), clips = stored_thresholds(workspace), [cache_fingerprint, training_data]
    matching = [one for one in sound if [one.cache_fingerprint, one.training_data] == clips]
    written = matching[-1].path(workspace).stat().st_mtime_ns if matching else 0
    for record, damage in damaged.items():
        if (picture := record.with_suffix(".png")).exists():
            suspect = (picture_note(picture) or {}).get("fitted_on") in (None, clips)
        else:  # Training fitted it, with the default settings.
            suspect = record.stem == threshold_name(cache_fingerprint, training_data, ThresholdSettings())
        if suspect and record.stat().st_mtime_ns >= written:
            raise DamagedFile(f"The threshold of these clips cannot be told: {damage}")
    return matching[-1] if matching else None
