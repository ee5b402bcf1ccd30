"""Fitting a network's update into memory, by passes of fewer clips and by checkpointing."""

from tmask_cache.errors import UserError
from tmask_cache.finetune.networks.base import Network
from tmask_cache.probes.base import Shape
from tmask_cache.system.memory import Budget
from tmask_cache.train.memory import Pace, step_bytes
from tmask_cache.train.model import Model

# A GPU is busy with 16 clips of the paper's shape. On a CPU, small passes stay in the processor's cache.
_PIXELS_PER_PASS = {"cuda": 16 * 16 * 224**2, "mps": 2**22, "cpu": 2**19}


def pass_bytes(model: Model, clips: int, budget: Budget) -> int:
    """The peak of training on this many clips at once, with the weights and the optimiser's state."""
    network = model.probe
    assert isinstance(network, Network)
    return step_bytes([model], Shape(network.frames, network.image_size**2, 3, 0), clips, budget.device)


def plan_passes(model: Model, batch_size: int, budget: Budget) -> Pace:
    """The quickest way that fits. It sets the network's `checkpointing`.

    Accumulating costs nothing and checkpointing a third more time, so passes shrink first. But where a pass's clips
    see each other, its size changes the result, and there checkpointing comes first.
    """
    network = model.probe
    assert isinstance(network, Network)
    coupled = network.couples_clips
    enough = max(1, _PIXELS_PER_PASS[budget.device.type] // (network.frames * network.image_size**2))
    fewest_passes = 1 if coupled else -(-batch_size // enough)
    counts = range(fewest_passes, max(1, batch_size // (1 + coupled)) + 1)
    sizes = list(dict.fromkeys(-(-batch_size // passes) for passes in counts))
    if coupled:
        ways = [(clips, again) for clips in sizes for again in (False, True)]
    else:
        ways = [(clips, again) for again in (False, True) for clips in sizes]
    for clips, network.checkpointing in ways:
        if (needed := pass_bytes(model, clips + coupled, budget)) <= budget.on_device:
            return Pace(clips, never_alone=coupled)
    raise UserError(
        f"Training takes at least {needed / 1e9:,.1f} GB, and {budget.on_device / 1e9:,.1f} GB can be used on "
        f"{budget.device}. Give a smaller --backbone, or extract pixels with fewer --frames or a smaller --image-size."
    )
