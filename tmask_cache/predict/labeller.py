"""Decode, encode and probe a video from start to end, holding only the frames that the next windows need."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import Video
from tmask_cache.data.windows import window_seeds
from tmask_cache.errors import UserError
from tmask_cache.predict.embedding import embed_windows
from tmask_cache.predict.frames import Frames
from tmask_cache.predict.likeness import Likeness
from tmask_cache.predict.model import Predictor
from tmask_cache.predict.segments import Probabilities, Segment, find_segments, over_time
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.predict.windows import Cost, Slides, Tiles, edge_seconds, plan_windows
from tmask_cache.system.progress import log, progress


@dataclass(frozen=True)
class Probed:
    logits: np.ndarray
    """[windows, classes], or one row where the video is one clip."""
    likeness: list[np.ndarray]
    """In a search, [lengths, ends] for each of the model's measures: how much each tile is like a whole clip."""
    masked: np.ndarray | None
    """[pool positions, patches / 8]: a set bit for each masked patch. Kept only when asked for."""


@dataclass(frozen=True)
class Labelled:
    segments: list[Segment]
    probabilities: Probabilities
    slides: Slides
    probed: Probed
    frames_encoded: int


class Labeller:
    """A model on a device, for any number of videos."""

    def __init__(self, predictor: Predictor, device: torch.device, cache: TokenCache | None = None) -> None:
        self.card, self.model = predictor.card, predictor.model(device)
        self.frames = Frames(self.card, device, cache)
        self._likeness = Likeness(self.card, self.model, device)

    def plan(self, microseconds: np.ndarray, settings: PredictSettings) -> Slides:
        cost = Cost.ATTENTION if self.model.probe.attends_between_tokens else Cost.POOLING
        cost = Cost.ENCODING if self.frames.pixels else cost
        card, windows = self.card, self.card.as_run().identity.test_windows
        return plan_windows(microseconds, card.sampling, card.clip_seconds, settings, card.clip_range, cost, windows)

    def label(
        self, path: Path, video: Video, settings: PredictSettings, masks: bool = False, frames: range | None = None
    ) -> Labelled:
        """The whole video, or these of its frames."""
        frames, seconds = frames or range(len(video.microseconds)), edge_seconds(video.microseconds)
        slides = self.plan(video.microseconds[frames.start : frames.stop] - video.microseconds[frames.start], settings)
        slides = replace(slides, pool=slides.pool + frames.start)
        needed = slides.needed()
        cached = int((self.frames.cached(video, needed) >= 0).sum())
        how = "as one clip" if slides.whole else f"in {len(slides.starts):,} windows"
        log.info(
            f"Labelling {seconds[frames.stop] - seconds[frames.start]:,.1f} s of {path.name} {how}, from "
            f"{len(needed):,} of its {len(frames):,} frames{f' ({cached:,} cached)' * bool(cached)}, on "
            f"{self.frames.device}."
        )
        with progress("Labelling", len(needed), "frames") as advance:
            probed = self.probe(path, video, slides, masks, advance)
        found = over_time(slides, self.calibrated(probed.logits, path), probed.likeness, seconds, frames)
        shortest = settings.min_seconds
        if shortest is None:
            tiles = slides.tiles
            shortest = (self.card.clip_seconds or 0) * tiles.lengths[0] / tiles.usual / 2 if tiles else 0
        segments = find_segments(found, self.card.classes, shortest, settings.min_confidence)
        return Labelled(segments, found, slides, probed, len(needed) - cached)

    def calibrated(self, logits: np.ndarray, source: object) -> np.ndarray:
        if not np.isfinite(logits).all():
            raise UserError(
                f"The run {self.card.name} gives logits that are not finite on {source}. Its tokens were made in "
                f"{self.card.backbone.precision}: extract with --precision bfloat16 or float32, and train again."
            )
        return logits / (self.card.temperature or 1)

    def probe(self, path: Path, video: Video, slides: Slides, masks: bool, advance: Callable[[int], None]) -> Probed:
        tiles, likeness, windows = slides.tiles, self._likeness, _Queue(slides)
        stretches = _Stretches(slides, tiles) if tiles and likeness.in_tokens else None
        # Made once: small ones kept between the large ones would fragment the heap.
        logits, alike = np.empty((len(slides.starts), len(self.card.classes)), np.float32), np.zeros(len(slides.starts))
        record = _MaskRecord(slides, self.card.backbone.patches) if masks and self.model.mask else None
        held, numbers, embeddings = dict[str, Tensor](), np.empty(0, np.int64), list[Tensor]()
        with closing(self.frames.read(path, video, slides.needed())) as pieces:
            for frames, rows in pieces:
                spent = int(np.searchsorted(numbers, min(windows.first_needed, (stretches or windows).first_needed)))
                held = {name: torch.cat([held[name][spent:], new]) if held else new for name, new in rows.items()}
                numbers = np.append(numbers[spent:], frames)
                for ready, places in windows.take(numbers):
                    seeds, parts = window_seeds(self.model.seed, video.id, slides.spans[ready, 0]), []
                    for some, part, keep in embed_windows(self.model, self.frames, held, places, seeds, bool(tiles)):
                        parts.append(part)
                        if record and keep is not None:
                            record.add(slice(ready.start + some.start, ready.start + some.stop), keep)
                    logits[ready] = self.model.logits(embedded := torch.cat(parts)).numpy()
                    if tiles and likeness.in_embeddings:
                        alike[ready] = likeness.of_embeddings(embedded)
                    embeddings += [embedded] if slides.whole else []
                if stretches:
                    for ready, places in stretches.take(numbers):
                        stretches.likeness[ready] = likeness.of_tokens(held, places)
                advance(len(frames))
        if slides.whole:
            logits = self.model.logits(torch.cat(embeddings).mean(0, keepdim=True)).numpy()
        measures = [alike[tiles.windows].mean(2)] if tiles and likeness.in_embeddings else []
        measures += [stretches.likeness[stretches.of_tile]] if stretches else []
        return Probed(logits, measures, record.masked if record else None)


