"""Host memory that is used again and again. The first write to a fresh page costs many times a later one."""

import math
import threading
import weakref

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64


class Buffers:
    def __init__(self) -> None:
        self._bytes: dict[str, Tensor] = {}

    def get(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """An uninitialised tensor, in the memory of the last one of this name."""
        size = math.prod(shape) * dtype.itemsize
        if name not in self._bytes or len(self._bytes[name]) < size:
            # NumPy asks for huge pages. A product's last bits can depend on the alignment, which NumPy leaves open.
            memory = torch.from_numpy(np.empty(size + _ALIGNMENT, np.uint8))
            self._bytes[name] = memory[-memory.data_ptr() % _ALIGNMENT :]
        return self._bytes[name][:size].view(dtype).view(shape)


class Scratch:
    """The buffers that all probes of a process share. One pass at a time has them, from its forward to its backward."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: Buffers | None = None
        # Weak, because a graph that is dropped without a backward pass gives nothing back.
        self._lent: weakref.WeakSet[Buffers] = weakref.WeakSet()

    def borrow(self) -> Buffers | None:
        """None while an earlier pass still has them."""
        with self._lock:
            if self._lent:
                return None
            buffers, self._idle = self._idle or Buffers(), None
            self._lent.add(buffers)
            return buffers

    def give_back(self, buffers: Buffers) -> None:
        with self._lock:
            self._lent.remove(buffers)
            self._idle = buffers

    def free(self) -> None:
        self._idle = None


SCRATCH = Scratch()
