"""A video's frames as a model takes them: from the cache where it has them, and else decoded and encoded."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.index import make_keys
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.settings import PIXELS
from tmask_cache.cache.videos import Video
from tmask_cache.data.batches import Rows
from tmask_cache.errors import UserError, VideoError
from tmask_cache.extract.encoder import Encoder
from tmask_cache.extract.feed import Feed
from tmask_cache.predict.model import Card
from tmask_cache.system.hardware import native_precision
from tmask_cache.system.progress import log

FRAMES_AT_ONCE = {"cpu": 64, "mps": 128, "cuda": 256}


class Frames:
    """A frame's row is its tokens; or its pixels, for a network and for a backbone that encodes whole windows."""

    def __init__(self, card: Card, device: torch.device, cache: TokenCache | None) -> None:
        self._card, self._identity, self.device = card, card.backbone, device
        self.by_window = self._identity.by_window
        self.pixels = self._identity.is_pixels or self.by_window
        self._cache = None if self.by_window else cache

    @cached_property
    def encoder(self) -> Encoder:
        """Loaded when the first frame needs it."""
        identity, device = self._identity, self.device
        if (precision := native_precision(identity.precision, device)) != identity.precision:
            log.info(f"The run's tokens were made in {identity.precision}, which {device} lacks. Using float32.")
        if Path(identity.backbone).is_absolute() and not Path(identity.backbone).is_dir():
            raise UserError(
                f"The run {self._card.name} was made with the backbone in {identity.backbone}, which is not on this "
                "machine. Copy that folder here and give it as --backbone FOLDER."
            )
        return Encoder.matching(replace(identity, precision=precision), device)

    def prepare(self, at_once: int) -> None:
        """Load the backbone now, for frames that will come so many at a time."""
        if not self._identity.is_pixels:
            self.encoder.expect(max(1, at_once // self._identity.tubelet))

    def encode(self, pixels: Tensor) -> Rows:
        return {name: torch.from_numpy(rows).to(self.device) for name, rows in self.encoder.start(pixels)().items()}

    def rows(self, pixels: Tensor) -> Rows:
        return {PIXELS: pixels.to(self.device)} if self.pixels else self.encode(pixels)

    def cached(self, video: Video, frames: np.ndarray) -> np.ndarray:
        """Where the cache holds each frame, or -1."""
        return self._cache.index.rows(make_keys(video.id, 0, frames)) if self._cache else np.full(len(frames), -1)

    def read(self, path: Path, video: Video, frames: np.ndarray) -> Generator[tuple[np.ndarray, Rows], None, None]:
        """Successive pieces of `frames` with their rows, while threads decode the pieces that follow."""
        size, places = FRAMES_AT_ONCE[self.device.type], self.cached(video, frames)
        # A piece ends when it fills the encoder's batch, or has twice as many frames in all.
        absent: np.ndarray = np.cumsum(places < 0) - (places < 0)
        cuts = np.flatnonzero(np.diff(absent // size + np.arange(len(frames)) // (2 * size))) + 1
        pieces = list(zip(np.split(frames, cuts), np.split(places, cuts), strict=True))
        keys = (make_keys(video.id, 0, numbers[rows < 0]) for numbers, rows in pieces if (rows < 0).any())
        feed = Feed({video.id: (path, video)}, self._identity.encoding, self.device)
        with closing(feed.ahead(keys, feed.pieces_ahead(size))) as ahead:
            for numbers, rows in pieces:
                parts = [self._from_cache(rows[rows >= 0])] if (rows >= 0).any() else []
                if (rows < 0).any():
                    if (decoded := next(ahead)).failures:
                        raise VideoError(decoded.failures[video.id])
                    parts.append(self.rows(decoded.pixels))
                if len(parts) > 1:
                    order = torch.from_numpy(np.argsort(rows < 0, kind="stable").argsort())
                    parts = [{name: torch.cat([part[name] for part in parts])[order] for name in parts[0]}]
                yield numbers, parts[0]

    def _from_cache(self, rows: np.ndarray) -> Rows:
        cache = self._cache
        assert cache
        return {name: torch.from_numpy(cache.read(name, rows)).to(self.device) for name in cache.layout.arrays}
