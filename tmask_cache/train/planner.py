"""From settings as typed to a plan: every default resolved, and its clips checked."""

from collections import Counter
from typing import Any

import torch

from tmask_cache.data.clips import CachedClips
from tmask_cache.errors import some
from tmask_cache.manifest.store import load_manifest
from tmask_cache.probes.catalogue import check_probe, probe_class
from tmask_cache.runs.choice import epoch_to_keep
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.thresholds import Threshold
from tmask_cache.settings import DataSettings, ProbeSettings
from tmask_cache.system.files import digest
from tmask_cache.system.hardware import training_precision
from tmask_cache.system.progress import log
from tmask_cache.tmask.rules import NO_MASK, resolve_options, supplied
from tmask_cache.train.probe_plan import ProbePlan
from tmask_cache.train.thresholds import current_threshold
from tmask_cache.workspace import Workspace


class Planner:
    """Plans any number of runs, reading the manifest, each cache and each threshold once."""

    def __init__(self, workspace: Workspace, device: torch.device, dry_run: bool = False) -> None:
        self.workspace, self.manifest = workspace, load_manifest(workspace)
        self.device, self._dry_run = device, dry_run
        self._data: dict[str, CachedClips] = {}
        self._thresholds: dict[CachedClips, Threshold] = {}
        self._epochs: dict[CachedClips, str] = {}
        self._few: dict[tuple[CachedClips, int, int], CachedClips] = {}

    def data(self, settings: DataSettings) -> CachedClips:
        asked = digest(settings.given(DataSettings))
        if asked not in self._data:
            data = CachedClips(self.workspace, settings, self.manifest, others=self._data.values())
            self._data[asked] = next((old for old in self._data.values() if old.settings == data.settings), data)
        return self._data[asked]

    def training_clips(self, settings: ProbeSettings) -> CachedClips:
        """`data`, cut down to the run's shots."""
        whole, shots = self.data(settings), settings.shots
        if shots is None:
            return whole
        if (whole, shots, settings.seed) not in self._few:
            counts = Counter(whole.train.clips.labels)
            noted = any(key[:2] == (whole, shots) for key in self._few)
            if not noted and (short := [f"{name} ({count})" for name, count in counts.items() if count < shots]):
                log.info(f"These classes have under {shots:,} training clips, and all are used: {some(short)}.")
            self._few[whole, shots, settings.seed] = whole.few(shots, settings.seed)
        return self._few[whole, shots, settings.seed]

    def keep_epoch(self, settings: ProbeSettings) -> str:
        """What `auto` means. Choosing an epoch would give a few-shot run the validation clips' labels too."""
        data = self.data(settings)
        if settings.keep_epoch != "auto" or settings.shots:
            return "last" if settings.keep_epoch == "auto" else settings.keep_epoch
        if data not in self._epochs:
            self._epochs[data] = epoch_to_keep(self.workspace, len(data.val.clips), data.training_digest)
        return self._epochs[data]

    def plan(self, settings: ProbeSettings) -> ProbePlan:
        """Settings that do not apply to the probe are dropped, so that equal work has one name."""
        check_probe(settings.probe, settings.probe_option)
        kind, options = probe_class(settings.probe), resolve_options(settings.mask, settings.mask_option)
        mask, options = (settings.mask, options) if kind.reads_patches else (NO_MASK, {})
        data = self.data(settings)
        data.cache.require_tokens()
        data.scored("test", settings.test_view)
        if settings.augment:
            data.augmented(settings.augment, settings.flip)
        needs_tau = "tau" in supplied(mask, options)
        tau, delta, threshold = settings.tau if needs_tau else None, None, None
        if needs_tau and tau is None:
            if data not in self._thresholds:
                self._thresholds[data] = current_threshold(data, save=not self._dry_run)
            threshold = self._thresholds[data]
            delta = threshold.delta if settings.delta is None else settings.delta
        resolved: dict[str, Any] = {
            "keep_epoch": self.keep_epoch(settings),
            "mask": mask,
            "mask_option": options,
            "tau": tau,
            "delta": delta,
            "lr": settings.lr or kind.learning_rate,
            "train_queries": settings.train_queries if kind.attends_between_tokens else None,
            "flip": settings.flip and settings.augment > 0,
            "test_view": self.manifest.view_names(settings.test_view) if settings.test_view else (),
            "precision": training_precision(settings.precision, self.device) if kind.reads_patches else "float32",
            "cache_fingerprint": data.cache.identity.fingerprint,
        }
        identity = RunIdentity(**settings.model_dump() | data.settings.model_dump() | resolved)
        tau = threshold.mode + delta if threshold and delta is not None else tau
        return ProbePlan(identity, self.training_clips(settings), tau, threshold)
