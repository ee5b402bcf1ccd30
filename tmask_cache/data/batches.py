"""From windows of clips to tensors. What is done here is done once for all the probes that share a batch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.quantise import dequantise
from tmask_cache.cache.reader import TokenCache
from tmask_cache.data.clip_set import ClipSet
from tmask_cache.data.store import RowStore
from tmask_cache.probes.base import inverse_norm
from tmask_cache.system.hardware import to_device
from tmask_cache.system.memory import Budget
from tmask_cache.tmask.distance import token_distances

_FETCHES_AHEAD = 2
_CPU_VALUES_AT_ONCE = 2**21


@dataclass(frozen=True)
class Needs:
    pooled: bool = False
    patches: bool = False
    distances: bool = False
    inverse_norm: bool = False


@dataclass(frozen=True)
class Windows:
    clips: np.ndarray
    starts: np.ndarray
    """Positions in the clips' pools. Variant v's positions follow those of variant v - 1."""
    seeds: np.ndarray
    """For the random mask and for sampled queries."""

    def __len__(self) -> int:
        return len(self.clips)

    def split(self, size: int) -> list["Windows"]:
        pieces = (slice(start, start + size) for start in range(0, len(self), size))
        return [Windows(self.clips[piece], self.starts[piece], self.seeds[piece]) for piece in pieces]


@dataclass(frozen=True)
class Batch:
    """On the device. `tokens` is overwritten by the next batch."""

    seeds: np.ndarray
    pooled: Tensor | None = None
    tokens: Tensor | None = None
    distances: Tensor | None = None
    inverse_norm: Tensor | None = None


def window_seeds(seed: int, videos: np.ndarray | int, first_frames: np.ndarray) -> np.ndarray:
    """For testing: a window's seed depends on its content, and not on which other clips are tested."""
    return (videos ^ first_frames * 0x9E3779B1 ^ seed * 0x45D9F3B) & 0xFFFFFFFF


