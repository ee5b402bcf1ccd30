"""A network that is to be trained from a pixel cache."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import torch

from tmask_cache.data.clips import CachedClips
from tmask_cache.data.pixel_batches import Augmentation, PixelBatches
from tmask_cache.errors import UserError
from tmask_cache.finetune.loading import load_network
from tmask_cache.finetune.networks.base import Network, Start
from tmask_cache.finetune.passes import pass_bytes, plan_passes
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.record import Run
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.train.cache_plan import CachePlan
from tmask_cache.train.learner import Learner
from tmask_cache.train.model import Model
from tmask_cache.train.trainer import Lesson


class NetworkPlan(CachePlan):
    """It shares its batches with no other run. With a `start` that holds its weights, they are not read again."""

    heavy = True

    def __init__(self, identity: RunIdentity, data: CachedClips, start: Start | None = None) -> None:
        super().__init__(identity, data)
        self.batch_key, self._start = self.folder, start

    def load(self, run: Run, device: torch.device) -> Model:
        return load_network(run, device)

    def prepare(self, plans: Sequence[Self], budget: Budget) -> tuple[list[Model], Lesson]:
        from tmask_cache.finetune.networks.catalogue import build_network, check_network

        data, s, device, settings = self.data, self.identity, budget.device, self.identity.network
        shape = s.frames, data.cache.identity.image_size
        start, self._start = self._start or check_network(s.probe, s.backbone, settings["weights"], *shape), None
        if start.digest != settings["weights_digest"]:
            raise UserError(f"The starting weights of {self.folder.name} have changed since it was planned. Try again.")
        self._defaults = start.defaults
        self.recipe = replace(self.recipe, optimiser=start.defaults.optimiser)
        network = build_network(start, data.classes, s.seed)
        model = Model(network, seed=s.seed, precision=s.precision)
        batch_size = min(s.batch_size, len(data.train.clips))
        pace = plan_passes(model, batch_size, budget)
        # Pixels on the device save little here, so they leave room for a step that takes more than it says.
        budget.reserve(min(budget.on_device, 3 * pass_bytes(model, pace.clips_at_once, budget) // 2))

        augmentation = Augmentation.of(settings, s.flip)
        training = PixelBatches(data.cache, data.train.clips, augmentation, device, budget)
        val = data.val.clips
        validation = PixelBatches(data.cache, val, augmentation, device, budget) if len(val) else None
        self.announce(device, f"pixels {training.place}")
        parted = pace.clips_at_once < batch_size
        log.info(
            f"{s.probe} on {s.backbone} trains {network.trainable_parameters:,} parameters from {start.weights} "
            f"weights, with {batch_size:,} clips an update"
            + f" in passes of {pace.clips_at_once:,}" * parted
            + " and checkpointing" * network.checkpointing
            + "."
            + " Its clips see only their own pass, so with more memory the result would differ."
            * (parted and network.couples_clips)
        )
        return [model], Lesson(training, data.labels(data.train.clips), pace, validation, data.labels(val))

    def record(self, learner: Learner) -> tuple[Run, dict[str, Any], list[str]]:
        (run, weights, written), network = super().record(learner), learner.model.probe
        assert isinstance(network, Network)
        frozen = network.frozen_parameters
        counts = {"parameters": network.trainable_parameters + frozen, "frozen_parameters": frozen}
        usual = self._defaults.rate(self.identity.batch_size), self._defaults.weight_decay
        return run.model_copy(update={"usual": usual, **counts}), weights, written
