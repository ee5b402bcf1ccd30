"""NVIDIA's video decoder, through FFmpeg: which videos it is for, and its frames as software gives them."""

from pathlib import Path

import av
from av.codec.hwaccel import HWAccel
from av.video.reformatter import VideoReformatter

from tmask_cache.errors import VideoError
from tmask_cache.video.container import VideoFile, reading
from tmask_cache.video.images import is_images

# Their standards fix every decoded bit.
_EXACT_CODECS = ("h264", "hevc", "vp9")
_FORMATS = ("yuv420p", "yuvj420p", "yuv420p10le")
# NVDEC interleaves the two colour planes, and swscale makes other RGB of that layout where it does not scale.
_PLANAR = {"nv12": "yuv420p", "p010le": "yuv420p10le"}
# Opening a session for each file has a fixed cost, and small frames are cheap in software.
_FEWEST_PIXELS = 640 * 360
# A lost sector or an unfinished download leaves zeros, and H.264 and HEVC never put three in a row into a picture.
_ZEROS = bytes(8)


class NeedsSoftware(VideoError):
    """A packet may be damaged. FFmpeg never asks NVDEC whether it patched a picture up, so only software can tell."""


def screen(packet: av.Packet) -> None:
    if _ZEROS in bytes(packet):
        raise NeedsSoftware("a packet holds a run of zeros")


def stream_kind(path: Path) -> str | None:
    """What a check of NVDEC on this video also holds for, or None if the video is left to software."""
    if is_images(path):
        return None
    with reading(path), VideoFile(path) as video:
        stream = video.decoder
        if stream.name not in _EXACT_CODECS or stream.pix_fmt not in _FORMATS:
            return None
        if stream.width * stream.height < _FEWEST_PIXELS:
            return None
        colours = f"range {stream.color_range}, matrix {stream.colorspace}"
        return f"{stream.name} {stream.profile}, {stream.width}x{stream.height} {stream.pix_fmt}, {colours}"


def accelerator(gpu: int) -> HWAccel:
    """A thread that opens a file with this must have the GPU's CUDA context current."""
    # FFmpeg refuses a primary context that PyTorch has opened, and would otherwise make a new one for each file.
    options: dict[str, object] = {"primary_ctx": "0", "current_ctx": "1"}
    # Frames stay on the GPU, so that only the wanted ones are copied.
    return HWAccel("cuda", gpu, allow_software_fallback=False, options=options, is_hw_owned=True)


def download(frame: av.VideoFrame, converter: VideoReformatter) -> av.VideoFrame:
    planar, levels = _PLANAR[(frame.sw_format or frame.format).name], frame.color_range
    return converter.reformat(frame, format=planar, src_color_range=levels, dst_color_range=levels, threads=1)
