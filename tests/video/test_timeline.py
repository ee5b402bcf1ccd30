import os
import struct

import av
import numpy as np
import pytest

from tests.video.videos import H264, HEVC, MPEG4, VP9, ffmpeg, make_video
from tmask_cache.errors import VideoError
from tmask_cache.manifest.footage import source_files
from tmask_cache.video import container
from tmask_cache.video.container import VideoFile
from tmask_cache.video.stamps import frame_times
from tmask_cache.video.timeline import scan

nan = np.nan


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", H264),
        ("late.mp4", f"{H264} -output_ts_offset 7.5"),
        ("a.mkv", HEVC),
        ("a.ts", H264),
        ("h264.avi", H264),
        ("mpeg4.avi", MPEG4),
        ("a.webm", VP9),
        ("a.h264", H264),
        ("a.hevc", HEVC),
    ],
)
def test_a_constant_rate_gives_even_times_from_zero(name, options, tmp_path):
    times = scan(make_video(tmp_path / name, 40, options, fps=20)).microseconds
    assert times.dtype == np.int64
    assert times.tolist() == [50_000 * number for number in range(40)]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_variable_rate_keeps_its_times(name, tmp_path):
    options = f"{H264} -vf settb=1/1000,setpts=N*20+floor(N/10)*170 -enc_time_base 1/1000"
    times = scan(make_video(tmp_path / name, 40, options)).microseconds
    assert times.tolist() == [20_000 * number + 170_000 * (number // 10) for number in range(40)]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([5], [0]),
        ([nan, nan, nan], [0, 100, 200]),
        ([3, 3, 3], [0, 100, 200]),
        ([0, 0, 0.08, 0.08, 0.16, 0.16], [0, 40, 80, 120, 160, 200]),
        ([nan, 1.04, 1.08, nan, 1.16, nan], [0, 40, 80, 120, 160, 200]),
        ([0, 0.04, 0.08, 0.07, 0.16, 0.2, 0.24], [0, 40, 80, 120, 160, 200, 240]),
        ([9, 9.04, 9.08, 0, 0.04], [0, 40, 80, 120, 160]),
        ([0, 0.04, 2, 2.04], [0, 40, 2000, 2040]),
    ],
)
def test_faulty_stamps_are_repaired(seconds, expected):
    assert frame_times(np.array(seconds, float), fps=10).tolist() == [1000 * time for time in expected]


def test_any_stamps_give_strictly_increasing_times():
    random = np.random.default_rng(0)
    for _ in range(300):
        seconds = random.integers(0, 8, random.integers(1, 30)) * random.choice([1e-7, 0.04, 100])
        seconds[random.random(len(seconds)) < 0.3] = nan
        times = frame_times(seconds, 30)
        assert len(times) == len(seconds) and times[0] == 0 and (np.diff(times) > 0).all()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("options", [H264, f"{H264} -bf 0", HEVC])
def test_ordinary_files_are_scanned_without_decoding_them(name, options, tmp_path, monkeypatch):
    path = make_video(tmp_path / name, 300, options)
    decoded, decode = [], VideoFile.decode
    monkeypatch.setattr(VideoFile, "decode", lambda self, packet, n: decoded.append(n) or decode(self, packet, n))
    timeline = scan(path)
    assert len(timeline.microseconds) == 300 and len(decoded) < 20
    assert len(timeline.seek) < 12 * 300


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("faststart.mp4", f"{H264} -movflags faststart"),
        ("index-last.mp4", H264),
        ("fragmented.mp4", f"{H264} -movflags frag_keyframe+empty_moov"),
        ("a.mkv", H264),
        ("live.webm", f"{VP9} -live 1"),
        ("a.avi", MPEG4),
        ("a.ts", H264),
        ("a.m2ts", H264),
        ("a.flv", H264),
        ("a.y4m", "-pix_fmt yuv420p"),
    ],
)
def test_a_truncated_file_is_refused(name, options, tmp_path):
    path = make_video(tmp_path / name, options=options)
    content = path.read_bytes()
    with av.open(path) as video:
        packet = [packet for packet in video.demux(video=0) if packet.size > 50 and packet.is_keyframe][4]
    path.write_bytes(content[: packet.pos + 40])
    with pytest.raises(VideoError, match=f"{name} .*truncated"):
        scan(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_cut_at_any_byte_is_refused(name, tmp_path):
    path = make_video(tmp_path / name, 20, H264 + " -movflags faststart" * (name == "a.mp4"))
    content = path.read_bytes()
    for length in [*range(1, 60), *range(60, len(content) - 10, 23)]:
        path.write_bytes(content[:length])
        with pytest.raises(VideoError, match=name):
            scan(path)


def test_an_mp4_whose_data_has_no_stated_length_is_checked_against_its_index(tmp_path):
    path = make_video(tmp_path / "a.mp4", options=f"{H264} -movflags faststart")
    with av.open(path) as video:
        boundary = list(video.demux(video=0))[50].pos
    content = bytearray(path.read_bytes())
    struct.pack_into(">I", content, content.index(b"mdat") - 4, 0)
    path.write_bytes(content)
    assert len(scan(path).microseconds) == 100
    path.write_bytes(content[:boundary])
    with pytest.raises(VideoError, match="truncated"):
        scan(path)


def test_a_hole_in_an_mkv_is_refused(tmp_path):
    path = make_video(tmp_path / "a.mkv", options=f"{H264} -cluster_size_limit 1000")
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 2000] = bytes(2000)
    path.write_bytes(content)
    with pytest.raises(VideoError, match="damaged"):
        scan(path)


