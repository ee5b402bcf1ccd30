"""A copy of the video with each frame's label below it and all that the model does not see dimmed."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Colorspace
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from tmask_cache.cache.identity import Identity
from tmask_cache.cache.videos import Video
from tmask_cache.predict.segments import Segment
from tmask_cache.predict.timeline import class_colours
from tmask_cache.system.files import replacing
from tmask_cache.system.progress import progress
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.pixels import Picture, fitted_box, upright
from tmask_cache.video.timeline import Timeline

# Small videos are enlarged, so that the label can be read.
_LONG_SIDE = (480, 1920)
_NARROWEST = 270
_DIMMING = 170
_FRAMES_PER_READ = 256
_MICROSECOND = Fraction(1, 10**6)


class _Canvas:
    """Draws frames at one size, which the first sets: a video may change size midway, and an MP4 may not."""

    def __init__(self, first: Picture, identity: Identity) -> None:
        scale = float(np.clip(max(first.size), *_LONG_SIDE)) / max(first.size)
        self._size = max(2, 2 * round(first.size[0] * scale / 2)), max(2, 2 * round(first.size[1] * scale / 2))
        self._bar = 2 * max(14, max(self._size) // 40)
        self.width, self.height = max(_NARROWEST, self._size[0]), self._size[1] + self._bar
        self._fit, self._side = identity.encoding.fit, math.isqrt(identity.patches)
        self._font = ImageFont.truetype(font_manager.findfont("DejaVu Sans"), round(0.55 * self._bar))

    def caption(self, segment: Segment, colour: Sequence[float]) -> Image.Image:
        bar = Image.new("RGB", (self.width, self._bar))
        draw, unit = ImageDraw.Draw(bar), self._bar
        share = f"{segment.confidence:.0%}"
        draw.rectangle((unit / 4, unit / 4, 3 * unit / 4, 3 * unit / 4), tuple(round(255 * c) for c in colour))
        draw.text((unit, unit / 2), " ".join(segment.label[:200].split()), "white", self._font, "lm")
        draw.rectangle((self.width - self._font.getlength(share) - unit / 2, 0, self.width, unit), "black")
        draw.text((self.width - unit / 4, unit / 2), share, "white", self._font, "rm")
        return bar

    def draw(self, picture: Picture, caption: Image.Image, masked: np.ndarray | None) -> Image.Image:
        image = Image.fromarray(upright(picture)).resize(self._size, Image.Resampling.BILINEAR)
        scale = np.tile(np.divide(self._size, picture.size), 2)
        kept = np.array(picture.kept)
        width, height = (kept[2:] - kept[:2]).tolist()
        square = np.tile(kept[:2], 2) + np.array(fitted_box(width, height, self._fit))
        left, top, right, bottom = np.rint(square * scale).astype(int).tolist()
        # With `pad`, the square reaches past the region.
        x0, y0, x1, y1 = np.rint(square.clip(np.tile(kept[:2], 2), np.tile(kept[2:], 2)) * scale).astype(int).tolist()
        seen, shade = Image.new("L", self._size), Image.new("L", self._size, _DIMMING)
        if masked is not None and right > left and bottom > top:
            grid = np.unpackbits(masked, count=self._side**2).reshape(self._side, -1) * np.uint8(_DIMMING)
            seen.paste(
                Image.fromarray(grid).resize((right - left, bottom - top), Image.Resampling.NEAREST), (left, top)
            )
        shade.paste(seen.crop((x0, y0, x1, y1)), (x0, y0))
        image.paste("black", (0, 0), shade)
        ImageDraw.Draw(image).rectangle((x0 - 1, y0 - 1, x1, y1), outline="white")
        whole = Image.new("RGB", (self.width, self.height))
        whole.paste(image, ((self.width - image.width) // 2, 0))
        whole.paste(caption, (0, image.height))
        return whole


def write_overlay(
    out: Path,
    path: Path,
    video: Video,
    identity: Identity,
    segments: Sequence[Segment],
    pool: np.ndarray,
    masked: np.ndarray | None,
) -> None:
    """A second pass over the video, since a frame's label depends on the frames after it. `masked` is by `pool`."""
    colours, length = class_colours(segments), len(video.microseconds)
    with (
        FrameReader(path, Timeline.of(video)) as reader,
        replacing(out) as partial,
        av.open(f"file:{partial}", "w", format="mp4") as container,
        progress("Drawing the overlay", length, "frames") as advance,
    ):
        canvas = _Canvas(next(reader.read([0])), identity)
        rate = Fraction(length / segments[-1].end).limit_denominator(1001) or 1
        stream = container.add_stream("libx264", rate, options={"crf": "20", "preset": "veryfast"})
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = canvas.width, canvas.height, "yuv420p"
        # Players assume another matrix for large frames unless they are told which one the conversion used.
        codec.time_base, codec.colorspace = _MICROSECOND, Colorspace.ITU601
        for segment in segments:
            caption = canvas.caption(segment, colours[segment.label])
            for number, picture in _pictures(reader, range(segment.start_frame, segment.end_frame)):
                # A sampled frame's mask tells what has changed since the sampled frame before it.
                hidden = None if masked is None else masked[min(int(np.searchsorted(pool, number)), len(pool) - 1)]
                frame = av.VideoFrame.from_image(canvas.draw(picture, caption, hidden))
                frame.pts, frame.time_base = int(video.microseconds[number]), _MICROSECOND
                container.mux(stream.encode(frame))
                advance(1)
        container.mux(stream.encode())


def is_our_overlay(path: Path) -> bool:
    """By its clock of microseconds, and by the options that x264 writes into its first frame."""
    with av.open(f"file:{path}") as container:
        (stream,) = container.streams
        first = bytes(next(container.demux(stream)))
        return stream.time_base == _MICROSECOND and b" crf=20.0 " in first and b" subme=2 " in first


def _pictures(reader: FrameReader, frames: range) -> Iterator[tuple[int, Picture]]:
    for start in range(0, len(frames), _FRAMES_PER_READ):
        some = frames[start : start + _FRAMES_PER_READ]
        yield from zip(some, reader.read(some), strict=True)
