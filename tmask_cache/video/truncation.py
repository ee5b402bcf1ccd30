"""Notice a file that was cut short or has a hole. FFmpeg plays what is there and reports an ordinary end.

The evidence is the byte lengths in the container's own structure, never its frame count or duration, which are
often wrong in whole files.
"""

import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from tmask_cache.errors import VideoError
from tmask_cache.video.container import damaged

_EBML, _SEGMENT, _CLUSTER = 0x1A45DFA3, 0x18538067, 0x1F43B675
_TS_SYNC = 0x47


def truncated(path: Path, cause: str) -> VideoError:
    return VideoError(f"{path} is truncated: {cause}. Copy or download it again.")


def check_whole(path: Path) -> None:
    """Raise if an MP4, MOV, AVI, MKV or WebM file ends before its structure does."""
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(8)
        if head[4:8] in (b"ftyp", b"moov", b"mdat", b"wide", b"free"):
            end = _mp4_end(file, size)
        elif head[:4] == b"RIFF":
            end = _avi_end(file, size)
        elif int.from_bytes(head[:4]) == _EBML:
            end = _matroska_end(path, file, size)
        else:
            end = size
    if end > size:
        raise truncated(path, f"it has {size:,} bytes and its structure needs at least {end:,}")


def _mp4_end(file: BinaryIO, size: int) -> int:
    at = 0
    while at + 16 <= size:
        file.seek(at)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
        length = long_length if length == 1 else length
        # Length 0 means "to the end". Cameras append data of their own, which is not a box.
        if length < 8 or (at + length > size and kind not in (b"mdat", b"moov", b"moof")):
            break
        at += length
    return at


def _avi_end(file: BinaryIO, size: int) -> int:
    at = 0
    while at + 8 <= size:
        file.seek(at)
        kind, length = struct.unpack("<4sI", file.read(8))
        # A file written to a pipe has no length.
        if kind != b"RIFF" or length in (0, 0xFFFFFFFF):
            break
        at += 8 + length + length % 2
    # Some writers count the 8-byte header in the length.
    return at if at > size + 9 else size


def _matroska_end(path: Path, file: BinaryIO, size: int) -> int:
    """Walks every block, because FFmpeg steps over a broken one to the next cluster and loses the frames between."""
    at, end = 0, size
    while at < end:
        file.seek(at)
        head = file.read(16).ljust(16, b"\xff")
        id_bytes = 9 - head[0].bit_length()
        length_bytes = 9 - head[id_bytes].bit_length()
        if id_bytes > 4 or length_bytes > 8:
            raise damaged(path, f"its structure breaks at byte {at:,}")
        kind = int.from_bytes(head[:id_bytes])
        unknown = (1 << 7 * length_bytes) - 1
        length = int.from_bytes(head[id_bytes : id_bytes + length_bytes]) & unknown
        at += id_bytes + length_bytes
        if kind in (_SEGMENT, _CLUSTER) and length == unknown:
            continue
        if at + length > size:
            return at + length
        if kind == _SEGMENT:
            end = at + length
        elif kind != _CLUSTER:
            at += length
    return at


def check_transport(path: Path, stream_id: int) -> None:
    """Raise if an MPEG-TS file ends inside a packet, or the counters of a stream's packets show that some are lost."""
    with path.open("rb") as file:
        head = file.read(204 * 8)
        # .m2ts has 4 more bytes a packet and error-corrected captures 16. A capture can start inside a packet.
        layouts = ((stride, start) for stride in (188, 192, 204) for start in range(stride))
        found = next(((stride, start) for stride, start in layouts if set(head[start::stride]) == {_TS_SYNC}), None)
        if found is None:
            raise damaged(path, "it does not start with whole MPEG-TS packets")
        stride, at = found
        file.seek(at)
        previous = np.zeros((0, 6), np.uint8)
        while len(chunk := file.read(stride * 20_000)) > stride - 188:
            if len(chunk) < 188 or stride - 188 < len(chunk) % stride < 188:
                raise truncated(path, "it ends inside a packet")
            data = np.frombuffer(chunk, np.uint8)
            headers = np.lib.stride_tricks.sliding_window_view(data, 188)[::stride, :6]
            sync, high, low, control, _, _ = headers.T
            if (sync != _TS_SYNC).any():
                raise damaged(path, f"its structure breaks at byte {at + stride * (sync != _TS_SYNC).argmax():,}")
            ours = (high & 0x1F == stream_id >> 8) & (low == stream_id & 0xFF) & (control & 0x10 > 0)
            previous = np.concatenate([previous[-1:], headers[ours]])
            if _packets_lost(previous):
                raise damaged(path, "some of its MPEG-TS packets are lost")
            at += len(chunk)


def _packets_lost(headers: NDArray[np.uint8]) -> bool:
    _, starts, _, control, extra_bytes, extra_flags = headers[1:].T
    counted = np.diff(headers[:, 3] & 0x0F) & 0x0F <= 1
    announced = (control & 0x20 > 0) & (extra_bytes > 0) & (extra_flags & 0x80 > 0)
    # Where two files were joined, the count starts again with a new frame.
    joined = (control & 0x0F == 0) & (starts & 0x40 > 0)
    return not (counted | announced | joined).all()
