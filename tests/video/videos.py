"""Synthetic videos made by the ffmpeg program, with each frame's number drawn into it as binary blocks."""

import subprocess

import numpy as np

from tests.programs import program

WIDTH, HEIGHT, BITS = 96, 64, 12

H264 = "-c:v libx264 -preset veryfast -pix_fmt yuv420p -g 12 -sc_threshold 0 -bf 3 -b_strategy 0"
X265 = "log-level=none:pools=none:frame-threads=1:keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"
HEVC = f"-c:v libx265 -preset ultrafast -pix_fmt yuv420p -x265-params {X265}"
VP9 = "-c:v libvpx-vp9 -pix_fmt yuv420p -g 12 -deadline realtime -cpu-used 8"
MPEG4 = "-c:v mpeg4 -q:v 3 -g 12 -bf 2"


def ffmpeg(*arguments, stdin=None):
    """A string is split at spaces; a path is one argument. Returns standard output."""
    words = [word for item in arguments for word in (item.split() if isinstance(item, str) else [f"file:{item}"])]
    done = subprocess.run([program("ffmpeg"), "-v", "error", "-y", *words], input=stdin or b"", capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def numbered_frames(count, width=WIDTH, height=HEIGHT):
    """The number fills the top half; below it a texture moves, so that a wrong reference frame shows."""
    texture = np.random.default_rng(0).integers(40, 216, (height // 4 + 1, width // 4 + 1, 3), np.uint8)
    texture = texture.repeat(4, 0).repeat(4, 1)[:height, :width]
    frames = np.stack([np.roll(texture, number, 1) for number in range(count)])
    bits = np.arange(count)[:, None] >> (np.arange(width) * BITS // width) & 1
    frames[:, : height // 2] = 255 * bits[:, None, :, None]
    return frames


def drawn_number(rgb):
    """The number in a whole frame, at any size."""
    height, width, _ = rgb.shape
    return sum(int(rgb[height // 4, int((bit + 0.5) * width / BITS), 1] > 127) << bit for bit in range(BITS))


def encode(path, frames, options=H264, fps=30):
    """Write RGB frames `[frames, height, width, 3]`."""
    _, height, width, _ = frames.shape
    source = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {fps} -i -"
    ffmpeg(source, "-threads 1 -fps_mode passthrough", options, path, stdin=frames.tobytes())
    return path


def make_video(path, count=100, options=H264, fps=30, width=WIDTH, height=HEIGHT):
    return encode(path, numbered_frames(count, width, height), options, fps)


def ffmpeg_frames(path, width=WIDTH, height=HEIGHT, options=""):
    """The ffmpeg program's own sequential decode, as RGB `[frames, height, width, 3]`."""
    data = ffmpeg("-threads 1 -i", path, "-map 0:V:0 -fps_mode passthrough", options, "-f rawvideo -pix_fmt rgb24 -")
    return np.frombuffer(data, np.uint8).reshape(-1, height, width, 3)
