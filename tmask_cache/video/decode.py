"""Read chosen frames of a video, with the numbers and pixels that a full sequential decode gives them."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, pairwise
from pathlib import Path
from typing import Self

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from tmask_cache.errors import VideoError
from tmask_cache.manifest.footage import stamp
from tmask_cache.video import nvdec
from tmask_cache.video.container import VideoFile, check_size, damaged, reading
from tmask_cache.video.grey import stretched
from tmask_cache.video.images import Images, is_images
from tmask_cache.video.pixels import Orientation, Picture
from tmask_cache.video.seek_index import SeekIndex, checksum, position
from tmask_cache.video.timeline import Timeline

# Fewer packets than this, per decoder thread, are cheaper to decode than emptying and refilling the decoder is.
_MIN_JUMP = 4
# Fewer packets than this are cheaper to read and drop than to seek over.
_MIN_SEEK = 32
# These have no index to seek in, and can be read from any packet's byte.
_BYTE_SEEKING = ("mpegts", "h264", "hevc", "m4v", "mpegvideo")


def starting_frames(timeline: Timeline) -> np.ndarray:
    """The frames that can be decoded without any before them, ascending from 0."""
    try:
        return np.append(0, SeekIndex.from_bytes(timeline.seek).entries)
    except ValueError:  # Images have no index. For a file, `FrameReader` says what is wrong with it.
        return np.arange(len(timeline.microseconds))


class FrameReader:
    """Keeps its place between calls of `read`. Use one per thread, and one `read` at a time.

    With `gpu`, that GPU's NVDEC decodes.
    """

    def __init__(self, path: Path, timeline: Timeline, threads: int = 1, gpu: int | None = None) -> None:
        self.path = path
        self._length = len(timeline.microseconds)
        self._threads, self._gpu = threads, gpu
        self._shortcuts = True
        self._pass: _Decoding | None = None
        self._grey_range, self._region = timeline.grey_range, timeline.region
        with reading(path):
            self._images = Images(path, timeline.seek, self._length) if is_images(path) else None
        if self._images is None:
            try:
                self._index = SeekIndex.from_bytes(timeline.seek)
            except ValueError as error:
                raise VideoError(f"The seek index of {path} cannot be used: {error}. Use a new cache.") from None
        if not (self._images.as_scanned if self._images else len(self._index.order) == self._length):
            raise _changed(path, f"it no longer has {self._length:,} frames")

    def read(self, frames: Sequence[int]) -> Iterator[Picture]:
        """The pictures of ascending, distinct frame numbers."""
        numbers = [int(frame) for frame in frames]
        if any(first >= second for first, second in pairwise(numbers)):
            raise ValueError("Frame numbers must be ascending and distinct.")
        for number in numbers[:1] + numbers[-1:]:
            if not 0 <= number < self._length:
                raise VideoError(f"{self.path} has no frame {number:,}: its frames are 0 to {self._length - 1:,}.")
        pictures = self._images.read(numbers) if self._images else self._pictures(numbers)
        if self._region:
            pictures = (replace(picture, region=self._region) for picture in pictures)
        return (stretched(picture, self._grey_range) for picture in pictures)

    def stamp(self) -> str:
        """Of the source as it was read so far."""
        with reading(self.path):
            return self._images.stamp if self._images else stamp(self.path)[1]

    def _pictures(self, numbers: list[int]) -> Iterator[Picture]:
        numerator, denominator, *turn = self._index.display.tolist()
        wanted = frozenset(numbers)
        for number in numbers:
            with reading(self.path):
                frame = self._frame(number, wanted, numbers[-1])
            yield Picture(frame, numerator / denominator, Orientation(*map(bool, turn)))

    def _frame(self, number: int, wanted: frozenset[int], last: int) -> av.VideoFrame:
        if self._pass is not None and not self._pass.can_reach(number):
            self.close()
        if self._pass is None:
            self._pass = _Decoding(self.path, self._index, self._threads, self._gpu, self._shortcuts)
        try:
            return self._pass.frame(number, wanted, last)
        except (VideoError, av.FFmpegError):
            retry = self._pass.took_shortcut and self._gpu is None
            self.close()
            if not retry:
                raise
        # The fault may be the shortcut's and not the file's. Plain decoding from the start settles which.
        self._shortcuts = False
        return self._frame(number, wanted, last)

    def close(self) -> None:
        if self._pass is not None:
            self._pass.video.close()
            self._pass = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _changed(path: Path, cause: str) -> VideoError:
    return VideoError(f"{path} has changed since it was scanned: {cause}. Run extract again.")


class _Decoding:
    """An open file and its decoder. Every packet and every frame must be the one that the index expects."""

    def __init__(self, path: Path, index: SeekIndex, threads: int, gpu: int | None, shortcuts: bool) -> None:
        self._hwaccel = None if gpu is None else nvdec.accelerator(gpu)
        self.video = VideoFile(path, threads, self._hwaccel)
        self.took_shortcut = False
        self._index = index
        self._threads = threads
        self._shortcuts = shortcuts
        self._packets = self.video.packets()
        self._next_packet = self._next_frame = 0
        self._decoded: deque[av.VideoFrame] = deque()
        self._skipped: set[int] = set()
        self._landing = False
        self._scaler, self._converter = VideoReformatter(), VideoReformatter()
        traced = np.flatnonzero(index.order >= 0)
        self._frame_of_packet = np.full(len(index.sizes), -1)
        self._frame_of_packet[index.order[traced]] = traced

    def can_reach(self, number: int) -> bool:
        return self._is_ahead(number) or self._entry_before(number) >= 0

    def frame(self, number: int, wanted: frozenset[int], last: int) -> av.VideoFrame:
        entry = self._entry_before(number)
        if entry >= 0:
            ahead = self._index.order[self._index.entries[entry]] - self._next_packet
            if not self._is_ahead(number) or ahead > _MIN_JUMP * self._threads:
                self._jump(entry)
        while True:
            while not self._decoded:
                self._feed(wanted, last)
            frame = self._decoded.popleft()
            if self._accept(frame) and self._next_frame > number:
                break
        if self._hwaccel:
            frame = nvdec.download(frame, self._converter)
        checksums = self._index.checksums
        if (
            (self.took_shortcut or self._hwaccel)
            and len(checksums)
            and checksum(frame, self._scaler) != checksums[number]
        ):
            raise damaged(self.video.path, f"frame {number:,} differs from the scan's")
        check_size(self.video.path, frame.width, frame.height)
        return frame

    def _is_ahead(self, number: int) -> bool:
        return number >= self._next_frame and number not in self._skipped

    def _entry_before(self, number: int) -> int:
        """The last entry at or before the frame; -1 means the start of the file."""
        return int(np.searchsorted(self._index.entries, number, "right")) - 1 if self._shortcuts else -1

    def _feed(self, wanted: frozenset[int], last: int) -> None:
        """Give the decoder the next packet, unless nothing wanted depends on it."""
        number = self._next_packet
        if number >= len(self._index.sizes):
            self._decoded.extend(self.video.drain() if number == len(self._index.sizes) else ())
            self._next_packet += 1
            if not self._decoded:
                raise damaged(self.video.path, f"decoding ends before frame {self._next_frame:,}")
            return
        packet = self._take()
        shown = int(self._frame_of_packet[number])
        # Frames after the last wanted one are kept: the next call may ask for them.
        unwanted = self._next_frame + self._landing <= shown < last and shown not in wanted
        if self._shortcuts and unwanted and self._index.skippable[number]:
            self._skipped.add(shown)
            self.took_shortcut = True
            return
        if self._hwaccel:
            nvdec.screen(packet)
        try:
            self._decoded.extend(self.video.decode(packet, number))
        except av.FFmpegError as error:
            # With threads an error surfaces some packets late. If it cost a frame, `_accept` notices.
            if number >= self._index.first_key[0] + self._threads - 1:
                cause = f"decoding fails near frame {self._next_frame:,} ({error.strerror})"
                raise damaged(self.video.path, cause) from None

    def _take(self) -> av.Packet:
        number = self._next_packet
        packet = next(self._packets, None)
        if packet is None or (position(packet), packet.size) != self._place(number):
            raise _changed(self.video.path, f"packet {number:,} is not where it was")
        self._next_packet += 1
        return packet

    def _place(self, packet: int) -> tuple[int, int]:
        return self._index.positions[packet], self._index.sizes[packet]

    def _accept(self, frame: av.VideoFrame) -> bool:
        """Count the frame as the next one, or raise. False for an open GOP's leading frames after a jump."""
        packet = -1 if frame.pts is None else frame.pts
        if self._landing:
            if packet >= 0 and self._frame_of_packet[packet] < self._next_frame:
                return False
            # Containers also flag gradual refreshes, and sometimes every packet, as key frames.
            if not frame.key_frame or frame.pict_type not in (PictureType.I, PictureType.NONE):
                raise damaged(self.video.path, f"frame {self._next_frame:,} is not a key frame")
            self._landing = False
        while self._next_frame in self._skipped:
            self._skipped.remove(self._next_frame)
            self._next_frame += 1
        number = self._next_frame
        if number >= len(self._index.order) or packet != self._index.order[number]:
            raise damaged(self.video.path, f"frame {number:,} is missing or out of order")
        if frame.is_corrupt:
            raise damaged(self.video.path, f"frame {number:,} is corrupt")
        self._next_frame += 1
        return True

    def _jump(self, entry: int) -> None:
        self.took_shortcut = True
        if self._next_packet == 0:
            # Decoders take settings from the first packet, such as which encoder's bugs to allow for.
            self._feed(frozenset(), 0)
        frame = int(self._index.entries[entry])
        target = int(self._index.order[frame])
        if not 0 <= target - self._next_packet < _MIN_SEEK and not self._seek(entry, target):
            # Reading packets from the start is exact in every container, and still far cheaper than decoding them.
            self.video.close()
            self.video = VideoFile(self.video.path, self._threads, self._hwaccel)
            self._packets, self._next_packet = self.video.packets(), 0
            self._feed(frozenset(), 0)
        while self._next_packet < target:
            self._take()
        self.video.decoder.flush_buffers()
        self._decoded.clear()
        self._skipped.clear()
        self._next_frame, self._landing = frame, True

    def _seek(self, entry: int, target: int) -> bool:
        """Make `target` the next packet. Containers seek only roughly, so it is recognised by its position."""
        place = self._place(target)
        try:
            if self.video.format in _BYTE_SEEKING:
                self.video.container.seek(int(place[0]), unsupported_byte_offset=True)
            else:
                self.video.container.seek(int(self._index.entry_stamps[entry]), stream=self.video.stream)
        except av.FFmpegError:
            return False
        packets = self.video.packets()
        for packet in packets:
            if (position(packet), packet.size) == place:
                self._packets, self._next_packet = chain([packet], packets), target
                return True
            if position(packet) > place[0]:
                break
        return False
