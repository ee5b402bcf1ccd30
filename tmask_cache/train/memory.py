"""What training takes besides the tokens, and so how many clips and probes fit together."""

from collections.abc import Sequence

import torch

from tmask_cache.probes.base import Probe, Shape
from tmask_cache.system.memory import Budget
from tmask_cache.train.heads import TOKENS_PER_PASS

_MOST_BATCH_BYTES = 512 * 2**20
# Per token value of a batch: the tokens in float32 at most, and the stored ones of the batches fetched ahead.
_BATCH_BYTES_PER_VALUE = 12
# Per token value of a pass through a transformer block in float32, with its gradients.
_ACTIVATION_BYTES_PER_VALUE = 120
# Weights, gradients, two moments, the best epoch's copy, and a checkpoint's.
_COPIES_OF_WEIGHTS = 6


def clips_at_once(shape: Shape, batch_size: int, budget: Budget) -> int:
    """A whole batch, unless it is very large or memory very small: then gradients are accumulated."""
    values = shape.frames * shape.patches * shape.dim
    return max(
        1,
        min(batch_size, _MOST_BATCH_BYTES // (4 * values), budget.on_device // 2 // (_BATCH_BYTES_PER_VALUE * values)),
    )


def probe_bytes(probe: Probe, shape: Shape, clips: int) -> int:
    """What one more probe adds to a group: its weights, and its attention scores over a batch."""
    scores = 16 * clips * shape.heads * shape.frames * shape.patches if probe.reads_patches else 0
    return scores + _COPIES_OF_WEIGHTS * 4 * sum(parameter.numel() for parameter in probe.parameters())


def working_bytes(probes: Sequence[Probe], shape: Shape, clips: int, device: torch.device) -> int:
    tokens = shape.frames * shape.patches
    size = sum(probe_bytes(probe, shape, clips) for probe in probes)
    if any(probe.reads_patches for probe in probes):
        size += _BATCH_BYTES_PER_VALUE * clips * tokens * shape.dim
    if any(probe.attends_between_tokens for probe in probes):
        size += _ACTIVATION_BYTES_PER_VALUE * min(clips * tokens, max(tokens, TOKENS_PER_PASS[device.type])) * shape.dim
    return size
