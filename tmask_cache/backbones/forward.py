"""A backbone's pass on a device, in the quickest form that agrees with its library's."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from tmask_cache.backbones.backbone import Backbone
from tmask_cache.backbones.fused import Fused, compiled_step
from tmask_cache.backbones.precision import LowPrecision
from tmask_cache.system.fast_path import FastPath
from tmask_cache.system.hardware import out_of_memory

_TOLERANCE = {torch.float32: 0.001, torch.float16: 0.02, torch.bfloat16: 0.1}
_COMPILED_ON = {"cuda"}


class Forward:
    def __init__(
        self, backbone: Backbone, blocks: Sequence[int], image_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        backbone.model.to(device)
        self._backbone, self._blocks, self._image_size, self._dtype = backbone, blocks, image_size, dtype
        self._precision = contextlib.nullcontext() if dtype == torch.float32 else LowPrecision(dtype, device)
        self._fusing, self._compiling = FastPath("The fused backbone"), FastPath("Compiled code for the backbone")
        # In float32 the products take nearly all the time, and compiling them gains nothing.
        self._compile = device.type in _COMPILED_ON and dtype != torch.float32
        # Threads that share a product wait for each other after every step, and for longer while one decodes video.
        halved = device.type == "cpu" and backbone.standard is not None and torch.get_num_threads() % 2 == 0
        self.lanes = 2 if halved else 1
        """A batch is split into this many parts, which run side by side."""

    @torch.no_grad()
    def __call__(self, images: Tensor) -> list[Tensor]:
        """Normalised images to each block's float32 tokens, as `Backbone.run` describes them."""
        if not (self._backbone.standard and self._fusing.usable(lambda: self._fused_agrees(images[:1]))):
            with self._precision:
                return self._library(images)
        if self._compile and self._compiling.usable(lambda: self._compiled_agrees(images)):
            try:
                return self._fused.run(images, compiled_step())
            except Exception as error:  # A batch of another size is compiled anew.
                if out_of_memory(error):
                    raise
                self._compiling.step_aside(type(error).__name__)
        if self.lanes == 1:
            return self._fused.run(images)
        parts = self._pool.map(self._fused.run, images.chunk(self.lanes))
        return [torch.cat(tokens) for tokens in zip(*parts, strict=True)]

    @functools.cached_property
    def _pool(self) -> ThreadPoolExecutor:
        """A thread for each lane, with its share of PyTorch's threads."""
        threads, started = torch.get_num_threads(), threading.Barrier(self.lanes)

        def take_share(lane: int) -> None:
            started.wait(timeout=60)
            torch.get_num_threads()  # A thread's first call resets its count, which must not come later.
            torch.set_num_threads(max(1, threads // self.lanes))

        pool = ThreadPoolExecutor(self.lanes)
        list(pool.map(take_share, range(self.lanes)))
        torch.set_num_threads(threads)  # The last count that was set is also every new thread's.
        return pool

    @functools.cached_property
    def _fused(self) -> Fused:
        return Fused(self._backbone, self._blocks, self._image_size, self._dtype)

    def _library(self, images: Tensor) -> list[Tensor]:
        with _exact_convolutions():
            return self._backbone.run(images, self._blocks)

    def _fused_agrees(self, images: Tensor) -> bool:
        return self._close(self._fused.run(images), self._library(images))

    def _compiled_agrees(self, images: Tensor) -> bool:
        return self._close(self._fused.run(images, compiled_step()), self._fused.run(images))

    def _close(self, found: list[Tensor], expected: list[Tensor]) -> bool:
        pairs = zip(found, expected, strict=True)
        return all((ours - plain).norm() <= _TOLERANCE[self._dtype] * plain.norm() for ours, plain in pairs)


@contextlib.contextmanager
def _exact_convolutions() -> Iterator[None]:
    """TF32 has too few digits for pixels. `cudnn.flags` raises once a caller has used this newer setting."""
    settings = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "ieee"
    try:
        yield
    finally:
        settings.fp32_precision = before
