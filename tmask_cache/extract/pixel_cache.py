"""Resized frames as a cache: what fills one, and reading one in place of decoding."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.choice import cache_paths, token_cache_paths
from tmask_cache.cache.identity import Identity, stored_regions
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.settings import PIXELS, Encoding
from tmask_cache.cache.videos import Video
from tmask_cache.data.replaced import SourceCheck
from tmask_cache.errors import CacheError
from tmask_cache.system.progress import log
from tmask_cache.video.pixels import PREPROCESSING_VERSION
from tmask_cache.workspace import Workspace


def pixel_identity(encoding: Encoding) -> Identity:
    """Only the settings that decide the picture count."""
    return Identity(
        backbone=PIXELS,
        weights="",
        architecture=PIXELS,
        layer="",
        image_size=encoding.image_size,
        fit=encoding.fit,
        mean=[0.0] * 3,
        std=[1.0] * 3,
        preprocessing=PREPROCESSING_VERSION,
        precision="float32",
        storage="uint8",
        patches=encoding.image_size**2,
        dim=3,
        regions=stored_regions(encoding),
    )


def serving_pixels(workspace: Workspace, targets: Sequence[Layout]) -> list[TokenCache]:
    """The workspace's pixel caches whose frames are what a backbone of these caches sees."""

    def picture(identity: Identity) -> tuple[int, str, int]:
        return identity.image_size, identity.fit, identity.preprocessing

    pictures, found = {picture(layout.identity) for layout in targets}, []
    for path in sorted(set(cache_paths(workspace)) - set(token_cache_paths(workspace))):
        try:
            if picture((cache := TokenCache(path)).identity) in pictures and len(cache.videos) and cache.index.shards:
                found.append(cache)
        except CacheError as error:
            log.info(f"{error} For now, that cache is not read.")
    return found


def videos_in_pixels(workspace: Workspace, pixels: Sequence[TokenCache], check: SourceCheck) -> dict[str, Video]:
    """Their records, which stand for files that are gone. None of a video that was seen with other content."""
    videos = {name: check.restamped(video) for cache in pixels for name, video in cache.videos.items()}
    for path in cache_paths(workspace) if videos else ():
        with suppress(CacheError):
            others = TokenCache(path).videos
            videos = {name: one for name, one in videos.items() if others.get(name, one).content == one.content}
    return {name: video for name, video in videos.items() if not check.seen_replaced(video)}


class PixelEncoder:
    """In an `Encoder`'s place, it passes the frames on as they are."""

    def __init__(self, identity: Identity, device: torch.device) -> None:
        self.identity, self.identities, self.device = identity, [identity], device

    def start_all(self, pixels: Tensor) -> Callable[[], list[dict[str, np.ndarray]]]:
        frames = pixels.cpu().numpy()
        return lambda: [{PIXELS: frames}]


class StoredPixels:
    """A key names a video by its content and region, so a replaced video finds nothing. Threads may share this.

    Nor does a key from another cache's outdated record: the rows of a video that is no longer listed are not read.
    """

    def __init__(self, paths: Sequence[Path] = ()) -> None:
        self._caches = [TokenCache(path).hold() for path in paths]
        self._listed = [np.isin(cache.index.entries[:, 0], cache.videos.ids) for cache in self._caches]
        self._damaged: set[Path] = set()

    def fill(self, keys: np.ndarray, size: int, fit: str, out: np.ndarray) -> np.ndarray:
        """Read those of `keys` that are stored into their places in `out`. Returns which are still to decode."""
        lacking = np.ones(len(keys), bool)
        for cache, listed in zip(self._caches, self._listed, strict=True):
            if (cache.identity.image_size, cache.identity.fit) != (size, fit):
                continue
            rows = cache.index.rows(keys)
            found = lacking & (rows >= 0) & listed[rows]
            try:
                if found.all():
                    cache.read(PIXELS, rows, out)
                else:
                    out[found] = cache.read(PIXELS, rows[found])
            except CacheError as error:
                if cache.path not in self._damaged:
                    self._damaged.add(cache.path)
                    log.info(f"{error} For now, such frames are decoded from the videos.")
            else:
                lacking &= ~found
        return lacking
