"""From a decoded frame to the RGB square that a model sees."""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, cast

import av
import numpy as np
from av.sidedata.sidedata import Type
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from tmask_cache.cache.regions import WHOLE, Region
from tmask_cache.errors import VideoError
from tmask_cache.settings import Fit

PREPROCESSING_VERSION = 1
"""Part of a cache's identity: raise it with any change to the pixels that come out of here."""

Box = tuple[float, float, float, float]
Pixels = NDArray[np.uint8]

# With SWS_ACCURATE_RND, which PyAV 17 does not name. Without it a large reduction darkens the frame.
_BICUBIC = int(Interpolation.BICUBIC) | 0x40000
# Scaling a whole frame to keep a sliver of it is wasteful past this many times the output's area.
_MAX_WASTE = 32


class Orientation(NamedTuple):
    """The steps from stored to displayed, in this order."""

    transpose: bool = False
    flip_left_right: bool = False
    flip_top_bottom: bool = False


@dataclass(frozen=True)
class Picture:
    """A decoded frame, and how to display it."""

    frame: av.VideoFrame
    pixel_aspect: float = 1.0
    orientation: Orientation = Orientation()  # noqa: RUF009
    region: Region | None = None
    """The part of it that a model sees."""

    @property
    def size(self) -> tuple[int, int]:
        """Width and height as displayed, in square pixels."""
        width, height = max(1, round(self.frame.width * self.pixel_aspect)), self.frame.height
        return (height, width) if self.orientation.transpose else (width, height)

    @property
    def kept(self) -> tuple[int, int, int, int]:
        """Left, top, right and bottom of the region, in displayed pixels. It holds at least one."""
        (x, y, w, h), (width, height) = self.region or WHOLE, self.size
        left, top = min(round(x * width), width - 1), min(round(y * height), height - 1)
        right, bottom = min(round((x + w) * width), width), min(round((y + h) * height), height)
        return left, top, max(right, left + 1), max(bottom, top + 1)


def orientation(path: Path, frame: av.VideoFrame) -> Orientation:
    """From the frame's display matrix, which sends stored (x, y) to displayed (ax + cy, bx + dy)."""
    matrix = frame.side_data.get(Type.DISPLAYMATRIX)
    if matrix is None:
        return Orientation()
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if 1 < math.degrees(math.atan2(b, a)) % 90 < 89:
        raise VideoError(
            f"{path} is tagged as rotated by {frame.rotation} degrees. Expected a multiple of 90. "
            "Re-encode it with ffmpeg, which applies the rotation."
        )
    return Orientation(True, c < 0, b < 0) if abs(b) > abs(a) else Orientation(False, a < 0, d < 0)


def fitted_box(width: int, height: int, fit: Fit) -> Box:
    """Left, top, right and bottom of the model's square, in the pixels of a displayed frame; beyond it for pad."""
    if fit == "squash":
        return (0.0, 0.0, float(width), float(height))
    side = min(width, height) if fit == "crop" else max(width, height)
    return ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)


def discarded_share(width: int, height: int) -> float:
    """How much of a displayed frame `crop` leaves out."""
    return 1 - min(width, height) / max(width, height)


def upright(picture: Picture) -> Pixels:
    """The whole frame as displayed, RGB `[height, width, 3]`."""
    return np.ascontiguousarray(_Scaler()(picture, *picture.size))


