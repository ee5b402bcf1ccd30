"""From windows of cached clips to tensors. What is done here is done once for all the models that share a batch."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tmask_cache.cache.quantise import dequantise
from tmask_cache.cache.reader import TokenCache
from tmask_cache.data.clip_set import ClipSet
from tmask_cache.data.store import RowStore
from tmask_cache.data.windows import Batch, Windows, window_seeds
from tmask_cache.probes.base import inverse_norm
from tmask_cache.probes.motion import describe_motion, motion_widths
from tmask_cache.settings import TEST_WINDOWS
from tmask_cache.system.hardware import to_device, usable_from_threads
from tmask_cache.system.memory import Budget
from tmask_cache.system.prefetch import prefetched
from tmask_cache.tmask.distance import token_distances

FETCHES_AHEAD = 2
# A CPU works on what fits in its cache. On a GPU this bounds the float32 copies.
MEASURED_AT_ONCE = {True: 2**21, False: 2**24}
_MEANS_AT_ONCE = 256
_MEASURES = {"distances": token_distances, "inverse_norm": inverse_norm, "motion": describe_motion}
# The frames of a window that each measure is kept under. A window's first frame has no distance, and any other's
# predecessor is the same in every window. Motion is of the whole window.
_KEPT_UNDER = {"distances": slice(1, None), "inverse_norm": slice(None), "motion": slice(1)}

Rows = dict[str, Tensor]
"""Frames as a cache stores them, by array."""


@dataclass(frozen=True)
class Needs:
    patches: bool = False
    distances: bool = False
    inverse_norm: bool = False
    motion: bool = False


def measure_tokens(stored: Rows, needs: Needs) -> dict[str, Tensor]:
    """What is needed of [clips, frames, patches, dim], from float32 tokens whatever the precision."""
    codes, scale = stored["tokens"], stored.get("scale")
    at_once = max(1, MEASURED_AT_ONCE[codes.is_cpu] // codes[0].numel())
    found: dict[str, list[Tensor]] = {name: [] for name in _MEASURES if getattr(needs, name)}
    for start in range(0, len(codes) if found else 0, at_once):
        piece = slice(start, start + at_once)
        tokens = dequantise(codes[piece], None if scale is None else scale[piece])
        for name, pieces in found.items():
            pieces.append(_MEASURES[name](tokens))
    return {name: torch.cat(pieces) for name, pieces in found.items()}


def window_means(pooled: Tensor, places: Tensor) -> Tensor:
    """[windows, 1, 2, dim]: the mean of [frames, 2, dim] over each row of `places`."""
    return F.embedding_bag(places, pooled.flatten(1).float(), mode="mean").unflatten(1, (1, 2, -1))


class ClipSource:
    """A window starts at a position in the clips' pools. Variant v's positions follow those of variant v - 1."""

    def __init__(self, clips: ClipSet, device: torch.device, test_windows: int = TEST_WINDOWS) -> None:
        self.clips, self._device, self._test_windows = clips, device, test_windows
        self._rows, self._offsets = clips.rows.ravel(), np.arange(clips.pools.window)

    def epoch(self, seed: int, epoch: int) -> Windows:
        """Each clip has a random window of a random variant."""
        random, pools, count = np.random.default_rng([seed, epoch]), self.clips.pools, len(self.clips)
        order = random.permutation(count)
        starts = pools.firsts + pools.stride * random.integers((pools.sizes - pools.window) // pools.stride + 1)
        seeds = random.integers(2**32, size=count)
        starts += random.integers(len(self.clips.rows), size=count) * len(pools.frames)
        return Windows(order, starts[order], seeds)

    def scored(self, seed: int, middle_only: bool, variant: int) -> tuple[Windows, np.ndarray]:
        """The test windows. A short clip's are the same one, which is run once."""
        pools = self.clips.pools
        starts = pools.test_windows()[:, 1:2] if middle_only else pools.test_windows(self._test_windows)
        distinct, first, window_of = np.unique(starts, return_index=True, return_inverse=True)
        clips = first // starts.shape[1]
        seeds = window_seeds(seed, self.clips.videos[clips], pools.frames[distinct])
        return Windows(clips, distinct + variant * len(pools.frames), seeds), window_of.reshape(starts.shape)


