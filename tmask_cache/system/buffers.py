"""Host memory that is used again and again. The first write to a fresh page costs many times a later one."""

import math
from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64


class Buffers:
    def __init__(self) -> None:
        self._bytes: dict[Hashable, Tensor] = {}

    def get(self, name: Hashable, dtype: torch.dtype, *shape: int) -> Tensor:
        """An uninitialised tensor, in the memory of the last one of this name."""
        size = math.prod(shape) * dtype.itemsize
        if name not in self._bytes or len(self._bytes[name]) < size:
            # NumPy asks for huge pages. A product's last bits can depend on the alignment, which NumPy leaves open.
            memory = torch.from_numpy(np.empty(size + _ALIGNMENT, np.uint8))
            self._bytes[name] = memory[-memory.data_ptr() % _ALIGNMENT :]
        return self._bytes[name][:size].view(dtype).view(shape)
