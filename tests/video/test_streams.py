import pytest

from tests.video.videos import H264, HEVC, MPEG4, drawn_number, ffmpeg, make_video
from tmask_cache.errors import VideoError
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.pixels import upright
from tmask_cache.video.timeline import scan, scan_with_traits


def still_first(path, default):
    still, film = (make_video(path.with_name(f"{count}.mp4"), count) for count in (1, 20))
    ffmpeg("-i", still, "-i", film, f"-map 0 -map 1 -c copy -disposition 0 -disposition:{default} default", path)
    return path


@pytest.mark.parametrize(("name", "default"), [("a.mkv", 1), ("a.mp4", 1), ("a.mp4", 0)])
def test_the_film_is_taken_and_not_the_still_before_it(name, default, tmp_path):
    path = still_first(tmp_path / name, default)
    timeline, traits = scan_with_traits(path)
    with FrameReader(path, timeline) as reader:
        assert [drawn_number(upright(picture)) for picture in reader.read([0, 13, 19])] == [0, 13, 19]
    assert (len(timeline.microseconds), traits.frames) == (20, "stream 1")


def test_a_still_that_is_the_default_does_not_pass_for_the_video(tmp_path):
    with pytest.raises(VideoError, match="its main one is a still"):
        scan(still_first(tmp_path / "a.mkv", 0))


@pytest.mark.parametrize(
    ("name", "options", "nominal"),
    [
        ("a.h264", H264, None),
        ("a.m4v", f"{MPEG4} -f m4v", None),
        ("a.avi", "-c:v mjpeg", None),
        ("a.mjpeg", "", 25),
        ("a.hevc", f"{HEVC}:vui-timing-info=0", 25),
    ],
)
def test_a_rate_that_ffmpeg_made_up_is_known_as_such(name, options, nominal, tmp_path):
    timeline, traits = scan_with_traits(make_video(tmp_path / name, 4, options, fps=10))
    assert (traits.nominal_fps, timeline.microseconds[1]) == (nominal, 1e6 / (nominal or 10))


@pytest.mark.parametrize(
    ("name", "options"), [("a.dv", "-s 720x576 -pix_fmt yuv420p"), ("MOV001.MOD", "-c:v mpeg2video -f vob")]
)
def test_camcorder_files_are_read(name, options, tmp_path):
    path = make_video(tmp_path / name, 5, options, fps=25)
    with FrameReader(path, scan(path)) as reader:
        assert [drawn_number(upright(picture)) for picture in reader.read([1, 4])] == [1, 4]
