"""From frames to rows. A key is (video id, augmentation variant, frame number), and keys come as int64 [n, 3].

A video backbone's row is a time step of a window. `window_keys` gives it a key of the same form.
"""

import hashlib

import numpy as np

from tmask_cache.cache.layout import REPAIR, Layout
from tmask_cache.cache.shards import Damage
from tmask_cache.errors import CacheError

STEP_BITS = 9
"""Of a time step's variant, the lowest bits are its number in the window. The next says if the window is augmented."""


def make_keys(videos: np.ndarray | int, variants: np.ndarray | int, frames: np.ndarray) -> np.ndarray:
    return np.stack(np.broadcast_arrays(videos, variants, frames), axis=-1).astype(np.int64, copy=False)


def window_keys(frames: np.ndarray, tubelet: int) -> np.ndarray:
    """From the keys of windows' frames [windows, frames, 3] to those of their time steps [windows, steps, 3].

    A step goes by its first frame. Its variant begins with a hash of all the window's frames, since its tokens depend
    on them all.
    """
    described = np.ascontiguousarray(frames, "<i8")
    hashes = np.array([int.from_bytes(hashlib.sha256(window).digest()[:7]) >> 3 for window in described], np.int64)
    names = (hashes << 1 | (frames[:, 0, 1] != 0)) << STEP_BITS
    firsts = frames[:, ::tubelet]
    return make_keys(firsts[..., 0], names[:, None] + np.arange(firsts.shape[1]), firsts[..., 2])


class KeyLookup:
    """Finds keys in a fixed list."""

    def __init__(self, keys: np.ndarray) -> None:
        # Video ids and variants are both hashes, so their XOR names the pair. Equal pairs come in long runs.
        streams = keys[:, 0] ^ keys[:, 1]
        self._streams = np.unique(streams[np.diff(streams, prepend=-1) != 0])
        packed = self._packed(keys)
        self._order = np.argsort(packed, kind="stable")
        self._sorted = packed[self._order]

    def _packed(self, keys: np.ndarray) -> np.ndarray:
        streams, frames = keys[:, 0] ^ keys[:, 1], keys[:, 2]
        codes = np.searchsorted(self._streams, streams)
        known = (np.append(self._streams, -1)[codes] == streams) & (frames >> 32 == 0)
        return np.where(known, codes << 32 | frames, -1)

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Each key's place in the list, or -1."""
        if not len(self._order):
            return np.full(len(keys), -1)
        packed = self._packed(keys)
        places = np.searchsorted(self._sorted, packed).clip(max=len(self._order) - 1)
        return np.where(self._sorted[places] == packed, self._order[places], -1)

    def distinct(self) -> np.ndarray:
        """The place of each key's first occurrence, in the list's order."""
        return np.sort(self._order[np.diff(self._sorted, prepend=-1) != 0])


class Index:
    """The finished shards of a cache, as they were when it was read. Reading takes no lock and writes nothing."""

    def __init__(self, layout: Layout) -> None:
        # In this order: a writer claims before it grows the index, and records before it gives up its claim.
        try:
            self.shards = layout.index.shards()
        except Damage as damage:
            raise CacheError(f"{damage}. {REPAIR}") from None
        self.claimed = layout.claimed()
        self.damaged: dict[int, str] = {}
        self.counts = np.zeros(self.shards, np.int64)
        self.entries = np.full((self.shards * layout.shard_rows, *layout.index.row_shape), -1, np.int64)
        for shard in range(self.shards):
            try:
                entries = layout.index.entries(shard)
            except Damage as damage:
                if shard not in self.claimed:
                    self.damaged[shard] = str(damage)
                continue
            self.counts[shard] = len(entries)
            self.entries[shard * layout.shard_rows :][: len(entries)] = entries
        self.used = np.flatnonzero(self.entries[:, 0] >= 0)
        self._lookup = KeyLookup(self.entries[self.used, :3])
        self._rows = np.append(self.used, -1)

    def rows(self, keys: np.ndarray) -> np.ndarray:
        """Each key's row, or -1 where the cache does not hold it."""
        return self._rows[self._lookup.find(keys)]

    def refuse_damage(self, consequence: str) -> None:
        if self.damaged:
            raise CacheError(f"{consequence}: {next(iter(self.damaged.values()))}. {REPAIR}")
