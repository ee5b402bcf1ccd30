"""Pixel augmentation. A variant's number decides its crop, brightness and mirroring, so a clip's frames agree."""

import functools
from typing import Any

import numpy as np

from tmask_cache import settings
from tmask_cache.video.pixels import Resizer

CROP_SIDE = (settings.SMALLEST_CROP, 1.0)
BRIGHTNESS = (1 - settings.BRIGHTNESS, 1 + settings.BRIGHTNESS)


@functools.lru_cache(maxsize=256)
def _draw(variant: int) -> tuple[tuple[float, float, float, float], np.ndarray]:
    # From the number's own bits, which are a hash: a random generator's stream may change between numpy releases.
    side, left, top, gain = (((variant >> shift) & 0xFFF) / 0xFFF for shift in (2, 14, 26, 38))
    side = CROP_SIDE[0] + side * (CROP_SIDE[1] - CROP_SIDE[0])
    left, top = left * (1 - side), top * (1 - side)
    levels = np.arange(256) * (BRIGHTNESS[0] + gain * (BRIGHTNESS[1] - BRIGHTNESS[0]))
    return (left, top, min(left + side, 1.0), min(top + side, 1.0)), levels.round().clip(0, 255).astype(np.uint8)


def variant_pixels(picture: Any, variant: int, resize: Resizer) -> np.ndarray:
    if variant == 0:
        return resize(picture)
    window, levels = _draw(variant)
    pixels = levels[resize(picture, window)]
    return pixels[:, ::-1] if variant & 1 else pixels
