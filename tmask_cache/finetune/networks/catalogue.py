"""Networks by name: checking a choice, building it, and building a trained one again."""

import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tmask_cache.errors import UserError
from tmask_cache.finetune.networks.backbone_weights import backbone_weights
from tmask_cache.finetune.networks.base import Network, Start
from tmask_cache.finetune.networks.methods import METHODS, RANDOM, method_named
from tmask_cache.system.plugins import seeded


def network_class(method: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{method_named(method).code}")


def check_network(method: str, backbone: str | None, weights: str | None, frames: int, image_size: int) -> Start:
    """Reads the starting weights, downloading them once if need be, and raises a `UserError` for any misfit."""
    described = method_named(method)
    backbone = backbone or described.backbones[0]
    if described.frozen:
        weights = weights or described.weights[0]
        loaded = backbone_weights(method, backbone, weights, image_size)
        return Start(method, backbone, loaded.family, weights, loaded.digest, frames, image_size, loaded)
    return network_class(method).checked(method, backbone, weights, frames, image_size)


def build_network(start: Start, classes: Sequence[str], seed: int = 0) -> Network:
    """On the CPU, so that a seed gives the same weights on any device."""
    with seeded(seed, torch.device("cpu")):
        return network_class(start.method)(start, classes)


def restore_network(
    start: Start, classes: Sequence[str], trained: Mapping[str, Tensor], classifier: nn.Module | None = None
) -> Network:
    """From a run's record of its `Start`, and its `state_dict`. Only a frozen backbone's weights are read again."""
    frozen = METHODS[start.method].frozen
    weights = start.weights if frozen else RANDOM
    now = check_network(start.method, start.backbone, weights, start.frames, start.image_size)
    if frozen and now.digest != start.digest:
        raise UserError(
            f"The backbone {start.backbone} has other weights than when this run was trained, and the run holds only "
            "what was added to them. Restore those weights, or train the run again."
        )
    network = build_network(now, classes)
    if classifier is not None:
        network.classifier = classifier
    network.load_state_dict(trained)
    return network.eval()
