"""Adding the same frames to several caches, so that whoever decodes a frame writes it to all of them."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tmask_cache.cache.writer import Claim, Writer

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Piece:
    keys: np.ndarray
    claims: list[Claim]
    """One in each cache that lacks any of these frames, for those that it lacks."""


class Writers:
    """`wanted` [caches, keys] says which cache is to hold which key. Each run of `together` keys goes in one shard."""

    def __init__(
        self, paths: Sequence[Path], keys: np.ndarray, wanted: np.ndarray | None = None, together: int = 1
    ) -> None:
        self._keys = keys
        writers = [Writer(path, keys, None if wanted is None else wanted[place]) for place, path in enumerate(paths)]
        # Every process takes the caches' locks in this order, so no two can wait for each other.
        self._writers = sorted(writers, key=lambda writer: writer.layout.identity.fingerprint)
        self.piece_frames = min(writer.layout.shard_rows for writer in writers) // together * together

    @property
    def done_by_others(self) -> int:
        return max(writer.done_by_others for writer in self._writers)

    def claim(self, count: int) -> list[Piece]:
        """Up to `count` pieces that nobody has in hand. Claimed together, they share their waits for the disk."""
        with contextlib.ExitStack() as stack:
            for writer in self._writers:
                stack.enter_context(writer.claiming())
            pieces: list[Piece] = []
            while len(pieces) < count:
                free = [writer.free_places(self.piece_frames) for writer in self._writers]
                places = np.unique(np.concatenate(free))[: self.piece_frames]
                if not len(places):
                    break
                shares = [(writer, some[some <= places[-1]]) for writer, some in zip(self._writers, free, strict=True)]
                pieces.append(Piece(self._keys[places], [writer.take(some) for writer, some in shares if len(some)]))
            return pieces

    def give_up(self, video: int) -> None:
        """Claim no more frames of a video that cannot be read."""
        frames = self._keys[:, 0] == video
        for writer in self._writers:
            writer.unwanted |= frames

    def wait_for_others(self) -> bool:
        """Pause if another writer holds some of our frames, since it may yet die. False when none does."""
        waiting = any(writer.depends_on_others for writer in self._writers)
        if waiting:
            time.sleep(_POLL_SECONDS)
        return waiting

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