class MeanBatches(ClipSource):
    """Each window's mean CLS and patch token. With enough `budget`, all windows' are computed once, at the start."""

    def __init__(self, cache: TokenCache, clips: ClipSet, device: torch.device, budget: Budget | None) -> None:
        super().__init__(clips, device)
        self._store, self._means = RowStore(cache, ["pooled"], self._rows, device, None), None
        self.place = "streamed from disk"
        # A window lies in one clip, and the cache holds all its frames.
        clip_of = np.arange(len(clips.rows) * len(clips)).repeat(np.tile(clips.pools.sizes, len(clips.rows)))
        absent, length = np.append(0, np.cumsum(self._rows < 0)), len(self._offsets)
        starts = np.flatnonzero(
            (clip_of[: 1 - length] == clip_of[length - 1 :]) & (absent[:-length] == absent[length:])
        )
        starts = starts[starts % clips.pools.stride == 0]
        if budget and budget.take(8 * len(starts) * cache.identity.dim):
            self._means, self.place = torch.empty(len(starts), 1, 2, cache.identity.dim, device=device), "in memory"
            self._slots = np.searchsorted(starts, np.arange(len(self._rows)))
            for first in range(0, len(starts), _MEANS_AT_ONCE):
                self._means[first : first + _MEANS_AT_ONCE] = self._computed(starts[first : first + _MEANS_AT_ONCE])

    def load(self, requests: Sequence[Windows]) -> Generator[Batch, None, None]:
        """Many small batches are gathered together, which is far quicker than one by one."""
        together = max(1, _MEANS_AT_ONCE // len(requests[0]))
        for some in (requests[first : first + together] for first in range(0, len(requests), together)):
            starts = np.concatenate([windows.starts for windows in some])
            if self._means is None:
                means = self._computed(starts)
            else:
                means = self._means.index_select(0, to_device(self._slots[starts], self._device))
            yield from map(Batch, (windows.seeds for windows in some), means.split([len(w) for w in some]))

    def _computed(self, starts: np.ndarray) -> Tensor:
        rows, places = np.unique(self._rows[starts[:, None] + self._offsets], return_inverse=True)
        return window_means(self._store.fetch(rows)["pooled"], to_device(places.reshape(len(starts), -1), self._device))


class _Memo:
    """Some values for each pool position, kept from their first use. They take far less memory than the tokens."""

    def __init__(self, positions: int, width: int, budget: Budget | None) -> None:
        size = 4 * positions * width
        device = budget.take(size) if budget and size <= budget.on_device // 4 else None
        self._values = None if device is None else torch.empty((positions, width), device=device)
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
        places = to_device(positions.ravel(), self._values.device)
        return self._values.index_select(0, places).unflatten(0, positions.shape)


class TokenBatches(ClipSource):
    """Patch tokens. With `budget`, they and their measures are kept for later epochs, as far as they fit."""

    def __init__(
        self,
        cache: TokenCache,
        clips: ClipSet,
        needs: Needs,
        dtype: torch.dtype,
        device: torch.device,
        budget: Budget | None,
    ) -> None:
        super().__init__(clips, device)
        self._needs, patches = needs, cache.identity.patches
        widths = dict.fromkeys(_MEASURES, patches) | {"motion": sum(motion_widths(clips.pools.window))}
        self._memos = {name: _Memo(len(self._rows), widths[name], budget) for name in widths if getattr(needs, name)}
        self._store = RowStore(cache, ["tokens", "scale"], self._rows, device, budget)
        self._buffer = torch.empty((0, clips.pools.window, patches, cache.identity.dim), dtype=dtype, device=device)
        self.place = self._store.place

    def load(self, requests: Sequence[Windows]) -> Generator[Batch, None, None]:
        def fetch(windows: Windows) -> Rows | None:
            return (
                None
                if self._store.on_device
                else self._store.fetch(self._rows[windows.starts[:, None] + self._offsets])
            )

        threads = FETCHES_AHEAD if usable_from_threads(self._device) and not self._store.on_device else 0
        try:
            with closing(prefetched(fetch, requests, threads)) as fetched:
                for windows, stored in fetched:
                    yield self._batch(windows, stored)
        except GeneratorExit:
            # A pass that is given up may have run out of memory, and is tried again with smaller batches.
            self._buffer = self._buffer.new_empty(0, *self._buffer.shape[1:])
            raise

    def _batch(self, windows: Windows, stored: Rows | None) -> Batch:
        positions = windows.starts[:, None] + self._offsets
        if len(self._buffer) < len(windows):
            # Fresh memory of this size costs more in page faults than the arithmetic that fills it.
            self._buffer = self._buffer.new_empty(len(windows), *self._buffer.shape[1:])
        tokens = self._buffer[: len(windows)]
        if stored is None and tokens.is_cpu and 2 * tokens[0].numel() > MEASURED_AT_ONCE[True]:
            # Clip by clip, each stays in the processor's cache between the passes over it.
            for out, rows in zip(tokens, self._rows[positions], strict=True):
                clip = self._store.in_place(rows) or self._store.fetch(rows)
                dequantise(clip["tokens"], clip.get("scale"), out)
        else:
            stored = stored or self._store.fetch(self._rows[positions])
            dequantise(stored["tokens"], stored.get("scale"), tokens)

        places = {name: positions[:, _KEPT_UNDER[name]] for name in self._memos}
        fresh = np.zeros(len(windows), bool)
        for name, memo in self._memos.items():
            fresh |= memo.lacks(places[name])
        measured = measure_tokens(self._fresh_rows(positions, fresh, stored), self._needs) if fresh.any() else {}
        values = {name: memo.complete(places[name], fresh, measured.get(name)) for name, memo in self._memos.items()}
        return Batch(windows.seeds, tokens, **values)

    def _fresh_rows(self, positions: np.ndarray, fresh: np.ndarray, stored: Rows | None) -> Rows:
        """The stored rows of some of a batch's clips, from the whole batch's if these are at hand."""
        if stored is None:
            return self._store.fetch(self._rows[positions[fresh]])
        chosen = to_device(np.flatnonzero(fresh), self._device)
        return stored if fresh.all() else {name: rows.index_select(0, chosen) for name, rows in stored.items()}


def clip_source(
    cache: TokenCache,
    clips: ClipSet,
    needs: Needs,
    dtype: torch.dtype,
    device: torch.device,
    budget: Budget | None = None,
) -> MeanBatches | TokenBatches:
    if needs.patches:
        return TokenBatches(cache, clips, needs, dtype, device, budget)
    return MeanBatches(cache, clips, device, budget)
