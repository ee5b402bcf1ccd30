"""From settings as typed to a run: every default resolved, its clips checked, and its folder named."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from tmask_cache.data.clips import Data, PartClips
from tmask_cache.manifest.store import load_manifest
from tmask_cache.probes.catalogue import code_digest, probe_class
from tmask_cache.runs.thresholds import Threshold
from tmask_cache.settings import DataSettings, ProbeSettings
from tmask_cache.system.files import digest
from tmask_cache.system.hardware import training_precision
from tmask_cache.train.thresholds import current_threshold
from tmask_cache.workspace import Workspace

# The cache's fingerprint and the digest of the clips stand for these.
NOT_IDENTITY = {"cache", "backbone", "exclude_missing"}
_LONGEST_WORD = 64


def folder_word(probe: str) -> str:
    return re.sub(r"[^A-Za-z0-9-]+", "-", probe.rpartition(":")[2])[:_LONGEST_WORD]


@dataclass(frozen=True)
class Planned:
    settings: ProbeSettings
    data: Data
    test: PartClips
    tau: float | None
    threshold: Threshold | None

    @cached_property
    def folder(self) -> Path:
        settings, data = self.settings, self.data
        identity = [
            settings.model_dump(exclude={*NOT_IDENTITY, "layer"}),
            data.cache.identity.fingerprint,
            data.training_digest,
        ]
        probe = folder_word(settings.probe)
        return (
            data.workspace.runs
            / f"{probe}-{settings.mask}-{digest([identity, self.tau, code_digest(settings.probe)])[:12]}"
        )

    @property
    def batch_key(self) -> tuple[object, ...]:
        """Equal for runs that can share every batch."""
        s = self.settings
        return self.data.settings, s.seed, s.epochs, s.batch_size, s.precision, s.augment, s.flip, s.test_view


class Planner:
    """Plans any number of runs, reading the manifest, each cache and each threshold once."""

    def __init__(self, workspace: Workspace, device: torch.device, dry_run: bool = False) -> None:
        self.workspace, self.manifest = workspace, load_manifest(workspace)
        self._device, self._dry_run = device, dry_run
        self._data: dict[str, Data] = {}
        self._thresholds: dict[Data, Threshold] = {}

    def data(self, settings: DataSettings) -> Data:
        asked = digest(settings.given(DataSettings))
        if asked not in self._data:
            data = Data(self.workspace, settings, self.manifest)
            self._data[asked] = next((old for old in self._data.values() if old.settings == data.settings), data)
        return self._data[asked]

    def plan(self, settings: ProbeSettings) -> Planned:
        """Settings that do not apply to the probe are dropped, so that equal work has one name."""
        kind, data = probe_class(settings.probe), self.data(settings)
        test = data.scored("test", settings.test_view)
        if settings.augment:
            data.augmented(settings.augment, settings.flip)
        mask = settings.mask if kind.reads_patches else "none"
        tau, delta, threshold = (None if mask == "none" else settings.tau), None, None
        if mask != "none" and tau is None:
            if data not in self._thresholds:
                self._thresholds[data] = current_threshold(data, save=not self._dry_run)
            threshold = self._thresholds[data]
            delta = threshold.delta if settings.delta is None else settings.delta
        resolved = settings.changed(
            **data.settings.model_dump(),
            mask=mask,
            tau=tau,
            delta=delta,
            lr=settings.lr or kind.learning_rate,
            train_queries=settings.train_queries if kind.attends_between_tokens else None,
            flip=settings.flip and settings.augment > 0,
            test_view=self.manifest.view_names(settings.test_view) if settings.test_view else (),
            precision=training_precision(settings.precision, self._device) if kind.reads_patches else "float32",
        )
        return Planned(
            resolved, data, test, threshold.mode + delta if threshold and delta is not None else tau, threshold
        )
