import struct

import av
import numpy as np
import pytest
from PIL import Image

from tests.video.videos import H264, HEVC, VP9, encode, ffmpeg, ffmpeg_frames, make_video
from tmask_cache.errors import VideoError
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.pixels import Orientation, Picture, Resizer, fitted_box, upright
from tmask_cache.video.timeline import scan

LOSSLESS = "-c:v libx264 -qp 0 -pix_fmt yuv444p"


def picture_of(path, number=0):
    with FrameReader(path, scan(path)) as reader:
        return next(reader.read([number]))


def smooth(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(30, 226, (5, 6, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def as_picture(rgb, **display):
    return Picture(av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb), format="rgb24"), **display)


def difference(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second)


def with_matrix(path, a, b, c, d):
    content = bytearray(path.read_bytes())
    matrix = [round(value * 65536) for value in (a, b, 0, c, d, 0, 0, 0, 16384)]
    struct.pack_into(">9i", content, content.index(b"tkhd") + 44, *matrix)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
@pytest.mark.parametrize("options", [H264, f"{H264} -colorspace smpte170m -color_range tv", "-c:v mjpeg"])
def test_a_frame_of_the_right_size_equals_pyavs_plain_conversion(options, fit, tmp_path):
    path = make_video(tmp_path / "a.mov", 3, options, width=56, height=56)
    with av.open(path) as container:
        expected = next(container.decode(video=0)).to_ndarray(format="rgb24")
    assert np.array_equal(Resizer(56, fit)(picture_of(path)), expected)


@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
@pytest.mark.parametrize("turned", [False, True])
def test_every_rotation_and_flip_is_shown_as_ffmpeg_shows_it(turned, signs, tmp_path):
    matrix = (0, *signs, 0) if turned else (signs[0], 0, 0, signs[1])
    path = with_matrix(encode(tmp_path / "a.mp4", np.stack([smooth(96, 64)] * 30), f"{LOSSLESS} -g 5"), *matrix)
    expected = ffmpeg_frames(path, *((64, 96) if turned else (96, 64)))[27]
    picture = picture_of(path, 27)
    assert difference(upright(picture), expected).max() <= 2
    for fit in ("crop", "squash", "pad"):
        window = (0.1, 0.3, 0.6, 0.8)
        assert difference(Resizer(32, fit)(picture, window), Resizer(32, fit)(as_picture(expected), window)).max() <= 4


def test_a_slanted_rotation_is_refused(tmp_path):
    with pytest.raises(VideoError, match="multiple of 90"):
        scan(with_matrix(make_video(tmp_path / "a.mp4", 2), 0.866, 0.5, -0.5, 0.866))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "container-only.mkv", "turned.mp4"])
def test_non_square_pixels_are_made_square(name, tmp_path):
    shown, path = smooth(96, 64), tmp_path / name
    if name == "container-only.mkv":
        ffmpeg(
            "-i",
            encode(tmp_path / "b.mkv", shown[None], f"{LOSSLESS} -vf scale=48:64,setsar=1"),
            "-c copy -aspect 3:2",
            path,
        )
    else:
        encode(path, np.stack([shown] * 3), f"{LOSSLESS} -vf scale=48:64,setsar=2")
    if name == "turned.mp4":
        with_matrix(path, 0, 1, -1, 0)
        shown = np.rot90(shown, -1)
    picture = picture_of(path)
    assert difference(upright(picture), shown).mean() < 1.5
    assert difference(Resizer(32, "crop")(picture), Resizer(32, "crop")(as_picture(shown))).mean() < 1.5


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv444p", "yuv420p10le"])
@pytest.mark.parametrize("levels", ["tv", "pc"])
@pytest.mark.parametrize(("matrix", "tag"), [("bt601", "smpte170m"), ("bt709", "bt709"), ("bt2020", "bt2020nc")])
def test_colours_survive_every_matrix_range_and_depth(matrix, tag, levels, pixel_format, tmp_path):
    colours = np.array([[[220, 30, 40], [20, 200, 60]], [[10, 10, 10], [245, 245, 245]]], np.uint8)
    convert = f"-vf scale=out_color_matrix={matrix}:out_range={levels} -colorspace {tag} -color_range {levels}"
    options = f"-c:v libx264 -qp 0 -pix_fmt {pixel_format} {convert}"
    picture = picture_of(encode(tmp_path / "a.mkv", colours.repeat(32, 0).repeat(32, 1)[None], options))
    assert difference(upright(picture)[16::32, 16::32], colours).max() <= 4
    assert difference(Resizer(32, "crop")(picture)[8::16, 8::16], colours).max() <= 3


