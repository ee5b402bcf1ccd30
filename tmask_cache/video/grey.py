"""Grey frames of over 8 bits. A thermal or depth camera uses a small part of the range, which is stretched."""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace

import av
import numpy as np
from PIL import Image, ImageFilter

from tmask_cache.cache.videos import GreyRange
from tmask_cache.video.pixels import Picture

_TAIL_PERCENT = 0.5
_ODD_FRAMES_PERCENT = 10
# Leaves room for other clips, and keeps the nearest depth apart from the black of "no reading".
_MARGIN = 0.1
# A narrower range would hold little but the sensor's noise.
_NARROWEST = 64
_LONGEST_SIDE_MEASURED = 512
_MEDIAN = ImageFilter.MedianFilter(3)


def is_deep_grey(layout: av.VideoFormat | None) -> bool:
    return layout is not None and layout.name.startswith("gray") and 8 < layout.components[0].bits <= 16


def measure_range(pictures: Iterable[Picture]) -> GreyRange | None:
    """The values that most pixels of most frames lie between. None if no pixel has a reading."""
    tails = []
    for frame in (picture.frame for picture in pictures if is_deep_grey(picture.frame.format)):
        step = math.ceil(max(frame.width, frame.height) / _LONGEST_SIDE_MEASURED)
        # The median removes single stuck pixels, however many there are.
        values = np.asarray(Image.fromarray(_values(frame)[::step, ::step].astype(np.int32)).filter(_MEDIAN))
        # The format's least and greatest values mean "no reading" or "saturated".
        readings = values[(values > 0) & (values < 2 ** frame.format.components[0].bits - 1)]
        if len(readings):
            tails.append(np.percentile(readings, [_TAIL_PERCENT, 100 - _TAIL_PERCENT], method="nearest"))
    if not tails:
        return None
    lows, highs = np.transpose(tails)
    low = int(np.percentile(lows, _ODD_FRAMES_PERCENT, method="higher"))
    high = int(np.percentile(highs, 100 - _ODD_FRAMES_PERCENT, method="lower"))
    margin = math.ceil(max(_MARGIN * (high - low), (_NARROWEST - (high - low)) / 2))
    return max(0, low - margin), min(65535, high + margin)


def stretched(picture: Picture, grey_range: GreyRange | None) -> Picture:
    """An 8-bit picture that is black up to the range and white beyond it. Without a range, the format's is used."""
    if grey_range is None or not is_deep_grey(picture.frame.format):
        return picture
    grey = _levels(*grey_range)[_values(picture.frame)]
    return replace(picture, frame=av.VideoFrame.from_ndarray(grey, format="gray"))


@functools.lru_cache(maxsize=32)
def _levels(low: int, high: int) -> np.ndarray:
    return np.interp(np.arange(65536), (low, high), (0, 255)).round().astype(np.uint8)


def _values(frame: av.VideoFrame) -> np.ndarray:
    rows = np.frombuffer(bytes(frame.planes[0]), ">u2" if frame.format.is_big_endian else "<u2")
    return rows.reshape(frame.height, -1)[:, : frame.width]
