"""Decoding on many threads: pieces of keys in, model-sized pixels out."""

import functools
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.settings import PIXELS, Encoding
from tmask_cache.cache.videos import Video
from tmask_cache.errors import VideoError
from tmask_cache.extract.decoder import Decoder, GpuDecoder, gpu_decoders
from tmask_cache.extract.pixel_cache import StoredPixels
from tmask_cache.system.hardware import host_buffer, upload, usable_from_threads
from tmask_cache.system.prefetch import prefetched
from tmask_cache.system.resources import cores, free_memory
from tmask_cache.video.decode import starting_frames
from tmask_cache.video.timeline import Timeline

Sources = Mapping[int, tuple[Path, Video]]
"""By video id."""

# A thread is given about this many frames of a video at once, or more where key frames are further apart.
_PART_FRAMES = 32
_MOST_BYTES_AHEAD = 2 * 2**30
# FFmpeg gains nothing from more on one stream.
_MOST_FRAME_THREADS = 16
# A backbone on the CPU needs the cores far more than decoding does; a GPU waits for decoding.
_CORES_PER_DECODER_ON_CPU = 8


@dataclass(frozen=True)
class Decoded:
    keys: np.ndarray
    squares: list[Tensor]
    """uint8 [keys, size, size, 3] for each encoding: on the device if threads may use it, else on the host."""
    failures: dict[int, str]
    """The cause, by video id. The frames of these videos are not among `keys`."""

    @property
    def pixels(self) -> Tensor:
        return self.squares[0]


class Feed:
    """Each frame is decoded once, and scaled for every encoding, unless `pixel_caches` hold it for all of them."""

    def __init__(
        self,
        sources: Sources,
        encodings: Encoding | Sequence[Encoding],
        device: torch.device,
        pixel_caches: Sequence[Path] = (),
    ) -> None:
        self._sources, self._device, self._stored = sources, device, StoredPixels(pixel_caches)
        listed = [encodings] if isinstance(encodings, Encoding) else encodings
        self._asked = [(encoding.image_size, encoding.fit) for encoding in listed]
        self._squares = list(dict.fromkeys(self._asked))
        self._decoders: dict[int, Decoder] = {}
        self._starts = functools.lru_cache(maxsize=8)(self._starting_frames)
        self.stopping = threading.Event()

        shares_cores = device.type == "cpu" and any(encoding.backbone != PIXELS for encoding in listed)
        usable = max(1, cores() // _CORES_PER_DECODER_ON_CPU) if shares_cores else cores()
        # Decoding starts only at a key frame. Where those are fewer than the cores, FFmpeg's threads take the rest.
        stretches = len(sources) if len(sources) >= usable else sum(len(self._starts(video)) for video in sources)
        self._software = max(1, min(usable, stretches))
        self._frame_threads = min(_MOST_FRAME_THREADS, usable // self._software)
        self._hardware = gpu_decoders(device) if stretches >= usable else 0

    def decode(self, keys: np.ndarray) -> Decoded:
        """On the calling thread, which may be any."""
        return self._begin(keys, map)()

    def pieces_ahead(self, frames: int, memory_gb: float | None = None) -> int:
        """How many pieces of this many frames keep every decoder busy, as far as memory allows."""
        piece_bytes = frames * sum(3 * size**2 for size, _ in self._squares)
        affordable = min(_MOST_BYTES_AHEAD, free_memory(memory_gb) // 4) // piece_bytes
        return max(1, min((self._software + self._hardware) // 2 + 1, affordable))

    def ahead(self, pieces: Iterable[np.ndarray], count: int) -> Generator[Decoded, None, None]:
        """Each piece in order, while all decoders work on the `count` that follow. Close it to stop them."""
        self.stopping.clear()
        pool = ThreadPoolExecutor(self._software + self._hardware, initializer=self._decoder_for_pool())
        begun = prefetched(lambda keys: self._begin(keys, pool.map), pieces, count)
        try:
            for _, finish in begun:
                yield finish()
        finally:
            self.stopping.set()
            begun.close()
            pool.shutdown(cancel_futures=True)
            self.close()

    def close(self) -> None:
        while self._decoders:
            self._decoders.popitem()[1].close()

    def _decoder_for_pool(self) -> Callable[[], None]:
        """A pool starts a thread only when the others are busy, so NVDEC joins once the cores are taken."""
        numbers = itertools.count()

        def add() -> None:
            self._decoders[threading.get_ident()] = (
                Decoder(self._squares, self.stopping, self._frame_threads)
                if next(numbers) < self._software
                else GpuDecoder(self._squares, self.stopping, self._device)
            )

        return add

    def _begin(self, keys: np.ndarray, run: Callable[..., Iterable[str | None]]) -> Callable[[], Decoded]:
        """`run` is a `map`. The returned function waits for it."""
        buffers = [host_buffer((len(keys), size, size, 3), torch.uint8, self._device) for size, _ in self._squares]
        arrays, parts = [buffer.numpy() for buffer in buffers], self._parts(keys)
        causes = run(lambda part: self._fill(keys[part], [array[part] for array in arrays]), parts)

        def finish() -> Decoded:
            failures = {int(keys[part.start, 0]): cause for part, cause in zip(parts, causes, strict=True) if cause}
            if self.stopping.is_set():
                raise InterruptedError
            good = ~np.isin(keys[:, 0], list(failures))
            squares = [buffer[torch.from_numpy(good)] for buffer in buffers] if failures else buffers
            if usable_from_threads(self._device):
                squares = [upload(pixels, self._device) for pixels in squares]
            return Decoded(keys[good], [squares[self._squares.index(square)] for square in self._asked], failures)

        return finish

    def _parts(self, keys: np.ndarray) -> list[slice]:
        """Cut between videos and at key frames, where a decoder starts without repeating another's work."""
        edges = [*np.flatnonzero(np.diff(keys[:, 0], prepend=-1)).tolist(), len(keys)]
        for start, end in list(itertools.pairwise(edges)):
            if self._software + self._hardware > 1 and end - start >= 2 * _PART_FRAMES:
                stretch = np.searchsorted(self._starts(int(keys[start, 0])), keys[start:end, 2], "right")
                cuts = np.flatnonzero(np.diff(stretch, prepend=-1))
                edges += (start + cuts[np.diff(cuts // _PART_FRAMES, prepend=0) > 0]).tolist()
        return [slice(*pair) for pair in itertools.pairwise(sorted(edges))]

    def _starting_frames(self, video: int) -> np.ndarray:
        return starting_frames(Timeline.of(self._sources[video][1]))

    def _fill(self, keys: np.ndarray, pixels: list[np.ndarray]) -> str | None:
        """The cause, if the video fails."""
        stored = [self._stored.fill(keys, *square, out) for square, out in zip(self._squares, pixels, strict=True)]
        lacking = np.any(stored, axis=0)
        if lacking.all():
            return self._decode(keys, pixels)
        rest = [out[lacking] for out in pixels]
        cause = self._decode(keys[lacking], rest) if lacking.any() else None
        for out, decoded in zip(pixels, rest, strict=True):
            out[lacking] = decoded
        return cause

    def _decode(self, keys: np.ndarray, pixels: list[np.ndarray]) -> str | None:
        path, video = self._sources[int(keys[0, 0])]
        if (thread := threading.get_ident()) not in self._decoders:
            self._decoders[thread] = Decoder(self._squares, self.stopping)
        try:
            if not path.exists():
                raise VideoError(f"{path} is missing.")
            self._decoders[thread].fill(path, video, keys, pixels)
        except VideoError as error:
            self._decoders[thread].close()
            return str(error)
        return None
