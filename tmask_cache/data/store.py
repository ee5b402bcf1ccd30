"""Where tokens live during training: on the device if they fit, else in RAM, else on disk. Always as stored."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.reader import TokenCache
from tmask_cache.system.hardware import host_buffer, to_device, upload
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import progress

_BYTES_PER_LOAD = 64 * 2**20
_BYTES_PER_READ = 4 * 2**20
# A disk reaches its rate only with several requests waiting, however few cores there are.
_READERS = 8


class RowStore:
    """Some rows of some of a cache's arrays. Without `budget`, or enough of it, they are read on each use."""

    def __init__(
        self, cache: TokenCache, arrays: list[str], rows: np.ndarray, device: torch.device, budget: Budget | None
    ) -> None:
        self._cache, self._device = cache, device
        self._arrays = {name: cache.layout.arrays[name] for name in arrays if name in cache.layout.arrays}
        self._rows = np.flatnonzero(np.bincount(rows[rows >= 0]))
        row_bytes = sum(array.row_bytes for array in self._arrays.values())
        self._home = budget.take(len(self._rows) * row_bytes, host_will_do=True) if budget else None
        self._held: dict[str, Tensor] = {}
        if self._home is None:
            return
        for name, array in self._arrays.items():
            dtype = getattr(torch, array.dtype)
            self._held[name] = torch.empty((len(self._rows), *array.row_shape), dtype=dtype, device=self._home)
        at_once = max(1, _BYTES_PER_LOAD // row_bytes)
        with progress("Loading tokens", len(self._rows), "frames") as advance:
            for start in range(0, len(self._rows), at_once):
                some = self._rows[start : start + at_once]
                for name, held in self._held.items():
                    target = held[start : start + at_once]
                    target.copy_(self._read(name, some)) if not held.is_cpu else self._read(name, some, target)
                advance(len(some))

    @property
    def place(self) -> str:
        return "streamed from disk" if self._home is None else "in RAM" if self._home.type == "cpu" else "on the device"

    @property
    def on_device(self) -> bool:
        return self._home == self._device

    def in_place(self, rows: np.ndarray) -> dict[str, Tensor] | None:
        """A view of one clip's rows, where they lie together on the device."""
        slots = np.searchsorted(self._rows, rows)
        if not self.on_device or (np.diff(slots) != 1).any():
            return None
        return {name: held[slots[0] : slots[-1] + 1] for name, held in self._held.items()}

    def fetch(self, rows: np.ndarray) -> dict[str, Tensor]:
        """By array: [*rows.shape, ...] on the device. Unless `on_device`, it waits for the copy."""
        flat = rows.ravel()
        if self._home is None:
            found = {name: upload(self._read(name, flat), self._device) for name in self._arrays}
        else:
            slots = to_device(np.searchsorted(self._rows, flat), self._home)
            found = {name: self._gather(held, slots) for name, held in self._held.items()}
        return {name: tensor.unflatten(0, rows.shape) for name, tensor in found.items()}

    def _gather(self, held: Tensor, slots: Tensor) -> Tensor:
        if self.on_device:
            return held.index_select(0, slots)
        staged = host_buffer((len(slots), *held.shape[1:]), held.dtype, self._device)
        return upload(torch.index_select(held, 0, slots, out=staged), self._device)

    def _read(self, name: str, rows: np.ndarray, out: Tensor | None = None) -> Tensor:
        array = self._arrays[name]
        if out is None:
            out = host_buffer((len(rows), *array.row_shape), getattr(torch, array.dtype), self._device)
        target, at_once = out.numpy(), max(1, _BYTES_PER_READ // array.row_bytes)
        pieces = [slice(start, start + at_once) for start in range(0, len(rows), at_once)]
        with ThreadPoolExecutor(_READERS) as pool:
            list(pool.map(lambda piece: self._cache.read(name, rows[piece], target[piece]), pieces))
        return out
