"""Decode, encode and probe a video from start to end, holding only the frames that the next windows need."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.index import make_keys
from tmask_cache.cache.quantise import dequantise
from tmask_cache.cache.videos import Video
from tmask_cache.data.batches import Needs, Rows, measure_tokens, window_means
from tmask_cache.data.windows import Batch, window_seeds
from tmask_cache.errors import VideoError
from tmask_cache.extract.encoder import Encoder
from tmask_cache.extract.feed import Feed
from tmask_cache.predict.windows import Slides
from tmask_cache.system.hardware import DTYPES, to_device
from tmask_cache.train.inference import embed_batch
from tmask_cache.train.model import Masks, Model, Single, needs_of

# By device: frames encoded at once, and windows probed at once.
_AT_ONCE = {"cpu": (64, 2), "mps": (128, 4), "cuda": (256, 16)}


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
    size, feed = (
        _AT_ONCE[encoder.device.type][0],
        Feed({video.id: (path, video)}, encoder.identity.encoding, encoder.device),
    )
    pieces = (make_keys(video.id, 0, frames[start : start + size]) for start in range(0, len(frames), size))
    with closing(feed.ahead(pieces, feed.pieces_ahead(size))) as ahead:
        for decoded in ahead:
            if decoded.failures:
                raise VideoError(decoded.failures[video.id])
            stored = encoder.start(decoded.pixels)()
            yield decoded.keys[:, 2], {name: torch.from_numpy(rows).to(encoder.device) for name, rows in stored.items()}
            advance(len(decoded.keys))


def _record_masks(masked: np.ndarray, slides: Slides, windows: slice, keep: Tensor) -> None:
    """A window's first frame has no distance, so its mask counts only where no earlier window holds that frame."""
    for number, bits in enumerate(np.packbits(~keep.cpu().numpy(), axis=-1), windows.start):
        start = slides.starts[number]
        seen = int(number > 0 and start < slides.starts[number - 1] + slides.window)
        masked[start + seen : start + slides.window] = bits[seen:]


@dataclass(frozen=True)
class Labeller:
    """A run's backbone and probe."""

    encoder: Encoder
    model: Model

    def probe(self, path: Path, video: Video, slides: Slides, masks: bool, advance: Callable[[int], None]) -> Probed:
        device, needs = self.encoder.device, needs_of([self.model])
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
                held = {name: torch.cat([held[name][spent:], new]) if held else new for name, new in rows.items()}
                numbers = np.append(numbers[spent:], frames)
                ready = int(np.searchsorted(lasts, frames[-1], side="right"))
                for start in range(done, ready, at_once):
                    some = slice(start, min(start + at_once, ready))
                    places = to_device(np.searchsorted(numbers, slides.frames(some)), device)
                    batch = self._batch(held, places, window_seeds(self.model.seed, video.id, firsts[some]), needs)
                    kept = Masks()
                    embedded = embed_batch(Single(self.model), batch, kept)[0][:, 0]
                    window_logits = self.model.logits(embedded).numpy()
                    if not start:
                        # One array for all: small ones kept between the large ones would fragment the heap.
                        logits = np.empty((len(firsts), window_logits.shape[1]), np.float32)
                    logits[some] = window_logits
                    embeddings += [embedded] if slides.whole else []
                    if masked is not None and (keep := self.model.keep(batch, kept)) is not None:
                        _record_masks(masked, slides, some, keep)
                done = ready
        if slides.whole:
            logits = self.model.logits(torch.cat(embeddings).mean(0, keepdim=True)).numpy()
        return Probed(logits, masked)

    def _batch(self, held: Rows, places: Tensor, seeds: np.ndarray, needs: Needs) -> Batch:
        if not needs.patches:
            return Batch(seeds, window_means(held["pooled"], places))
        stored = {name: rows[places] for name, rows in held.items() if name != "pooled"}
        tokens = torch.empty_like(stored["tokens"], dtype=DTYPES[self.model.precision])
        return Batch(seeds, dequantise(stored["tokens"], stored.get("scale"), tokens), **measure_tokens(stored, needs))
