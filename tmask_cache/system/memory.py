"""How much of the host's and the device's memory a piece of work may still take."""

from dataclasses import dataclass

import torch

from tmask_cache.system.resources import free_memory

_SHARE_OF_FREE = 0.85


@dataclass
class Budget:
    """Memory that is not yet spoken for, in bytes."""

    device: torch.device
    host: int
    accelerator: int = 0

    @classmethod
    def measure(cls, device: torch.device, memory_gb: float | None) -> "Budget":
        host = int(free_memory(memory_gb) * _SHARE_OF_FREE)
        if device.type != "cuda":  # MPS shares the host's memory.
            return cls(device, host)
        torch.cuda.empty_cache()
        return cls(device, host, int(torch.cuda.mem_get_info(device)[0] * _SHARE_OF_FREE))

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
