"""Find out, once per video, which frames a full sequential decode yields and when each is shown."""

from array import array
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from tmask_cache.cache.regions import Region
from tmask_cache.cache.videos import BARE_STREAM_FPS, IMAGES_FPS, GreyRange, Video
from tmask_cache.errors import VideoError
from tmask_cache.manifest.footage import source_files
from tmask_cache.video import nal
from tmask_cache.video.container import VideoFile, check_length, check_size, damaged, reading
from tmask_cache.video.grey import is_deep_grey
from tmask_cache.video.images import is_images, pages_to_bytes, scan_images
from tmask_cache.video.pixels import orientation
from tmask_cache.video.seek_index import Integers, SeekIndex, checksum, position
from tmask_cache.video.stamps import even_times, faults, frame_times
from tmask_cache.video.truncation import check_transport, check_whole, truncated

# This many frames are decoded to confirm what the packets say.
_TRIAL_FRAMES = 12
# H.264 and HEVC hold at most 16 pictures, so none is shown further than that ahead of its place in the file.
_MAX_REORDER = 16


@dataclass(frozen=True, eq=False)
class Timeline:
    microseconds: NDArray[np.int64]
    """When each frame is shown: from 0, strictly increasing."""
    seek: bytes
    """For `FrameReader`."""
    grey_range: GreyRange | None = None
    region: Region | None = None

    @classmethod
    def of(cls, video: Video) -> "Timeline":
        return cls(video.microseconds, video.seek, video.reading and video.reading.grey_range, video.region)


class Traits(NamedTuple):
    """What a source's headers say. The fields are those of `Reading`."""

    frames: str
    nominal_fps: float | None
    deep_grey: bool


def traits(path: Path) -> Traits:
    with reading(path):
        if is_images(path):
            return _scan_images(path)[1]
        with VideoFile(path) as video:
            return _traits(video)


def scan(path: Path) -> Timeline:
    """Raises VideoError, with the cause, for anything but a whole video."""
    return scan_with_traits(path)[0]


def scan_with_traits(path: Path) -> tuple[Timeline, Traits]:
    with reading(path):
        if is_images(path):
            return _scan_images(path)
        source_files(path)
        check_whole(path)
        with VideoFile(path) as video:
            found, packets, streams = _traits(video), _read_packets(video), len(video.streams)
        frames = _frames_from_packets(path, packets) or _frames_from_decoding(path, packets)
    if streams > 1 and len(frames.order) == 1:
        raise VideoError(
            f"{path} has {streams} video streams, and its main one is a still. Copy the stream that you mean into a "
            "file of its own: `ffmpeg -i IN -map 0:v:1 -c copy OUT` takes the second."
        )
    return _timeline(packets, frames), found


def _scan_images(path: Path) -> tuple[Timeline, Traits]:
    pages, deep = scan_images(path)
    timeline = Timeline(even_times(len(pages), IMAGES_FPS), pages_to_bytes(pages))
    return timeline, Traits("pages" if pages.any() else "", IMAGES_FPS, deep)


def _traits(video: VideoFile) -> Traits:
    frames = "" if video.stream is video.streams[0] else f"stream {video.stream.index}"
    return Traits(
        frames, None if video.states_rate else BARE_STREAM_FPS, is_deep_grey(video.stream.codec_context.format)
    )


@dataclass(frozen=True)
class _Packets:
    """One value per packet in each array. Stamps are in the stream's units, NaN where missing."""

    positions: Integers
    sizes: Integers
    pts: NDArray[np.float64]
    dts: NDArray[np.float64]
    key: NDArray[np.bool_]
    hidden: NDArray[np.bool_]
    plain: NDArray[np.bool_]
    instant: NDArray[np.bool_]
    skippable: NDArray[np.bool_]
    self_contained: NDArray[np.bool_]
    seconds_per_tick: float
    fps: float

    @property
    def first_key(self) -> int:
        return int(self.key.argmax())


@dataclass(frozen=True)
class _Frames:
    order: Integers
    key: NDArray[np.bool_]
    checksums: Integers
    display: Integers


def _read_packets(video: VideoFile) -> _Packets:
    codec = video.decoder.name
    prefix = nal.length_bytes(codec, video.decoder.extradata)
    unknown = nal.Contents(plain=False, unreferenced=video.decoder.codec.intra_only)
    places, stamps, flags = array("q"), array("d"), array("b")
    stateful = False
    for number, packet in enumerate(video.packets()):
        check_length(video.path, number + 1)
        # MPEG-TS also sets this where two files were joined, and has a check of its own.
        if packet.is_corrupt and video.format != "mpegts":
            raise damaged(video.path, f"packet {number:,} is truncated or has lost data")
        contents = nal.inspect(codec, memoryview(packet), prefix) if prefix else unknown
        # A jump would miss a change of the decoder's set-up that travels beside the packets.
        stateful |= packet.has_sidedata("palette") or (number > 0 and packet.has_sidedata("new_extradata"))
        places.extend((position(packet), packet.size))
        stamps.extend(np.nan if stamp is None else stamp for stamp in (packet.pts, packet.dts))
        flags.extend((packet.is_keyframe, packet.is_discard, *contents))
    _check_complete(video, places)

    positions, sizes = np.asarray(places).reshape(-1, 2).T
    pts, dts = np.asarray(stamps).reshape(-1, 2).T
    columns = np.asarray(flags).reshape(len(sizes), -1).T
    key, hidden, plain, instant, unreferenced, _, parameters = columns.astype(bool)
    layer = columns[5]
    return _Packets(
        positions,
        sizes,
        pts,
        dts,
        key,
        hidden,
        plain,
        instant,
        skippable=unreferenced & (layer == layer.max()) & (not stateful),
        # Once parameter sets come inside the stream, only a packet that repeats them is a safe start.
        self_contained=(parameters | (not parameters[1:].any())) & (not stateful),
        seconds_per_tick=float(video.stream.time_base or 1),
        fps=float(video.stream.guessed_rate or IMAGES_FPS),
    )


