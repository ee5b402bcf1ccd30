"""Where tokens live during training: as many as fit on the device, the next in RAM, the rest on disk. All as stored."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.reader import TokenCache
from tmask_cache.system.hardware import host_buffer, made_aside, out_of_memory, to_device
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import progress
from tmask_cache.system.resources import free_memory

_RAM = torch.device("cpu")
_BYTES_PER_LOAD = 64 * 2**20
_BYTES_PER_READ = 4 * 2**20
# A disk reaches its rate only with several requests waiting, however few cores there are.
_READERS = 8
# Before PyTorch 2.14, index_select on MPS silently gives zeros from a tensor of more elements than this.
_MOST_MPS_BYTES = 2**31 - 1


@dataclass(frozen=True)
class _Block:
    """The rows in slots `start` to `stop`, by array. A row's slot is its rank among the store's rows."""

    start: int
    stop: int
    home: torch.device
    arrays: dict[str, Tensor]


@dataclass(frozen=True)
class _Stretch:
    """Neighbours in a request that lie in one block, or without one on disk."""

    part: slice
    block: _Block | None
    slots: np.ndarray
    """From the block's start."""


class RowStore:
    """Some rows of some of a cache's arrays. Those that `budget` has no room for are read on each use."""

    def __init__(
        self, cache: TokenCache, arrays: list[str], rows: np.ndarray, device: torch.device, budget: Budget | None
    ) -> None:
        self._cache, self._device = cache, device
        self._arrays = {name: cache.layout.arrays[name] for name in arrays if name in cache.layout.arrays}
        self._row_bytes = sum(array.row_bytes for array in self._arrays.values())
        self._rows = np.flatnonzero(np.bincount(rows[rows >= 0]))
        self._blocks: list[_Block] = []
        self.direct: set[str] = set()
        """The arrays that are streamed round the system's file cache."""
        if budget:
            self._allocate(budget)
        if self._blocks:
            self._load()
        # At twice the free RAM, few rows would still be cached when a shuffled epoch comes to them again.
        streamed, cacheable = len(self._rows) - self._held, 2 * free_memory()
        self.direct = {name for name, array in self._arrays.items() if streamed * array.row_bytes > cacheable}

    @property
    def place(self) -> str:
        """As in "in RAM", or "62% on the device, 38% in RAM"."""
        in_ram = self._count(_RAM)
        counts = {
            "on the device": self._held - in_ram,
            "in RAM": in_ram,
            "streamed from disk": len(self._rows) - self._held,
        }
        shares = {place: count / len(self._rows) for place, count in counts.items() if count}
        return ", ".join(
            place if share == 1 else f"{min(max(share, 0.01), 0.99):.0%} {place}" for place, share in shares.items()
        )

    @property
    def on_device(self) -> bool:
        """Whether every row is, so that fetching ahead would gain nothing."""
        return self._count(self._device) == len(self._rows)

    def in_place(self, rows: np.ndarray) -> dict[str, Tensor] | None:
        """A view of one clip's rows, where they lie together on the device."""
        first, *others = self._stretches(rows)
        if others or not first.block or first.block.home != self._device or (np.diff(first.slots) != 1).any():
            return None
        return {name: held[first.slots[0] : first.slots[-1] + 1] for name, held in first.block.arrays.items()}

    def fetch(self, rows: np.ndarray) -> dict[str, Tensor]:
        """By array: [*rows.shape, ...] on the device.

        If `on_device`, call it from the computing thread. Otherwise it waits for its copies, but never for the
        computing stream, and may be called from several threads where `usable_from_threads`.
        """
        flat = rows.ravel()
        if self.on_device and len(self._blocks) == 1:
            slots = to_device(np.searchsorted(self._rows, flat), self._device)
            found = {name: held.index_select(0, slots) for name, held in self._blocks[0].arrays.items()}
        else:
            stretches = self._stretches(flat)
            found = {name: self._assemble(name, flat, stretches) for name in self._arrays}
        return {name: tensor.unflatten(0, rows.shape) for name, tensor in found.items()}

    @property
    def _held(self) -> int:
        return self._blocks[-1].stop if self._blocks else 0

    def _count(self, home: torch.device) -> int:
        return sum(block.stop - block.start for block in self._blocks if block.home == home)

    def _allocate(self, budget: Budget) -> None:
        most_bytes = _MOST_MPS_BYTES if self._device.type == "mps" else math.inf
        while True:
            room = budget.on_device if budget.on_device >= self._row_bytes else budget.host
            count = min(len(self._rows) - self._held, int(min(room, most_bytes)) // self._row_bytes)
            if count <= 0 or not (home := budget.take(count * self._row_bytes, host_will_do=True)):
                return
            try:
                arrays = {
                    name: torch.empty((count, *array.row_shape), dtype=getattr(torch, array.dtype), device=home)
                    for name, array in self._arrays.items()
                }
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                if home == _RAM:
                    return
                budget.reserve(budget.on_device)  # Another process took the memory after it was measured.
            else:
                self._blocks.append(_Block(self._held, self._held + count, home, arrays))

    def _load(self) -> None:
        at_once = max(1, _BYTES_PER_LOAD // self._row_bytes)
        with progress("Loading tokens", self._held, "frames") as advance:
            for block in self._blocks:
                for start in range(0, block.stop - block.start, at_once):
                    rows = self._rows[block.start : block.stop][start : start + at_once]
                    for name, held in block.arrays.items():
                        target = held[start : start + at_once]
                        staged = target if block.home == _RAM else self._staging(name, len(rows))
                        self._read(name, rows, staged, [slice(0, len(rows))])
                        # This copy waits until it is done, so any stream may read the block afterwards.
                        target.copy_(staged)
                    advance(len(rows))

    def _stretches(self, rows: np.ndarray) -> list[_Stretch]:
        """A clip's rows nearly always lie in one place, so there are fewer stretches than clips."""
        slots = np.searchsorted(self._rows, rows)
        numbers = np.searchsorted([block.stop for block in self._blocks], slots, side="right")
        stretches = []
        for start, stop in itertools.pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)).tolist(), len(rows)]):
            block = self._blocks[numbers[start]] if numbers[start] < len(self._blocks) else None
            stretches.append(_Stretch(slice(start, stop), block, slots[start:stop] - (block.start if block else 0)))
        return stretches

    def _assemble(self, name: str, rows: np.ndarray, stretches: list[_Stretch]) -> Tensor:
        """Rows from RAM and disk meet in a host buffer. Those on the device never leave it."""
        device, staged = self._device, self._staging(name, len(rows))
        self._read(name, rows, staged, [stretch.part for stretch in stretches if not stretch.block])
        for stretch in stretches:
            if stretch.block and stretch.block.home == _RAM:
                slots = torch.from_numpy(stretch.slots)
                torch.index_select(stretch.block.arrays[name], 0, slots, out=staged[stretch.part])

        def combine() -> Tensor:
            batch = torch.empty(staged.shape, dtype=staged.dtype, device=device)
            for stretch in stretches:
                if stretch.block and stretch.block.home == device:
                    batch[stretch.part] = stretch.block.arrays[name].index_select(0, to_device(stretch.slots, device))
                else:
                    batch[stretch.part].copy_(staged[stretch.part], non_blocking=device.type == "cuda")
            return batch

        return staged if device == _RAM else made_aside(combine, device)

    def _staging(self, name: str, count: int) -> Tensor:
        array = self._arrays[name]
        if self._device == _RAM:  # NumPy asks for huge pages. Small ones cost more in faults than the reading does.
            return torch.from_numpy(array.empty(count))
        return host_buffer((count, *array.row_shape), getattr(torch, array.dtype), self._device)

    def _read(self, name: str, rows: np.ndarray, out: Tensor, parts: list[slice]) -> None:
        """Fill these parts of `out` from the disk."""
        target, at_once = out.numpy(), max(1, _BYTES_PER_READ // self._arrays[name].row_bytes)
        pieces = [
            slice(at, min(at + at_once, part.stop)) for part in parts for at in range(part.start, part.stop, at_once)
        ]
        with ThreadPoolExecutor(_READERS) as pool:
            list(
                pool.map(lambda piece: self._cache.read(name, rows[piece], target[piece], name in self.direct), pieces)
            )