@pytest.mark.parametrize(
    "options",
    [
        "-c:v ffv1 -pix_fmt gray",
        "-c:v ffv1 -pix_fmt gray10le",
        "-c:v ffv1 -pix_fmt gray16le",
        "-c:v png -pix_fmt gray16be",
        "-c:v libx264 -qp 0 -pix_fmt gray",
        f"{HEVC}:lossless=1 -pix_fmt gray",
        f"{HEVC}:lossless=1 -pix_fmt gray12le",
    ],
)
def test_grey_keeps_its_levels(options, tmp_path):
    ramp = np.broadcast_to(np.arange(0, 256, 4, np.uint8)[:, None, None], (64, 64, 3))
    picture = picture_of(encode(tmp_path / "a.mkv", ramp[None], options))
    assert difference(upright(picture), ramp).max() <= 2
    assert difference(Resizer(32, "crop")(picture), ramp[::2, ::2] + 2).max() <= 2


@pytest.mark.parametrize("options", [f"{VP9} -lossless 1", "-c:v mjpeg -q:v 1", LOSSLESS, "-c:v ffv1 -pix_fmt yuv420p"])
def test_odd_sizes(options, tmp_path):
    rgb = smooth(131, 87)
    picture = picture_of(encode(tmp_path / "a.mkv", rgb[None], options))
    assert difference(upright(picture), rgb).mean() < 3
    assert difference(Resizer(33, "crop")(picture), Resizer(33, "crop")(as_picture(rgb))).mean() < 3


def test_crop_is_pillows_bicubic_resize_and_a_centre_crop():
    noise = np.random.default_rng(0).integers(0, 256, (128, 164, 3), np.uint8)
    expected = np.asarray(Image.fromarray(noise).resize((41, 32), Image.Resampling.BICUBIC))[:, 4:36]
    # Without antialiasing, noise would differ by about 40.
    assert difference(Resizer(32, "crop")(as_picture(noise)), expected).mean() < 3


def test_pad_is_black_and_centred():
    square = Resizer(32, "pad")(as_picture(np.full((40, 80, 3), 200, np.uint8)))
    assert not square[:8].any() and not square[24:].any()
    assert difference(square[8:24], np.full((16, 32, 3), 200)).max() <= 1


def test_fitted_box():
    assert fitted_box(100, 60, "crop") == (20, 0, 80, 60)
    assert fitted_box(100, 60, "squash") == (0, 0, 100, 60)
    assert fitted_box(100, 60, "pad") == (0, -20, 100, 80)


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
def test_any_window_shows_that_part_of_the_fitted_box(fit):
    random, resizer = np.random.default_rng(0), Resizer(64, fit)
    for seed in range(40):
        width, height = (int(side) for side in random.integers(40, 200, 2))
        rgb = smooth(width, height, seed)
        sides = random.uniform(0.05, 1, 2)
        corner = random.uniform(0, 1 - sides)
        window = np.array([corner, corner + sides])
        box = np.reshape(fitted_box(width, height, fit), (2, 2))
        region = box[0] + window * (box[1] - box[0]) + 100
        padded = Image.fromarray(np.pad(rgb, ((100, 100), (100, 100), (0, 0))))
        expected = np.asarray(padded.resize((64, 64), Image.Resampling.BICUBIC, box=tuple(region.flat)))
        assert np.median(difference(resizer(as_picture(rgb), tuple(window.flat)), expected)) <= 2
    assert np.array_equal(resizer(as_picture(rgb), (0, 0, 1, 1)), resizer(as_picture(rgb)))
    with pytest.raises(ValueError, match="window"):
        resizer(as_picture(rgb), (0.5, 0, 0.5, 1))


@pytest.mark.parametrize("fit", ["crop", "squash", "pad"])
@pytest.mark.parametrize("shape", [(1, 1), (2, 8192), (8192, 2), (3, 5), (4096, 4096)])
def test_extreme_shapes_still_give_a_square(shape, fit):
    picture = as_picture(np.full((*shape, 3), 90, np.uint8), orientation=Orientation(True, True, False))
    for size in (14, 224):
        square = Resizer(size, fit)(picture)
        assert square.shape == (size, size, 3) and square.flags.c_contiguous and abs(int(square.max()) - 90) <= 1
