"""From settings as typed to a network's plan: every default resolved, and its clips and weights checked."""

from dataclasses import replace
from typing import Any

from tmask_cache.cache.choice import backbone_name, choose_pixels
from tmask_cache.errors import UserError
from tmask_cache.finetune.networks.base import Start
from tmask_cache.finetune.networks.methods import METHODS
from tmask_cache.finetune.plan import NetworkPlan
from tmask_cache.finetune.settings import FinetuneSettings
from tmask_cache.settings import TEST_WINDOWS, ProbeSettings, Sampling, Task
from tmask_cache.system.hardware import training_precision
from tmask_cache.train.planner import Planner


class NetworkPlanner:
    """Plans any number of runs, reading each network's starting weights once."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._starts = planner, dict[tuple[Any, ...], Start]()

    def plan(self, settings: FinetuneSettings, keep_weights: bool = False) -> NetworkPlan:
        """With `keep_weights`, the starting weights stay in memory until the plan is carried out."""
        planner, on_pixels = self._planner, self._on_pixels(settings)
        data = planner.data(on_pixels)
        data.scored("test", settings.test_view)

        from tmask_cache.finetune.networks.catalogue import check_network, network_class

        backbone = backbone_name(settings.backbone) if settings.backbone else None
        choice = settings.method, backbone, settings.weights, data.sampling.frames, data.cache.identity.image_size
        start = self._starts.get(choice) or check_network(*choice)
        self._starts[choice], usual = replace(start, loaded=None), start.defaults
        batch_size, few = settings.batch_size or usual.batch_size, planner.training_clips(on_pixels)
        if network_class(start.method).couples_clips and min(batch_size, len(few.train.clips)) < 2:
            raise UserError(f"{start.method} compares the clips of a batch. Give it a --batch-size of 2 or more.")
        resolved: dict[str, Any] = {
            "backbone": start.backbone,
            "layer": None,
            "batch_size": batch_size,
            "lr": settings.lr or usual.rate(batch_size),
            "weight_decay": usual.weight_decay if settings.weight_decay is None else settings.weight_decay,
            "keep_epoch": planner.keep_epoch(on_pixels),
            "test_view": planner.manifest.view_names(settings.test_view) if settings.test_view else (),
            "precision": training_precision(settings.precision, planner.device),
            "cache_fingerprint": data.cache.identity.fingerprint,
            "network": {
                "method": start.method,
                "version": METHODS[start.method].version,
                "weights": start.weights,
                "weights_digest": start.digest,
                "crop": settings.crop,
                "brightness": settings.brightness,
                "test_windows": settings.test_windows if data.sampling.sampling == "window" else TEST_WINDOWS,
            },
        }
        identity = settings.changed(split=data.split).as_planned().changed(**data.settings.model_dump() | resolved)
        return NetworkPlan(identity, few, start if keep_weights and start.loaded is not None else None)

    def _on_pixels(self, settings: FinetuneSettings) -> ProbeSettings:
        """What a probe's planner needs to find the clips."""
        clips = settings.given(Sampling) | settings.given(Task)
        cache = choose_pixels(self._planner.workspace, settings.cache, settings.image_size, **clips)
        return settings.as_for_a_probe().changed(cache=str(cache.path), backbone=None)
