"""From windows of a pixel cache to clips on the device, where their crops and brightness are drawn."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.settings import PIXELS
from tmask_cache.data.batches import FETCHES_AHEAD, ClipSource
from tmask_cache.data.clip_set import ClipSet
from tmask_cache.data.store import RowStore
from tmask_cache.data.windows import Batch, Windows
from tmask_cache.settings import BRIGHTNESS, SMALLEST_CROP, TEST_WINDOWS
from tmask_cache.system.hardware import usable_from_threads
from tmask_cache.system.memory import Budget
from tmask_cache.system.prefetch import prefetched


@dataclass(frozen=True)
class Augmentation:
    crop: float = SMALLEST_CROP
    """The smallest side of a crop, as a share of the frame's."""
    brightness: float = BRIGHTNESS
    flip: bool = False

    @classmethod
    def of(cls, network: Mapping[str, Any], flip: bool) -> Self:
        """As a run records it."""
        return cls(network["crop"], network["brightness"], flip)

    @property
    def idle(self) -> bool:
        return self.crop == 1 and not self.brightness and not self.flip

    def apply(self, clip: Tensor, seed: int) -> Tensor:
        """One draw for all of uint8 [frames, size, size, 3]. The result has the same shape and range."""
        size = clip.shape[1]
        share, top, left, gain, mirror = np.random.default_rng(seed).random(5)
        side = max(1, round(size * (1 - share * (1 - self.crop))))
        top, left = (int(place * (size - side + 1)) for place in (top, left))
        crop = clip[:, top : top + side, left : left + side]
        lit = crop.float().mul_(1 + self.brightness * (2 * gain - 1)).clamp_(max=255).round_()
        # Only a CPU resizes bytes, several times faster than floats. It casts to bytes sooner by way of int16.
        images = (lit.short().byte() if lit.is_cpu else lit).permute(0, 3, 1, 2)
        resized = F.interpolate(images, (size, size), mode="bilinear").permute(0, 2, 3, 1)
        resized = resized if resized.is_cpu else resized.round_()
        return resized.flip(2) if self.flip and mirror < 0.5 else resized


class PixelBatches(ClipSource):
    """uint8 [clips, frames, size, size, 3]. Variant 0 is the plain video, and any other is drawn when it is loaded."""

    def __init__(
        self,
        cache: TokenCache,
        clips: ClipSet,
        augmentation: Augmentation,
        device: torch.device,
        budget: Budget | None = None,
        test_windows: int = TEST_WINDOWS,
    ) -> None:
        super().__init__(clips, device, test_windows)
        self._augmentation, self._store = augmentation, RowStore(cache, [PIXELS], self._rows, device, budget)
        self.place = self._store.place

    def epoch(self, seed: int, epoch: int) -> Windows:
        windows = super().epoch(seed, epoch)
        return replace(windows, starts=windows.starts + len(self._rows))

    def scored(self, seed: int, middle_only: bool, variant: int) -> tuple[Windows, np.ndarray]:
        """The seeds of a variant's windows differ from those of any other variant."""
        return super().scored(seed + 0x10001 * variant, middle_only, variant)

    def load(self, requests: Sequence[Windows]) -> Generator[Batch, None, None]:
        def fetch(windows: Windows) -> Tensor:
            return self._store.fetch(self._rows[windows.starts[:, None] % len(self._rows) + self._offsets])[PIXELS]

        threads = FETCHES_AHEAD if usable_from_threads(self._device) and not self._store.on_device else 0
        with closing(prefetched(fetch, requests, threads)) as fetched:
            for windows, pixels in fetched:
                # Each crop has a size of its own, and on a CPU a clip stays in the cache between the passes over it.
                for clip in np.flatnonzero(windows.starts >= len(self._rows)):
                    pixels[clip] = self._augmentation.apply(pixels[clip], int(windows.seeds[clip]))
                yield Batch(windows.seeds, pixels)
