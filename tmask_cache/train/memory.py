"""What training takes besides the tokens, and so how many clips are worked on at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from tmask_cache.data.batches import FETCHES_AHEAD, MEASURED_AT_ONCE
from tmask_cache.probes.base import Shape
from tmask_cache.system.hardware import DTYPES, out_of_memory
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.tmask.rules import BUILT_IN
from tmask_cache.train.model import Model

_MOST_BATCH_VALUES = 2**27
# Weights, gradients, two moments, the best epoch's copy, and a stack's moves.
_COPIES_OF_WEIGHTS = 6


@dataclass
class Pace:
    """A batch of more than `clips_at_once` is accumulated in pieces."""

    clips_at_once: int
    scratch: bool = False
    """Whether the probes may hold the further memory that makes them quicker."""
    never_alone: bool = False
    """Whether a clip that would be an update or a pass by itself joins the one before, as BatchNorm needs."""

    def persist(self, work: Callable[[], None]) -> None:
        """Call `work` until it ends, with half as many clips whenever the device runs out of memory."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error) or self.clips_at_once == 1:
                    raise
            # Outside the handler, whose traceback would keep the failed attempt's tensors alive.
            self.clips_at_once //= 2
            torch.cuda.empty_cache()  # CUDA's libraries cannot use the memory that PyTorch keeps for later.
            log.info(f"The device ran out of memory. Going on with {self.clips_at_once:,} clips at a time.")


def weight_bytes(model: Model) -> int:
    return _COPIES_OF_WEIGHTS * sum(parameter.nbytes for parameter in model.probe.parameters())


def step_bytes(models: Sequence[Model], shape: Shape, clips: int, device: torch.device) -> int:
    """The peak of a training step on this many clips, the models' weights included."""
    dtype, tokens = DTYPES[models[0].precision], shape.frames * shape.patches
    size = sum(weight_bytes(model) + model.probe.fixed_bytes(dtype) for model in models)
    if not models[0].probe.reads_patches:
        return size
    values = tokens * shape.dim
    # A training and a validation batch, and the stored form of one: being fetched, waiting and in use.
    size += clips * values * (2 * dtype.itemsize + FETCHES_AHEAD + 2)

    def activations(model: Model) -> int:
        in_a_pass = min(clips, model.probe.clips_per_pass(tokens, device, model.train_queries) or clips)
        copies = 0 if model.built_in else values * dtype.itemsize
        return in_a_pass * (copies + model.probe.clip_bytes(shape, dtype, device, model.train_queries))

    # These come one after another, and each is freed before the next.
    measuring = 2 * 4 * min(clips * values, max(values, MEASURED_AT_ONCE[device.type == "cpu"]))
    users_rule = 3 * 4 * clips * values * any(model.mask and model.mask.rule not in BUILT_IN for model in models)
    stacks = sum(activations(model) for model in models if model.stackable)
    return size + max(measuring, users_rule, stacks, *(activations(model) for model in models if not model.stackable))


def plan_pace(models: Sequence[Model], shape: Shape, batch_size: int, budget: Budget) -> Pace:
    """Take what a step needs from `budget`. The rest is for tokens."""
    device, tokens = budget.device, shape.frames * shape.patches
    # Tokens that are used as soon as they are dequantised are still in the processor's cache.
    clips = min(batch_size, max(m.probe.clips_per_pass(tokens, device, m.train_queries) or batch_size for m in models))
    if models[0].probe.reads_patches:
        clips = max(1, min(clips, _MOST_BATCH_VALUES // (tokens * shape.dim)))
    while clips > 1 and step_bytes(models, shape, clips, device) > budget.on_device:
        clips //= 2
    budget.reserve(step_bytes(models, shape, clips, device))
    scratch = max(m.probe.scratch_bytes(shape, DTYPES[m.precision], device, m.train_queries) for m in models)
    return Pace(clips, budget.take(scratch) is not None)
