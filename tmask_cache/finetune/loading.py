"""A run's trained network, from its stored tensors and whatever frozen weights they were added to."""

import torch

from tmask_cache.finetune.networks.base import Start
from tmask_cache.finetune.networks.methods import method_named
from tmask_cache.runs.record import Run
from tmask_cache.system.hardware import native_precision
from tmask_cache.train.loading import (
    Head,
    Weights,
    explaining_misfit,
    load_probe,
    load_weights,
    outdated,
    require_model,
)
from tmask_cache.train.model import Model


def load_trained(
    run: Run, device: torch.device, classifier: Head | None = None, weights: Weights | None = None
) -> Model:
    """The run's network if it has one, and else its probe."""
    return (load_network if run.identity.network else load_probe)(run, device, classifier, weights)


def load_network(
    run: Run, device: torch.device, classifier: Head | None = None, weights: Weights | None = None
) -> Model:
    """As `load_probe`."""
    from tmask_cache.finetune.networks.catalogue import restore_network  # It imports the model libraries.

    require_model(run)
    s, network, weights = run.identity, run.identity.network, load_weights(run) if weights is None else weights
    assert run.cache_identity and s.backbone
    if network["version"] != method_named(s.probe).version:
        raise outdated(run)
    size = run.cache_identity["image_size"]
    start = Start(s.probe, s.backbone, "", network["weights"], network["weights_digest"], s.frames, size)
    with explaining_misfit(run):
        restored = restore_network(start, run.classes, weights, classifier(weights) if classifier else None)
    return Model(restored.to(device), seed=s.seed, precision=native_precision(s.precision, device))
