import av
import numpy as np
import pytest
from PIL import Image

from tests.video.videos import ffmpeg
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.grey import measure_range
from tmask_cache.video.pixels import Picture, upright
from tmask_cache.video.timeline import Timeline, scan_with_traits


def scene(background=7900, square=8200):
    values = np.full((40, 50), background, np.uint16)
    values[10:20, 10:20] = square
    return values


def measured(*frames):
    return measure_range(Picture(av.VideoFrame.from_ndarray(values, format="gray16le")) for values in frames)


def test_the_range_is_that_of_the_readings_with_a_margin():
    assert measured(scene()) == (7870, 8230)
    assert measured(scene(500, 501)) == (468, 533)
    assert measured(scene(0, 65535)) is None


def test_holes_stuck_pixels_and_an_odd_frame_leave_the_range_alone():
    spoilt = scene()
    spoilt[25:] = 0
    spoilt[:5] = 65535
    spoilt[7:24:4, 25::4] = 30_000
    assert measured(*[spoilt] * 7, scene(100, 60_000)) == (7870, 8230)


@pytest.mark.parametrize("name", ["1.png", "1.tif", "1.pgm", "gray16le.mkv", "gray12le.mkv", "gray16be.nut"])
def test_a_range_maps_to_black_and_white_in_every_format(name, tmp_path):
    values = np.arange(1000, 1000 + 18 * 22, dtype=np.uint16).reshape(18, 22)
    if name[0] == "1":
        Image.fromarray(values).save(tmp_path / name)
        path = tmp_path
    else:
        path, layout = tmp_path / name, name[:-4]
        raw = values.astype(">u2" if layout.endswith("be") else "<u2").tobytes()
        codec = "ffv1" if name.endswith("mkv") else "rawvideo"
        ffmpeg(f"-f rawvideo -pix_fmt {layout} -s 22x18 -i - -c:v {codec}", path, stdin=raw)
    timeline, traits = scan_with_traits(path)
    with FrameReader(path, Timeline(timeline.microseconds, timeline.seek, (1050, 1305))) as reader:
        pixels = upright(next(reader.read([0])))
    assert traits.deep_grey
    np.testing.assert_array_equal(pixels, (values.astype(int) - 1050).clip(0, 255)[..., None].repeat(3, -1))
