"""One thread's decoder: frames of a video in, model-sized squares out."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from tmask_cache.cache.videos import Video
from tmask_cache.errors import VideoError
from tmask_cache.settings import Fit
from tmask_cache.system.fast_path import FastPath
from tmask_cache.video import nvdec
from tmask_cache.video.augment import variant_pixels
from tmask_cache.video.container import changed_meanwhile
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.pixels import Resizer
from tmask_cache.video.timeline import Timeline

Square = tuple[int, Fit]
"""A model's image size, and how a frame is fitted to it."""

_FRAMES_CHECKED = 16
# By compute capability: the A100, H100 and B200 have five to seven decoding engines, and other cards one to three.
_MANY_ENGINES = ((8, 0), (9, 0), (10, 0))
_checks: dict[tuple[str, tuple[Square, ...]], FastPath] = {}


class Decoder:
    """It keeps its last video open, and so reads a long one forwards."""

    def __init__(
        self, squares: Sequence[Square], stopping: threading.Event, threads: int = 1, gpu: int | None = None
    ) -> None:
        self._resizers = [Resizer(*square) for square in squares]
        self._stopping, self._threads, self._gpu = stopping, threads, gpu
        self._open: tuple[int, FrameReader] | None = None

    def fill(self, path: Path, video: Video, keys: np.ndarray, pixels: Sequence[np.ndarray]) -> None:
        """`pixels` has an array [keys, size, size, 3] for each square."""
        if self._open is None or self._open[0] != video.id:
            self.close()
            self._open = video.id, FrameReader(path, Timeline.of(video), self._threads, self._gpu)
        frames = np.unique(keys[:, 2]).tolist()
        for frame, picture in zip(frames, self._open[1].read(frames), strict=True):
            if self._stopping.is_set():
                return
            for place in np.flatnonzero(keys[:, 2] == frame):
                for squares, resizer in zip(pixels, self._resizers, strict=True):
                    squares[place] = variant_pixels(picture, int(keys[place, 1]), resizer)
        if self._open[1].stamp() != video.stamp:
            raise changed_meanwhile(path)

    def close(self) -> None:
        if self._open is not None:
            self._open[1].close()
            self._open = None


class GpuDecoder(Decoder):
    """NVDEC for each kind of stream on which it has given the same pixels as software, and software for the rest."""

    def __init__(self, squares: Sequence[Square], stopping: threading.Event, device: torch.device) -> None:
        super().__init__(squares, stopping)
        self._squares, self._device = tuple(squares), device
        self._hardware = Decoder(squares, stopping, gpu=device.index or 0)
        self._kind: tuple[int, str | None] = -1, None

    def fill(self, path: Path, video: Video, keys: np.ndarray, pixels: Sequence[np.ndarray]) -> None:
        if self._kind[0] != video.id:
            self._kind = video.id, nvdec.stream_kind(path)
        if (kind := self._kind[1]) is None:
            return super().fill(path, video, keys, pixels)
        check = _checks.setdefault((kind, self._squares), FastPath(f"NVDEC for {kind}"))
        if not check.usable(lambda: self._agrees(path, video, keys[:_FRAMES_CHECKED])):
            self._hardware.close()
            return super().fill(path, video, keys, pixels)
        try:
            make_current(self._device)
            self._hardware.fill(path, video, keys, pixels)
        except Exception as error:
            self._hardware.close()
            # If the fault is the file's, this raises too, and NVDEC goes on with the other files.
            super().fill(path, video, keys, pixels)
            if not isinstance(error, nvdec.NeedsSoftware):
                check.step_aside(f"it failed on {path}" if isinstance(error, VideoError) else f"{error!r} on {path}")

    def close(self) -> None:
        super().close()
        self._hardware.close()

    def _agrees(self, path: Path, video: Video, keys: np.ndarray) -> bool:
        # Not stopped with the rest: half-filled arrays would decide for the whole process.
        plain, fast = (Decoder(self._squares, threading.Event(), gpu=gpu) for gpu in (None, self._device.index or 0))
        found = [[np.empty((len(keys), size, size, 3), np.uint8) for size, _ in self._squares] for _ in range(2)]
        make_current(self._device)
        for decoder, pixels in zip((plain, fast), found, strict=True):
            try:
                decoder.fill(path, video, keys, pixels)
            finally:
                decoder.close()
        return all(map(np.array_equal, *found))


def gpu_decoders(device: torch.device) -> int:
    """How many threads should feed NVDEC. A session uses one engine."""
    if device.type != "cuda" or os.environ.get("TMASK_NVDEC") == "0":
        return 0
    return 7 if torch.cuda.get_device_capability(device) in _MANY_ENGINES else 3


def make_current(device: torch.device) -> None:
    """Give this thread the device's CUDA context. The runtime binds it at the first call that needs one."""
    torch.cuda.set_device(device)
    torch.cuda.current_stream(device).query()
