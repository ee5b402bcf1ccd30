"""The pictures of a video that arrives through a pipe, which can be read only once and from its start."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tmask_cache.errors import VideoError
from tmask_cache.video.container import VideoFile, check_size, damaged, reading
from tmask_cache.video.pixels import Picture, orientation

_NAME = Path("The stream")


class _Arriving:
    """Gives FFmpeg what has come. A buffered `read` would wait until it had all that was asked for."""

    def __init__(self, stream: BinaryIO) -> None:
        self.read = getattr(stream, "read1", stream.read)


def piped_pictures(stream: BinaryIO, fps: float | None) -> Iterator[tuple[int, Picture]]:
    """Each with its time, in microseconds from the first. `fps` is for a stream that states no rate."""
    with reading(_NAME), VideoFile(_NAME, pipe=_Arriving(stream)) as video:
        rate = video.decoder.framerate if video.states_rate else fps
        if not rate and not video.states_rate:
            raise VideoError("The stream states no frame rate, so its seconds are unknown. Give it with --video-fps.")
        frames = (
            frame for packet in itertools.chain(video.packets(), [None]) for frame in video.decoder.decode(packet)
        )
        aspect, now, gap, stamp = float(video.stream.sample_aspect_ratio or 1), 0.0, 1 / float(rate or 30), None
        for number, frame in enumerate(frames):
            if frame.is_corrupt:
                raise damaged(_NAME, f"frame {number:,} is corrupt")
            check_size(_NAME, frame.width, frame.height)
            last, stamp = stamp, frame.pts if video.states_rate else None
            # Where stamps are missing or start again, the last interval goes on.
            if last is not None and stamp is not None and stamp > last and video.stream.time_base:
                gap = float((stamp - last) * video.stream.time_base)
            now += gap * bool(number)
            yield round(now * 1e6), Picture(frame, aspect, orientation(_NAME, frame))
