"""What a scan learns about a video file and a reader checks against, and its form as bytes."""

import io
import zlib
from dataclasses import dataclass, fields

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

VERSION_TAG = b"tmask-seek 1\n"

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class SeekIndex:
    positions: Integers
    """Per packet: its offset in the file, or -1."""
    sizes: Integers
    """Per packet: its bytes."""
    skippable: Integers
    """Per packet: 1 if no other frame needs it."""
    order: Integers
    """Per frame: the packet it comes from, or -1."""
    checksums: Integers
    """Per frame, if the scan decoded them; otherwise empty."""
    entries: Integers
    """The frames at which decoding can start, ascending."""
    entry_stamps: Integers
    """Per entry: the timestamp to ask the container for."""
    first_key: Integers
    """One value: the first key packet. A recording that starts before it has packets that cannot be decoded."""
    display: Integers
    """Pixel aspect as numerator and denominator; then transpose, flip left-right and flip top-bottom."""

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        for field in fields(self):
            # Differences compress far better than offsets and frame numbers do.
            np.save(buffer, np.diff(getattr(self, field.name), prepend=0).astype("<i8"), allow_pickle=False)
        return VERSION_TAG + zlib.compress(buffer.getvalue(), 3)

    @classmethod
    def from_bytes(cls, data: bytes) -> "SeekIndex":
        """Raises ValueError for another version's bytes, or damaged ones."""
        if not data.startswith(VERSION_TAG):
            raise ValueError("it is not of this version")
        try:
            buffer = io.BytesIO(zlib.decompress(data[len(VERSION_TAG) :]))
        except zlib.error as error:
            raise ValueError("it is damaged") from error
        return cls(*(np.cumsum(np.load(buffer, allow_pickle=False)) for _ in fields(cls)))


def position(packet: av.Packet) -> int:
    return -1 if packet.pos is None else packet.pos


def checksum(frame: av.VideoFrame, scaler: VideoReformatter) -> int:
    """Of a 64x64 grid of the frame's pixels: cheap at any frame size and in any pixel format."""
    grid = scaler.reformat(frame, 64, 64, "gray", interpolation="POINT", threads=1)
    return zlib.crc32(grid.to_ndarray().tobytes())
