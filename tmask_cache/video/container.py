"""Open a local video file with FFmpeg, and feed its packets to a strict decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import av
from av.codec.hwaccel import HWAccel
from av.stream import Disposition
from av.video.stream import VideoStream

from tmask_cache.errors import VideoError

MAX_SIDE = 8192
MAX_VIDEO_FRAMES = 20_000_000

# Formats that hold their own data. Playlists (hls, dash, concat) name other files, which the content hash would
# miss. The audio formats are here so that they are reported as audio.
_FORMATS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,nut,mxf,dv,rm,wtv,dhav,cine,ivf,yuv4mpegpipe,gif,apng,"
    "h264,hevc,m4v,mpegvideo,mjpeg,jpeg_pipe,obu,mp3,wav,flac,aac"
)
# Without a container, these have a rate only if the codec states one. FFmpeg makes one up for the others.
_BARE = ("h264", "hevc", "m4v", "mpegvideo", "mjpeg", "jpeg_pipe", "obu")
# FFmpeg would read five seconds of a live stream before it gave the first frame.
_PROMPTLY = {"analyzeduration": "500000"}
# Before version 19, PyAV refuses a file whose title is not UTF-8 unless it is given this, which 19 does not take.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}


def damaged(path: Path, cause: str) -> VideoError:
    return VideoError(f"{path} is damaged: {cause}. Copy or download it again, or re-encode it with ffmpeg.")


def changed_meanwhile(path: Path) -> VideoError:
    return VideoError(f"{path} changed while it was being read. Run this command again.")


def check_size(path: Path, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE:
        raise VideoError(f"{path} has frames of {width}x{height}; the limit is {MAX_SIDE} a side. Scale it down.")


def check_length(path: Path, frames: int) -> None:
    if frames > MAX_VIDEO_FRAMES:
        raise VideoError(f"{path} has over {MAX_VIDEO_FRAMES:,} frames, which is the limit. Split it.")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the system's and FFmpeg's errors into one that names the file."""
    try:
        yield
    except FileNotFoundError:
        raise VideoError(f"{path} does not exist. Check the path, or download the video.") from None
    except OSError as error:
        raise VideoError(f"{path} cannot be read: {error.strerror or error}. Check the file and its disk.") from None
    except av.FFmpegError as error:
        raise damaged(path, f"FFmpeg cannot decode it ({error.strerror})") from None


class VideoFile:
    """The main video stream of a file. Packets are numbered from 0, in the order they are stored."""

    def __init__(self, path: Path, threads: int = 1, hwaccel: HWAccel | None = None, pipe: Any = None) -> None:
        """With `pipe`, which has `read`, the path is only a name for messages."""
        self.path = path
        try:
            self.container = av.open(
                pipe or f"file:{path.absolute()}",
                container_options={"protocol_whitelist": "file", "format_whitelist": _FORMATS}
                | (_PROMPTLY if pipe else {}),
                hwaccel=hwaccel,
                **_ANY_METADATA,
            )
        except av.FFmpegError as error:
            if hwaccel or isinstance(error, FileNotFoundError | PermissionError):
                raise
            expected = (
                "MPEG-TS, Matroska or another form that is read from its start"
                if pipe
                else "a whole video file such as MP4, MKV or AVI, not a playlist, or a folder of images"
            )
            raise VideoError(
                f"{path} is not a video that can be opened ({error.strerror}). Expected {expected}. "
                "Check that it plays."
            ) from None
        self.streams = [s for s in self.container.streams.video if not s.disposition & Disposition.attached_pic]
        try:
            self.stream = self._main_stream()
        except VideoError:
            self.close()
            raise
        self.format = self.container.format.name.split(",")[0]
        self.decoder = self.stream.codec_context
        self.decoder.thread_count = threads
        self.decoder.thread_type = "FRAME"
        # H.264 marks the frames that it patches up. Told to stop at errors, it also stops at an open GOP's harmless
        # mention of the frames before it. Other decoders hide their errors unless told to stop.
        strict = {} if self.decoder.name == "h264" else {"err_detect": "crccheck+explode"}
        self.decoder.options = {"max_pixels": str(MAX_SIDE**2), **strict}

    @property
    def states_rate(self) -> bool:
        return self.format not in _BARE or bool(self.decoder.framerate)

    def _main_stream(self) -> VideoStream:
        """The one that a player shows: the default, unless that is known to be a still. Else the first."""
        if not self.streams:
            found = "only audio" if self.container.streams.audio else "nothing to decode"
            raise VideoError(f"{self.path} has no video stream: it holds {found}. Check that it is the right file.")
        stream = max(self.streams, key=lambda one: (one.frames != 1, bool(one.disposition & Disposition.default)))
        if stream.codec_context is None:
            raise VideoError(f"{self.path} uses a codec that PyAV cannot decode. Re-encode it as H.264.")
        check_size(self.path, stream.codec_context.width, stream.codec_context.height)
        return stream

    def packets(self) -> Iterator[av.Packet]:
        """The packets from the current position. An empty one would end the decoder's stream, and holds no frame."""
        return (packet for packet in self.container.demux(self.stream) if packet.size)

    def decode(self, packet: av.Packet, number: int) -> list[av.VideoFrame]:
        """Each frame's `pts` is the number of its packet: unlike a timestamp, never missing and never repeated."""
        packet.pts = packet.dts = number
        return self.decoder.decode(packet)

    def drain(self) -> list[av.VideoFrame]:
        return self.decoder.decode(None)

    def close(self) -> None:
        self.container.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