@pytest.mark.parametrize("name", ["zeroed.ts", "removed.ts", "zeroed.avi"])
def test_a_lost_frame_is_refused_because_it_would_renumber_the_rest(name, tmp_path):
    path = make_video(tmp_path / name, options=f"{H264} -bf 0")
    with av.open(path) as video:
        start, end = (packet.pos for packet in list(video.demux(video=0))[47:49])
    if name == "zeroed.avi":
        start, end = start - 8, start
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(end - start) * name.startswith("zeroed") + content[end:])
    with pytest.raises(VideoError, match="damaged"):
        scan(path)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_longer_audio_and_trailing_bytes_are_not_truncation(name, tmp_path):
    path = tmp_path / name
    ffmpeg("-f lavfi -i sine=d=3 -i", make_video(tmp_path / "silent.mp4", 20), "-map 0 -map 1 -c:v copy -c:a aac", path)
    path.write_bytes(path.read_bytes() + b"a camera's own trailer, which is not a box")
    assert len(scan(path).microseconds) == 20


@pytest.mark.parametrize("muxer", ["avi", "matroska"])
def test_a_file_written_to_a_pipe_is_whole(muxer, tmp_path):
    path = tmp_path / "piped"
    path.write_bytes(ffmpeg("-i", make_video(tmp_path / "a.avi", 20, "-c:v mjpeg"), f"-c copy -f {muxer} -"))
    assert len(scan(path).microseconds) == 20


def test_what_is_not_a_video_is_refused_with_the_cause(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "page.mp4").write_text("<html>404</html>")
    os.mkfifo(tmp_path / "pipe.mp4")
    ffmpeg("-f lavfi -i sine=d=0.2", tmp_path / "audio.mp4")
    ffmpeg("-f lavfi -i sine=d=0.2", tmp_path / "audio.wav")
    ffmpeg("-f lavfi -i testsrc=s=32x32 -frames:v 1", tmp_path / "cover.png")
    cover = ("-i", tmp_path / "cover.png", "-map 0 -map 1 -c copy -disposition:v attached_pic")
    ffmpeg("-i", tmp_path / "audio.mp4", *cover, tmp_path / "cover.mp4")
    causes = {
        "missing.mp4": "does not exist",
        "empty.mp4": "is empty",
        "page.mp4": "is not a video",
        "pipe.mp4": "is not a regular file",
        "audio.mp4": ".* only audio",
        "audio.wav": ".* only audio",
        "cover.mp4": ".* only audio",
    }
    for name, cause in causes.items():
        with pytest.raises(VideoError, match=f"{name} {cause}"):
            scan(tmp_path / name)


@pytest.mark.parametrize("name", ["concat:x.mp4", "pipe:0.mp4", "%03d.mp4", "-é 映像?.mp4"])
def test_a_name_is_only_ever_a_file_name(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = make_video(tmp_path / name, 5).relative_to(tmp_path)
    assert source_files(path) == [path]
    assert len(scan(path).microseconds) == 5


def test_playlists_are_refused(tmp_path):
    make_video(tmp_path / "a.ts", 5)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.ts\n")
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n")
    for name in ("list.mp4", "list.m3u8"):
        with pytest.raises(VideoError, match="not a playlist"):
            scan(tmp_path / name)


def test_limits_are_stated(tmp_path, monkeypatch):
    with pytest.raises(VideoError, match="8200x16; the limit is 8192"):
        scan(make_video(tmp_path / "wide.mp4", 1, width=8200, height=16))
    monkeypatch.setattr(container, "MAX_VIDEO_FRAMES", 10)
    with pytest.raises(VideoError, match="over 10 frames"):
        scan(make_video(tmp_path / "long.mp4", 11))


@pytest.mark.parametrize(("name", "options"), [("a.mp4", H264), ("a.mkv", HEVC), ("a.avi", MPEG4), ("a.webm", VP9)])
def test_one_frame_is_a_video(name, options, tmp_path):
    assert scan(make_video(tmp_path / name, 1, options)).microseconds.tolist() == [0]