def measure_tokens(stored: Tensor, scale: Tensor | None, needs: Needs) -> dict[str, Tensor]:
    """Distances and inverse norms of [clips, frames, patches, dim], from float32 tokens whatever the precision."""
    at_once = max(1, _CPU_VALUES_AT_ONCE // stored[0].numel()) if stored.is_cpu else len(stored)
    measures = {
        name: how
        for name, how in (("distances", token_distances), ("inverse_norm", inverse_norm))
        if getattr(needs, name)
    }
    found: dict[str, list[Tensor]] = {name: [] for name in measures}
    for start in range(0, len(stored) if measures else 0, at_once):
        piece = slice(start, start + at_once)
        tokens = dequantise(stored[piece], None if scale is None else scale[piece])
        for name, how in measures.items():
            found[name].append(how(tokens))
    return {name: torch.cat(pieces) for name, pieces in found.items()}


class _Memo:
    """Values by pool position, kept from their first use. They cost about 1% of the tokens' memory."""

    def __init__(self, positions: int, shape: tuple[int, ...], budget: Budget | None) -> None:
        size = 4 * positions * int(np.prod(shape))
        device = budget.take(size) if budget and size <= budget.on_device // 4 else None
        self._values = None if device is None else torch.empty((positions, *shape), device=device)
        self._known = np.zeros(positions, bool)

    def lacks(self, positions: np.ndarray) -> np.ndarray:
        return ~self._known[positions].all(1)

    def complete(self, positions: np.ndarray, fresh: np.ndarray, values: Tensor | None) -> Tensor:
        """The values at [clips, n] positions, given those of the `fresh` clips."""
        if self._values is None:
            assert values is not None
            return values
        if values is not None:
            self._values[to_device(positions[fresh], self._values.device)] = values
            self._known[positions[fresh]] = True
        return self._values.index_select(0, to_device(positions.ravel(), self._values.device)).unflatten(
            0, positions.shape
        )


class Batches:
    """Batches of one set of clips. With `budget`, tokens and their measures are kept for later passes if they fit."""

    def __init__(
        self,
        cache: TokenCache,
        clips: ClipSet,
        needs: Needs,
        dtype: torch.dtype,
        device: torch.device,
        budget: Budget | None = None,
    ) -> None:
        self.clips, self._needs, self._dtype, self._device = clips, needs, dtype, device
        self._rows, self._offsets = clips.rows.ravel(), np.arange(clips.pools.window)
        identity, positions = cache.identity, len(self._rows)
        shapes = {"distances": (identity.patches,), "inverse_norm": (identity.patches,), "pooled": (2, identity.dim)}
        self._memos = {name: _Memo(positions, shape, budget) for name, shape in shapes.items() if getattr(needs, name)}
        self._pooled = RowStore(cache, ["pooled"], self._rows, device, budget) if needs.pooled else None
        self._patches = RowStore(cache, ["tokens", "scale"], self._rows, device, budget) if needs.patches else None
        self._token_shape = (clips.pools.window, identity.patches, identity.dim)
        self._buffer = torch.empty(0)

    @property
    def place(self) -> str:
        return next(store.place for store in (self._patches, self._pooled) if store)

    def load(self, requests: Iterable[Windows]) -> Iterator[tuple[Windows, Batch]]:
        stores = {name: store for name, store in (("pooled", self._pooled), ("patches", self._patches)) if store}
        remote = {name: store for name, store in stores.items() if not store.on_device}

        def fetch(windows: Windows) -> dict[str, dict[str, Tensor]]:
            rows = self._rows[windows.starts[:, None] + self._offsets]
            return {name: store.fetch(rows) for name, store in remote.items()}

        # MPS takes copies from the computing thread only.
        ahead = remote and self._device.type != "mps"
        for windows, fetched in _ahead(fetch, requests) if ahead else ((own, fetch(own)) for own in requests):
            positions = windows.starts[:, None] + self._offsets
            values = self._window_means(positions, fetched.get("pooled")) if self._pooled else {}
            values |= self._patch_values(positions, fetched.get("patches")) if self._patches else {}
            yield windows, Batch(windows.seeds, **values)

    def _window_means(self, positions: np.ndarray, stored: dict[str, Tensor] | None) -> dict[str, Tensor]:
        assert self._pooled
        memo, means = self._memos["pooled"], None
        if (fresh := memo.lacks(positions[:, :1])).any():
            means = self._stored(self._pooled, positions, fresh, stored)["pooled"].float().mean(1, keepdim=True)
        return {"pooled": memo.complete(positions[:, :1], fresh, means)}

    def _patch_values(self, positions: np.ndarray, stored: dict[str, Tensor] | None) -> dict[str, Tensor]:
        assert self._patches
        if len(self._buffer) < len(positions):
            # Fresh memory of this size costs more in page faults than the arithmetic that fills it.
            self._buffer = torch.empty((len(positions), *self._token_shape), dtype=self._dtype, device=self._device)
        tokens = self._buffer[: len(positions)]
        if stored is None and tokens.is_cpu and 2 * tokens[0].numel() > _CPU_VALUES_AT_ONCE:
            # Clip by clip, each stays in the processor's cache between the passes over it.
            for out, rows in zip(tokens, self._rows[positions], strict=True):
                clip = self._patches.in_place(rows) or self._patches.fetch(rows)
                dequantise(clip["tokens"], clip.get("scale"), out)
        else:
            stored = stored or self._patches.fetch(self._rows[positions])
            dequantise(stored["tokens"], stored.get("scale"), tokens)

        # A window's first frame has no distance. Any other's predecessor is the same in every window.
        places = {"distances": positions[:, 1:], "inverse_norm": positions}
        places = {name: own for name, own in places.items() if name in self._memos}
        fresh = np.zeros(len(positions), bool)
        for name, own in places.items():
            fresh |= self._memos[name].lacks(own)
        measured = {}
        if fresh.any():
            some = self._stored(self._patches, positions, fresh, stored)
            measured = measure_tokens(some["tokens"], some.get("scale"), self._needs)
        return {"tokens": tokens} | {
            name: self._memos[name].complete(own, fresh, measured.get(name)) for name, own in places.items()
        }

    def _stored(
        self, store: RowStore, positions: np.ndarray, clips: np.ndarray, whole: dict[str, Tensor] | None
    ) -> dict[str, Tensor]:
        """The stored rows of some of a batch's clips, from the whole batch's if these are at hand."""
        if whole is None:
            return store.fetch(self._rows[positions[clips]])
        chosen = to_device(np.flatnonzero(clips), self._device)
        return whole if clips.all() else {name: rows.index_select(0, chosen) for name, rows in whole.items()}


def _ahead(
    fetch: Callable[[Windows], dict[str, dict[str, Tensor]]], requests: Iterable[Windows]
) -> Iterator[tuple[Windows, dict[str, dict[str, Tensor]]]]:
    """Fetch in the background, a few requests ahead of their use."""
    with ThreadPoolExecutor(_FETCHES_AHEAD) as pool:
        waiting: deque = deque()
        for windows in requests:
            waiting.append((windows, pool.submit(fetch, windows)))
            if len(waiting) > _FETCHES_AHEAD:
                done, future = waiting.popleft()
                yield done, future.result()
        for done, future in waiting:
            yield done, future.result()
