"""Random numbers that depend on a clip's seed alone: not on its batch, on the device or on what was drawn before."""

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


def mix(values: Tensor) -> Tensor:
    """Scramble the low 32 bits of int64 values, one to one. The products stay below 2**63."""
    values = values & _LOW_32
    for _ in range(2):
        values = (values ^ values >> 16) * 0x45D9F3B & _LOW_32
    return values ^ values >> 16


def seeded_noise(seeds: Tensor, count: int) -> Tensor:
    """[..., count] distinct whole numbers for each seed in [...]. Sorting them gives a random permutation."""
    return mix(mix(seeds)[..., None] ^ mix(torch.arange(count, device=seeds.device)))