class _Queue:
    """Windows that wait for their last frame."""

    def __init__(self, slides: Slides) -> None:
        self._slides, self._taken, (firsts, self._lasts) = slides, 0, slides.spans.T
        self._earliest = np.append(np.minimum.accumulate(firsts[::-1])[::-1], self._lasts[-1])

    @property
    def first_needed(self) -> int:
        return int(self._earliest[self._taken])

    def take(self, held: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Those that the frames numbered `held` complete, if any, and [windows, frames]: their places among these."""
        ready = slice(self._taken, int(np.searchsorted(self._lasts, held[-1], side="right")))
        if ready.stop > ready.start:
            self._taken = ready.stop
            yield ready, np.searchsorted(held, self._slides.frames(ready))


class _Stretches(_Queue):
    """One window on the training grid shows only a part of a tile, so a tile's motion is measured over all of it."""

    def __init__(self, slides: Slides, tiles: Tiles) -> None:
        stretches, self.of_tile = slides.stretches(tiles)
        super().__init__(stretches)
        self.likeness = np.zeros(len(stretches.starts))


class _MaskRecord:
    """Each sampled frame's mask, from the windows whose frames lie most nearly side by side in the pool."""

    def __init__(self, slides: Slides, patches: int) -> None:
        self._slides, self._seen = slides, np.zeros(len(slides.pool), bool)
        misfit = np.abs(slides.ends - slides.starts - slides.window)
        self._shown = misfit == misfit.min()
        self.masked = np.zeros((len(slides.pool), -(-patches // 8)), np.uint8)

    def add(self, windows: slice, keep: Tensor) -> None:
        """A window's first frame has no distance, so its mask counts only where no earlier window holds that frame."""
        shown, tubelet = self._shown[windows], self._slides.window // keep.shape[1]
        masks = np.packbits(~keep.cpu().numpy()[shown], axis=-1).repeat(tubelet, axis=1)
        for places, bits in zip(self._slides.places(windows)[shown], masks, strict=True):
            new = slice(tubelet * int(self._seen[places[0]]), None)
            self.masked[places[new]], self._seen[places] = bits[new], True