def _check_complete(video: VideoFile, places: "array[int]") -> None:
    """The losses that show only once the file is open and its packets have been read."""
    size = video.path.stat().st_size
    index = video.stream.index_entries
    if video.format == "mov" and len(index) and index[-1].pos + index[-1].size > size:
        raise truncated(video.path, f"it has {size:,} bytes and its index lists frames beyond them")
    if video.format == "avi" and (listed := sum(entry.size > 0 for entry in index)) > len(places) // 2:
        raise damaged(video.path, f"its index lists {listed:,} frames and only {len(places) // 2:,} can be found")
    if video.format == "mpegts":
        check_transport(video.path, video.stream.id)
    if not places:
        raise VideoError(f"{video.path} holds no frames. Check that it plays.")
    if video.format == "yuv4mpegpipe" and places[-2] + places[-1] < size:
        raise truncated(video.path, "it ends inside a frame")


def _frames_from_packets(path: Path, packets: _Packets) -> _Frames | None:
    """The frames, if each packet is one picture and the stamps give a believable order; otherwise None."""
    if not (packets.plain.all() and packets.key[0]) or faults(np.sort(packets.pts)):
        return None
    by_time = np.argsort(packets.pts)
    numbers = np.arange(len(by_time))
    earliest_from_here = np.minimum.accumulate(packets.pts[::-1])[::-1]
    crossed = np.maximum.accumulate(packets.pts)[:-1] > earliest_from_here[1:]
    if by_time[0] != 0 or (by_time - numbers).max() > _MAX_REORDER or (crossed & packets.instant[1:]).any():
        return None
    order = by_time[~packets.hidden[by_time]]
    if len(order) == 0:
        return None

    count = int(order[:_TRIAL_FRAMES].max()) + 1
    with VideoFile(path) as video:
        # The stream may reorder frames and the stamps never do: they could be in stored order.
        if video.decoder.has_b_frames and (by_time == numbers).all():
            return None
        seen: list[int | None] = []
        for number, packet in enumerate([*islice(video.packets(), count), None]):
            for frame in video.drain() if packet is None else video.decode(packet, number):
                # An interlaced frame may be stored as two packets.
                if frame.is_corrupt or frame.interlaced_frame:
                    return None
                if not seen:
                    display = _display(video, frame)
                seen.append(frame.pts)
    if seen != order[order < count].tolist():
        return None
    return _Frames(order, packets.key[order], np.zeros(0, np.int64), display)


def _frames_from_decoding(path: Path, packets: _Packets) -> _Frames:
    order, checksums, key = array("q"), array("q"), array("b")
    scaler = VideoReformatter()
    with VideoFile(path) as video:
        stream = video.packets()
        for number in range(len(packets.sizes) + 1):
            packet = next(stream, None)
            try:
                frames = video.drain() if packet is None else video.decode(packet, number)
            except av.FFmpegError as error:
                if number < packets.first_key:
                    continue
                raise damaged(path, f"decoding fails near frame {len(order):,} ({error.strerror})") from None
            for frame in frames:
                check_size(path, frame.width, frame.height)
                if frame.is_corrupt:
                    raise damaged(path, f"frame {len(order):,} is corrupt")
                if not order:
                    display = _display(video, frame)
                order.append(-1 if frame.pts is None else frame.pts)
                checksums.append(checksum(frame, scaler))
                key.append(frame.key_frame and frame.pict_type in (PictureType.I, PictureType.NONE))
    if not order:
        raise damaged(path, "none of its frames can be decoded")
    return _Frames(np.asarray(order), np.asarray(key, bool), np.asarray(checksums), display)


def _display(video: VideoFile, frame: av.VideoFrame) -> Integers:
    """Taken from the first frame, so that it cannot depend on where a reader starts."""
    aspect = video.stream.sample_aspect_ratio or 1
    return np.array([aspect.numerator, aspect.denominator, *orientation(video.path, frame)], np.int64)


def _timeline(packets: _Packets, frames: _Frames) -> Timeline:
    order = frames.order
    traced = order >= 0
    stored = order.copy()
    stored[traced] = np.sort(order[traced])
    # AVI and bare streams have no display stamps, or have them in stored order.
    candidates = (packets.pts[order], packets.pts[stored], packets.dts[stored])
    stamps = min((np.where(traced, candidate, np.nan) for candidate in candidates), key=faults)

    # A reader knows where a seek has landed by the packet's position, so that must be its alone.
    _, group, sharing = np.unique(packets.positions, return_inverse=True, return_counts=True)
    findable = (packets.positions >= 0) & (sharing[group] == 1)
    starts = packets.key & packets.self_contained & findable
    entries = np.flatnonzero(frames.key & (order > 0) & starts[order])
    seek_stamps = np.nan_to_num(np.where(np.isnan(packets.pts), packets.dts, packets.pts))
    index = SeekIndex(
        positions=packets.positions,
        sizes=packets.sizes,
        skippable=packets.skippable.astype(np.int64),
        order=order,
        checksums=frames.checksums,
        entries=entries,
        entry_stamps=seek_stamps[order[entries]].astype(np.int64),
        first_key=np.array([packets.first_key]),
        display=frames.display,
    )
    return Timeline(frame_times(stamps * packets.seconds_per_tick, packets.fps), index.to_bytes())
