"""A folder of numbered images, or the pages of TIFF files, as a video."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps, ImageSequence
from PIL.TiffImagePlugin import TiffImageFile

from tmask_cache.errors import VideoError
from tmask_cache.manifest.footage import source_files, stamp_of
from tmask_cache.video.container import MAX_SIDE, changed_meanwhile, check_length, check_size
from tmask_cache.video.pixels import Picture
from tmask_cache.video.seek_index import VERSION_TAG

_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM")
_PAGES_TAG = b"tmask-pages 1\n"
_DESCRIPTION, _SUBFILE_TYPE = 270, 254
_THUMBNAIL_OR_MASK = 0b101


def is_images(path: Path) -> bool:
    return path.suffix.lower() in (".tif", ".tiff") or path.is_dir()


def scan_images(path: Path) -> tuple[np.ndarray, bool]:
    """From the headers: each frame's page in its file, and whether any frame is grey of over 8 bits."""
    files, deep = source_files(path), False
    pages: list[int] = []
    check_length(path, len(files))
    for file in files:
        with _opened(file) as image:
            deep |= image.mode.startswith("I")
            pages += _tiff_pages(file, image) if isinstance(image, TiffImageFile) else [0]
        check_length(path, len(pages))
    return np.array(pages), deep


def _tiff_pages(file: Path, image: TiffImageFile) -> list[int]:
    description, pages = str(image.tag_v2.get(_DESCRIPTION)), []
    for page, _ in enumerate(ImageSequence.Iterator(image)):
        if not (page and image.tag_v2.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK):
            check_size(file, *image.size)
            pages.append(page)
    # Of a page whose header is cut, Pillow only warns, and keeps the link that led to it.
    if image.tag_v2.next:
        raise ValueError("it ends inside a page's header")
    # ImageJ gives a stack of over 4 GB one page, and its length in the description.
    listed = [line.removeprefix("images=") for line in description.splitlines() if line.startswith("images=")]
    if description.startswith("ImageJ=") and listed and int(listed[0]) > len(pages):
        raise VideoError(
            f"{file} describes {listed[0]} images and has {len(pages):,} pages. Save it as an image sequence."
        )
    return pages


def pages_to_bytes(pages: np.ndarray) -> bytes:
    return _PAGES_TAG + zlib.compress(pages.astype("<i4").tobytes()) if pages.any() else VERSION_TAG


class Images:
    """The frames that a scan found. `seek` is from `pages_to_bytes`."""

    def __init__(self, path: Path, seek: bytes, length: int) -> None:
        self._files = source_files(path)
        self._stats = [file.stat() for file in self._files]
        self.stamp = stamp_of(self._stats)[1]
        """It holds for all that `read` gives. To stamp a long folder anew after each read takes quadratic time."""
        self._pages = np.zeros(length, np.int32)
        if seek.startswith(_PAGES_TAG):
            self._pages = np.frombuffer(zlib.decompress(seek.removeprefix(_PAGES_TAG)), "<i4")
        self._file_of_frame = np.cumsum(self._pages == 0) - 1

    @property
    def as_scanned(self) -> bool:
        return bool(self._file_of_frame[-1] + 1 == len(self._files))

    def read(self, frames: Sequence[int]) -> Iterator[Picture]:
        for place, of_file in groupby(frames, self._file_of_frame.__getitem__):
            with _opened(self._files[place]) as image:
                for frame in of_file:
                    image.seek(int(self._pages[frame]))
                    picture = _picture(self._files[place], image)
                    if stamp_of([self._files[place].stat()]) != stamp_of([self._stats[place]]):
                        raise changed_meanwhile(self._files[place])
                    yield picture


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file, formats=_FORMATS) as image:
            check_size(file, *image.size)
            yield image
    except Image.DecompressionBombError:
        raise VideoError(f"{file} is too large; the limit is {MAX_SIDE} a side. Scale it down.") from None
    except (OSError, SyntaxError, ValueError, EOFError, TypeError) as error:
        raise VideoError(f"{file} cannot be read as an image ({error}). Copy or download it again.") from None


def _picture(file: Path, image: Image.Image) -> Picture:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "L":
        return Picture(av.VideoFrame.from_ndarray(np.asarray(image), format="gray"))
    if image.mode != "F" and not image.mode.startswith("I"):
        return Picture(av.VideoFrame.from_ndarray(np.asarray(image.convert("RGB")), format="rgb24"))
    # Pillow's conversion would clip these at 255.
    grey = np.asarray(image)
    if image.mode == "F" or grey.min() < 0 or grey.max() > 65535:
        raise VideoError(f"{file} has floating-point or 32-bit pixels. Expected 8 or 16 bits. Convert it.")
    return Picture(av.VideoFrame.from_ndarray(grey.astype(np.uint16), format="gray16le"))
