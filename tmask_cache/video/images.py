"""A folder of numbered images as a video."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from tmask_cache.errors import VideoError, some
from tmask_cache.manifest.videos import IMAGE_SUFFIXES
from tmask_cache.video.container import MAX_SIDE, check_length, check_size
from tmask_cache.video.pixels import Picture

_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM")


def image_files(folder: Path) -> list[Path]:
    """In order of their numbers. A stray image would shift every frame after it, so one is refused."""
    files = [file for file in folder.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES and file.name[0] != "."]
    if not files:
        raise VideoError(f"{folder} holds no images. Expected numbered files ending in {', '.join(IMAGE_SUFFIXES)}.")
    check_length(folder, len(files))
    named = sorted((_name_parts(file), file) for file in files)
    series = {parts[0]: file.name for parts, file in reversed(named)}
    if len(series) > 1:
        raise VideoError(
            f"{folder} holds more than one series of images: {some(sorted(series.values()))}. Expected names that "
            "are alike up to their number. Move the others out."
        )
    for (parts, file), (next_parts, next_file) in pairwise(named):
        if parts == next_parts:
            raise VideoError(f"{folder} has two images for one frame: {file.name} and {next_file.name}. Remove one.")
    return [file for _, file in named]


def _name_parts(file: Path) -> list[str | int]:
    """Text and numbers in turn, so that 2 sorts before 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", file.stem.lower()))]


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            check_size(file, *image.size)
            yield image
    except Image.DecompressionBombError:
        raise VideoError(f"{file} is too large; the limit is {MAX_SIDE} a side. Scale it down.") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise VideoError(f"{file} cannot be read as an image ({error}). Copy or download it again.") from None


def check_image(file: Path) -> None:
    """Reads the header only."""
    with _opened(file):
        pass


def read_image(file: Path) -> Picture:
    with _opened(file) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "L":
            return Picture(av.VideoFrame.from_ndarray(np.asarray(image), format="gray"))
        if image.mode != "F" and not image.mode.startswith("I"):
            return Picture(av.VideoFrame.from_ndarray(np.asarray(image.convert("RGB")), format="rgb24"))
        # Pillow's own conversion would clip these at 255.
        grey = np.asarray(image)
        if image.mode == "F" or grey.min() < 0 or grey.max() > 65535:
            raise VideoError(f"{file} has floating-point or 32-bit pixels. Expected 8 or 16 bits. Convert it.")
        return Picture(av.VideoFrame.from_ndarray(grey.astype(np.uint16), format="gray16le"))
