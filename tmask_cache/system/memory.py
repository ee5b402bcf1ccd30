"""How much of the host's and the device's memory a piece of work may still take."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tmask_cache.system.resources import free_memory

_SHARE_OF_FREE = 0.85
# RAM for the pinned batches on their way to a GPU, and for the CUDA libraries that are loaded at their first use.
_HOST_BYTES_FOR_CUDA = 2**30
# glibc's numbers for the settings of `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


@dataclass
class Budget:
    """Memory that is not yet spoken for, in bytes."""

    device: torch.device
    host: int
    accelerator: int = 0

    @classmethod
    def measure(cls, device: torch.device, memory_gb: float | None) -> "Budget":
        if device.type != "cuda":  # MPS shares the host's memory.
            return cls(device, int(free_memory(memory_gb) * _SHARE_OF_FREE))
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device) - torch.cuda.memory_reserved(device)
        rooms = free_memory(memory_gb) - _HOST_BYTES_FOR_CUDA, min(free, allowed)
        return cls(device, *(max(0, int(room * _SHARE_OF_FREE)) for room in rooms))

    @property
    def on_device(self) -> int:
        return self.accelerator if self.device.type == "cuda" else self.host

    def reserve(self, size: int) -> None:
        if self.device.type == "cuda":
            self.accelerator -= size
        else:
            self.host -= size

    def take(self, size: int, host_will_do: bool = False) -> torch.device | None:
        """The best place that has `size` bytes left, if any has."""
        if size <= self.on_device:
            self.reserve(size)
            return self.device
        if host_will_do and size <= self.host:
            self.host -= size
            return torch.device("cpu")
        return None


def share_gpu(device: torch.device, processes: int) -> None:
    """Limit this process, and so its budgets, to an equal part of what is free on a GPU that several are to use."""
    free, total = torch.cuda.mem_get_info(device)
    torch.cuda.set_per_process_memory_fraction(free / total / processes, device)


@contextmanager
def reusing_freed_memory(device: torch.device) -> Iterator[None]:
    """glibc gives large blocks back to the system when they are freed, and a CPU step then pays for fresh pages.

    Inside this, it keeps them. Afterwards it has the thresholds that it would have reached by itself.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        for setting, value in ((_MMAP_MAX, 65536), (_MMAP_THRESHOLD, 2**25), (_TRIM_THRESHOLD, 2**26)):
            libc.mallopt(setting, value)
        libc.malloc_trim(0)  # Else the next budget would count what is kept as in use.
