"""Pooled tokens at an even rate over whole videos: from the cache where it has them, and else from the backbone."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tmask_cache.cache.index import make_keys, window_keys
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import Video
from tmask_cache.errors import UserError, VideoError, some
from tmask_cache.extract.encoder import Encoder
from tmask_cache.extract.feed import Feed
from tmask_cache.extract.pixel_cache import serving_pixels
from tmask_cache.manifest.sampling import on_grid
from tmask_cache.predict.windows import edge_seconds
from tmask_cache.settings import Sampling
from tmask_cache.system.hardware import native_precision, to_device
from tmask_cache.system.progress import progress
from tmask_cache.workspace import Workspace

_FRAMES_AT_ONCE = 256


class WholeVideo:
    """A video cut into what its backbone takes at once: frames, or windows that follow each other."""

    def __init__(self, name: str, path: Path, video: Video, cache: TokenCache, sampling: Sampling) -> None:
        self.name, self.path, self.video, identity = name, path, video, cache.identity
        frames, size = _even_frames(video.microseconds, sampling.fps), sampling.frames if identity.by_window else 1
        padded = np.pad(frames, (0, -len(frames) % size), "edge").reshape(-1, size)
        windows, order = np.unique(padded, axis=0, return_inverse=True)
        steps = size // identity.tubelet
        self.places = (order.reshape(-1, 1) * steps + np.arange(size) // identity.tubelet).ravel()[: len(frames)]
        """For each feature, its place among the windows' rows."""
        keys = make_keys(video.id, 0, windows)
        keys = window_keys(keys, identity.tubelet) if identity.by_window else keys
        self.rows = cache.index.rows(keys.reshape(-1, 3)).reshape(-1, steps)
        self.cached = (self.rows >= 0).all(1)
        lacking, at_once = windows[~self.cached], max(1, _FRAMES_AT_ONCE // size)
        self.pieces = [lacking[start : start + at_once] for start in range(0, len(lacking), at_once)]
        self.lacking_frames = lacking.size


def _even_frames(microseconds: np.ndarray, fps: float) -> np.ndarray:
    """The frame of the `window` grid for each multiple of 1 / fps. A slower video's frames repeat."""
    grid = np.flatnonzero(on_grid(microseconds, fps, np.array([len(microseconds)])))
    times, edges = microseconds[grid] / 1e6, edge_seconds(microseconds)
    ticks = np.arange(np.ceil(edges[-2:].mean() * fps)) / fps
    return grid[np.rint(np.interp(ticks, times, np.arange(len(grid)))).astype(np.int64)]


def pooled_features(
    videos: Sequence[WholeVideo], cache: TokenCache, workspace: Workspace, device: torch.device
) -> Generator[tuple[WholeVideo, np.ndarray], None, None]:
    """Each video with float32 [time, 2, dim]: CLS and the mean patch token."""
    identity, total = cache.identity, sum(whole.lacking_frames for whole in videos)
    if gone := [whole.name for whole in videos if whole.pieces and not whole.path.exists()]:
        raise VideoError(
            f"The cache holds only some frames of {len(gone):,} videos that are now missing: {some(gone, 3)}. "
            "Put them back, or import the dataset from its new place."
        )
    if total:
        encoder = Encoder.matching(replace(identity, precision=native_precision(identity.precision, device)), device)
    sources = {whole.video.id: (whole.path, whole.video) for whole in videos if whole.pieces}
    feed = Feed(sources, identity.encoding, device, [one.path for one in serving_pixels(workspace, [cache.layout])])
    keys = (make_keys(whole.video.id, 0, np.unique(piece)) for whole in videos for piece in whole.pieces)
    with (
        closing(feed.ahead(keys, feed.pieces_ahead(_FRAMES_AT_ONCE))) as ahead,
        progress("Encoding", total, "frames") as advance,
    ):
        for whole in videos:
            pooled = np.empty((*whole.rows.shape, 2, identity.dim), np.float32)
            pooled[whole.cached] = cache.read("pooled", whole.rows[whole.cached].ravel()).reshape(-1, *pooled.shape[1:])
            lacking = np.flatnonzero(~whole.cached)
            for piece in whole.pieces:
                if (decoded := next(ahead)).failures:
                    raise VideoError(decoded.failures[whole.video.id])
                places = to_device(np.searchsorted(decoded.keys[:, 2], piece), decoded.pixels.device)
                rows = encoder.start(decoded.pixels[places])()["pooled"]
                pooled[lacking[: len(piece)]], lacking = rows.reshape(-1, *pooled.shape[1:]), lacking[len(piece) :]
                advance(piece.size)
            if not np.isfinite(pooled).all():
                raise UserError(f"The tokens of {whole.name} are not finite. Extract with --precision float32.")
            yield whole, pooled.reshape(-1, 2, identity.dim)[whole.places]
