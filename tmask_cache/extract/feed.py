"""Decoding threads: claimed frames in, model-sized pixels out."""

import itertools
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.settings import Encoding
from tmask_cache.cache.videos import Video
from tmask_cache.errors import VideoError
from tmask_cache.extract.sources import stamp
from tmask_cache.system.hardware import host_buffer, upload
from tmask_cache.video.augment import variant_pixels
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.pixels import Resizer
from tmask_cache.video.timeline import Timeline

Sources = Mapping[int, tuple[Path, Video]]
"""By video id."""


@dataclass(frozen=True)
class Decoded:
    keys: np.ndarray
    pixels: Tensor
    """On the host, unless the device is CUDA: no other takes copies from several threads."""
    failures: dict[int, str]
    """The cause, by video id. The frames of these videos are not among `keys`."""


class Feed:
    """Any thread may call `decode`. Each keeps its last video open, and so reads a long one forwards."""

    def __init__(self, sources: Sources, encoding: Encoding, device: torch.device) -> None:
        self._sources, self._encoding, self._device = sources, encoding, device
        self._resizers: dict[int, Resizer] = {}
        self._readers: dict[int, tuple[int, FrameReader]] = {}
        self.stopping = threading.Event()

    def decode(self, keys: np.ndarray) -> Decoded:
        size = self._encoding.image_size
        pixels = host_buffer((len(keys), size, size, 3), torch.uint8, self._device)
        failures: dict[int, str] = {}
        edges = [*np.flatnonzero(np.diff(keys[:, 0], prepend=-1)), len(keys)]
        for start, end in itertools.pairwise(edges):
            try:
                self._fill(keys[start:end], pixels.numpy()[start:end])
            except VideoError as error:
                failures[int(keys[start, 0])] = str(error)
                self._close(threading.get_ident())
        if failures:
            good = ~np.isin(keys[:, 0], list(failures))
            keys, pixels = keys[good], pixels[torch.from_numpy(good)]
        return Decoded(keys, upload(pixels, self._device) if self._device.type == "cuda" else pixels, failures)

    def close(self) -> None:
        for thread in list(self._readers):
            self._close(thread)

    def _fill(self, keys: np.ndarray, pixels: np.ndarray) -> None:
        thread = threading.get_ident()
        path, video = self._sources[int(keys[0, 0])]
        if not path.exists():
            raise VideoError(f"{path} is missing.")
        if thread not in self._resizers:
            self._resizers[thread] = Resizer(self._encoding.image_size, self._encoding.fit)
        if self._readers.get(thread, (None,))[0] != video.id:
            self._close(thread)
            self._readers[thread] = video.id, FrameReader(path, Timeline(video.microseconds, video.seek))
        frames = np.unique(keys[:, 2]).tolist()
        for frame, picture in zip(frames, self._readers[thread][1].read(frames), strict=True):
            if self.stopping.is_set():
                raise InterruptedError
            for place in np.flatnonzero(keys[:, 2] == frame):
                pixels[place] = variant_pixels(picture, int(keys[place, 1]), self._resizers[thread])
        if not path.exists() or stamp(path)[1] != video.stamp:
            raise VideoError(f"{path} changed while it was being read. Run `tmask-cache extract` again.")

    def _close(self, thread: int) -> None:
        if thread in self._readers:
            self._readers.pop(thread)[1].close()
