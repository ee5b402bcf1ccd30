"""Decode, encode and probe a video from start to end, holding only the frames that the next windows need."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.index import make_keys
from tmask_cache.cache.quantise import dequantise
from tmask_cache.cache.videos import Video
from tmask_cache.data.batches import Batch, Needs, measure_tokens, window_seeds
from tmask_cache.errors import VideoError
from tmask_cache.extract.encoder import Encoder
from tmask_cache.extract.feed import Feed
from tmask_cache.predict.windows import Slides
from tmask_cache.system.hardware import to_device
from tmask_cache.system.resources import cores
from tmask_cache.train.heads import Head, needs_of
from tmask_cache.train.inference import infer_batch

# By device: frames encoded at once, windows probed at once, and the most decoding threads.
_AT_ONCE = {"cpu": (64, 2, 1), "mps": (128, 4, 2), "cuda": (256, 16, 8)}

Rows = dict[str, Tensor]
"""Frames as a cache would store them, by array."""


@dataclass(frozen=True)
class Probed:
    logits: np.ndarray
    """[windows, classes], or one row where the video is one clip."""
    masked: np.ndarray | None
    """[pool positions, patches / 8]: a set bit for each masked patch. Kept only when asked for."""


def encoded_frames(
    path: Path, video: Video, frames: np.ndarray, encoder: Encoder, advance: Callable[[int], None]
) -> Generator[tuple[np.ndarray, Rows], None, None]:
    """Successive pieces of `frames` with their rows, while threads decode the pieces that follow."""
    size, _, most_decoders = _AT_ONCE[encoder.device.type]
    decoders = min(most_decoders, cores())
    feed = Feed({video.id: (path, video)}, encoder.identity.encoding, encoder.device)
    pool = ThreadPoolExecutor(decoders)
    pieces = (make_keys(video.id, 0, frames[start : start + size]) for start in range(0, len(frames), size))
    waiting: deque = deque()
    try:
        while True:
            while len(waiting) <= decoders and (keys := next(pieces, None)) is not None:
                waiting.append(pool.submit(feed.decode, keys))
            if not waiting:
                return
            decoded = waiting.popleft().result()
            if decoded.failures:
                raise VideoError(decoded.failures[video.id])
            rows = encoder.start(decoded.pixels)()
            yield decoded.keys[:, 2], {name: torch.from_numpy(own).to(encoder.device) for name, own in rows.items()}
            advance(len(decoded.keys))
    finally:
        feed.stopping.set()
        pool.shutdown(cancel_futures=True)
        feed.close()


@dataclass(frozen=True)
class Labeller:
    """A run's two models, and the settings with which `evaluate` would run its probe."""

    encoder: Encoder
    head: Head
    dtype: torch.dtype
    seed: int

    def probe(self, path: Path, video: Video, slides: Slides, masks: bool, advance: Callable[[int], None]) -> Probed:
        device, needs = self.encoder.device, needs_of([self.head])
        at_once = _AT_ONCE[device.type][1]
        firsts, lasts = slides.pool[slides.starts], slides.pool[slides.starts + slides.window - 1]
        masked = None
        if masks and needs.distances:
            masked = np.zeros((len(slides.pool), -(-self.encoder.identity.patches // 8)), np.uint8)
        held, numbers, done = dict[str, Tensor](), np.empty(0, np.int64), 0
        logits, embeddings = np.empty(0), []
        with closing(encoded_frames(path, video, slides.needed(), self.encoder, advance)) as pieces:
            for frames, rows in pieces:
                spent = int(np.searchsorted(numbers, firsts[done]))
                held = {name: torch.cat([held[name][spent:], own]) if held else own for name, own in rows.items()}
                numbers = np.append(numbers[spent:], frames)
                ready = int(np.searchsorted(lasts, frames[-1], side="right"))
                for start in range(done, ready, at_once):
                    some = slice(start, min(start + at_once, ready))
                    places = to_device(np.searchsorted(numbers, slides.frames(some)), device)
                    batch = self._batch(held, places, window_seeds(self.seed, video.id, firsts[some]), needs)
                    (outputs,) = infer_batch([self.head], batch)
                    if not start:
                        # One array for all: small ones kept between the large ones would fragment the heap.
                        logits = np.empty((len(firsts), outputs.logits.shape[1]), np.float32)
                    logits[some] = outputs.logits
                    embeddings += [outputs.embeddings] if slides.whole else []
                    if masked is not None and (keep := self.head.keep(batch)) is not None:
                        # A window's first frame is never masked, so its mask comes from an earlier window.
                        later = slides.starts[some, None] + np.arange(1, slides.window)
                        masked[later] = np.packbits(~keep[:, 1:].cpu().numpy(), axis=-1)
                done = ready
        return Probed(self._clip_logits(np.concatenate(embeddings)) if slides.whole else logits, masked)

    @torch.no_grad()
    def _clip_logits(self, embeddings: np.ndarray) -> np.ndarray:
        """A calibrated head classifies the windows' mean embedding. For a linear one, that is their mean logits."""
        mean = to_device(embeddings.mean(0, keepdims=True), self.encoder.device)
        return np.asarray(self.head.probe.classifier(mean).cpu())

    def _batch(self, held: Rows, places: Tensor, seeds: np.ndarray, needs: Needs) -> Batch:
        if not needs.patches:
            return Batch(seeds, pooled=held["pooled"][places].float().mean(1, keepdim=True))
        stored, scale = held["tokens"][places], held["scale"][places] if "scale" in held else None
        tokens = dequantise(stored, scale, torch.empty_like(stored, dtype=self.dtype))
        return Batch(seeds, tokens=tokens, **measure_tokens(stored, scale, needs))