class _Scaler:
    def __init__(self) -> None:
        self._scale = VideoReformatter()
        self._pack = VideoReformatter()

    def __call__(self, picture: Picture, width: int, height: int) -> Pixels:
        """The displayed frame at this size. Turning comes after scaling, where there are fewest pixels."""
        frame, turn = picture.frame, picture.orientation
        if turn.transpose:
            width, height = height, width
        try:
            # With nothing to scale, this is exactly PyAV's plain conversion.
            if (width, height) != (frame.width, frame.height):
                # Planar RGB gives the same values as packed RGB in half the time: only it has vectorised output code.
                frame = self._scale.reformat(
                    frame, width, height, "gbrp", interpolation=_BICUBIC, src_color_range=frame.color_range, threads=1
                )
            frame = self._pack.reformat(frame, format="rgb24", src_color_range=frame.color_range, threads=1)
        except av.FFmpegError as error:
            raise VideoError(
                f"Frames of {frame.width}x{frame.height} {frame.format.name} with colour matrix {frame.colorspace} "
                f"cannot be converted to {width}x{height} RGB ({error.strerror}). Re-encode the video as BT.709."
            ) from None
        pixels = cast(Pixels, frame.to_ndarray())
        if turn.transpose:
            pixels = pixels.transpose(1, 0, 2)
        return pixels[:: -1 if turn.flip_top_bottom else 1, :: -1 if turn.flip_left_right else 1]


class Resizer:
    """Makes `[size, size, 3]` RGB squares. Use one per thread."""

    def __init__(self, size: int, fit: Fit) -> None:
        self.size = size
        self.fit = fit
        # A scaler computes its filters anew whenever the sizes change, so each pair of sizes keeps its own.
        self._scaler = lru_cache(maxsize=32)(lambda *sizes: _Scaler())

    def __call__(self, picture: Picture, window: Box | None = None) -> Pixels:
        """`window` is the left, top, right and bottom of the part to zoom into, as fractions of the fitted square."""
        if picture.region:
            whole = self._scaler(picture.frame.width, picture.frame.height, *picture.size)(picture, *picture.size)
            picture = _part(whole, *picture.kept)
        left, top, right, bottom = fitted_box(*picture.size, self.fit)
        if window is not None:
            if not (0 <= window[0] < window[2] <= 1 and 0 <= window[1] < window[3] <= 1):
                raise ValueError(f"The window {window} is not a box inside (0, 0, 1, 1).")
            left, right = (left + (right - left) * fraction for fraction in window[::2])
            top, bottom = (top + (bottom - top) * fraction for fraction in window[1::2])
        return self._render(picture, (left, top, right, bottom))

    def _render(self, picture: Picture, box: Box) -> Pixels:
        left, top, right, bottom = box
        width, x = self._placement(picture.size[0], left, right)
        height, y = self._placement(picture.size[1], top, bottom)
        if width * height > max(_MAX_WASTE * self.size**2, picture.frame.width * picture.frame.height):
            picture, (left, top, right, bottom) = _cut_out(picture, box)
            width, x = self._placement(picture.size[0], left, right)
            height, y = self._placement(picture.size[1], top, bottom)
        scaler = self._scaler(picture.frame.width, picture.frame.height, width, height)
        scaled = scaler(picture, width, height)
        part = scaled[max(y, 0) : max(y + self.size, 0), max(x, 0) : max(x + self.size, 0)]
        square = np.zeros((self.size, self.size, 3), np.uint8)
        square[max(-y, 0) :, max(-x, 0) :][: part.shape[0], : part.shape[1]] = part
        return square

    def _placement(self, length: int, start: float, end: float) -> tuple[int, int]:
        """On one axis: the frame's length once the box is `size` long, and where the box then starts."""
        scaled = max(1, round(length * self.size / (end - start)))
        # Placed by its centre, so that an odd margin always leaves its extra pixel at the right or the bottom.
        offset = math.floor((start + end) / 2 / length * scaled - self.size / 2 + 0.499)
        if start >= 0 and end <= length:
            offset = min(max(offset, 0), scaled - self.size)
        return scaled, offset


def _cut_out(picture: Picture, box: Box) -> tuple[Picture, Box]:
    """The pixels under the box, and the box's place in them."""
    width, height = picture.size
    left, top, right, bottom = box
    x, y = min(max(math.floor(left), 0), width - 1), min(max(math.floor(top), 0), height - 1)
    part = _part(upright(picture), x, y, max(math.ceil(right), x + 1), max(math.ceil(bottom), y + 1))
    return part, (left - x, top - y, right - x, bottom - y)


def _part(pixels: Pixels, left: int, top: int, right: int, bottom: int) -> Picture:
    return Picture(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels[top:bottom, left:right]), format="rgb24"))
