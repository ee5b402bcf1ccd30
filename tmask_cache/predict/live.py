"""`predict` on a stream: each window is labelled as soon as its last frame has come."""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

import numpy as np
import torch
from scipy.special import softmax

from tmask_cache.data.batches import Rows
from tmask_cache.data.windows import window_seeds
from tmask_cache.errors import UserError, VideoError
from tmask_cache.manifest.clips import UNKNOWN
from tmask_cache.manifest.sampling import on_grid
from tmask_cache.predict.embedding import embed_windows
from tmask_cache.predict.labeller import Labeller
from tmask_cache.predict.model import Card
from tmask_cache.predict.opening import open_model
from tmask_cache.predict.segments import Segment
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.predict.source import recorded_range
from tmask_cache.predict.windows import follows_grid, spread_step, window_stride
from tmask_cache.system.files import PathLike
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.progress import log
from tmask_cache.video.grey import is_deep_grey, stretched
from tmask_cache.video.piped import piped_pictures
from tmask_cache.video.pixels import Picture, Resizer


@dataclass(frozen=True)
class Window(Segment):
    probabilities: dict[str, float]


@dataclass(frozen=True)
class _Sampled:
    number: int
    start: float
    end: float
    """When the next source frame is shown."""


def predict_stream(
    run: PathLike,
    stream: BinaryIO,
    settings: PredictSettings | None = None,
    workspace: PathLike | None = None,
    *,
    device: str = "auto",
) -> Iterator[Window]:
    """Sliding windows of a video that is still arriving, in a form that needs no seeking, such as MPEG-TS."""
    opened, settings = open_model(run, workspace, settings), settings or PredictSettings()
    card = opened.predictor.card
    if settings.whole or settings.min_seconds is not None:
        raise UserError("A stream is labelled window by window, so --whole and --min-seconds do not apply.")
    size, stride = card.sampling.frames, window_stride(card.sampling, settings)
    labeller, region = Labeller(opened.predictor, choose_device(device)), card.region(settings.view)
    labeller.frames.prepare(stride)
    resize, grey_range = Resizer(card.backbone.image_size, card.backbone.encoding.fit), None
    window, fresh, held = deque[_Sampled](maxlen=size), list[np.ndarray](), Rows()

    def labelled() -> Window:
        rows = labeller.frames.rows(torch.from_numpy(np.stack(fresh)))
        held.update({name: torch.cat([held[name], new])[-size:] if held else new for name, new in rows.items()})
        fresh.clear()
        seeds = window_seeds(labeller.model.seed, 0, np.array([window[0].number]))
        ((_, embedding, _),) = embed_windows(labeller.model, labeller.frames, held, np.arange(size)[None], seeds)
        chances = softmax(labeller.calibrated(labeller.model.logits(embedding).numpy()[0], "the stream"))
        label = card.classes[chances.argmax()] if chances.max() >= settings.min_confidence else UNKNOWN
        first, last, by_class = window[0], window[-1], dict(zip(card.classes, chances.tolist(), strict=True))
        return Window(first.start, last.end, label, float(chances.max()), first.number, last.number + 1, by_class)

    log.info(f"Reading the stream. A window of {size} sampled frames ends at every {stride}.")
    for sampled, picture in _sampled(piped_pictures(stream, settings.video_fps), card, settings):
        if not window and is_deep_grey(picture.frame.format):
            grey_range = recorded_range("The stream", card, settings.view, opened.workspace, None)
        window.append(sampled)
        fresh.append(resize(replace(stretched(picture, grey_range), region=region)))
        if len(fresh) == (stride if held else size):
            yield labelled()
    if len(window) < size:
        raise VideoError(
            f"The stream ended after {len(window)} of the {size} sampled frames of one window. Label a video this "
            "short as a file."
        )
    if fresh:
        yield labelled()


def _sampled(
    timed: Iterator[tuple[int, Picture]], card: Card, settings: PredictSettings
) -> Iterator[tuple[_Sampled, Picture]]:
    """The frames that lie nearest to the ticks of a clock. To know that of a frame takes the next one's time."""
    gridded = follows_grid(card.sampling, settings)
    before, step, ticks = list[int](), 0.0, 0
    for number, (shown, following) in enumerate(itertools.pairwise(itertools.chain(timed, [None]))):
        if shown is None or not (following or before):
            return
        now, picture = shown
        then = following[0] if following else 2 * now - before[0]
        if gridded:
            times = np.array([*before, now, then])
            count = int(on_grid(times, card.sampling.fps, np.array([len(times)]))[-2])
        else:
            step = step or spread_step(then - now, card.sampling.frames, settings.window_seconds or card.clip_seconds)
            # After a gap in the stream, a frame fills one window at most.
            count, ticks = min((due := int((now + then) / 2 / step) + 1) - ticks, card.sampling.frames), due
        yield from [(_Sampled(number, now / 1e6, then / 1e6), picture)] * count
        before = [now]
