import gc
import re
import struct
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest

from tests.video.videos import H264, HEVC, MPEG4, VP9, drawn_number, ffmpeg, ffmpeg_frames, make_video
from tmask_cache.errors import VideoError
from tmask_cache.video.container import VideoFile
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.pixels import Resizer, upright
from tmask_cache.video.timeline import Timeline, scan

OPEN_GOP = f"{H264} -x264-params open-gop=1"
VARIABLE = "-vf settb=1/1000,setpts=N*20+floor(N/10)*170 -enc_time_base 1/1000"


def encoded(options):
    return lambda path: make_video(path, options=options)


def copied(options, suffix, before="", after=""):
    def make(path):
        source = make_video(path.with_name(f"source{suffix}"), options=options)
        ffmpeg(before, "-i", source, "-c copy", after, path)

    return make


def joined(first, second):
    def make(path):
        parts = [make_video(path.with_name(f"{n}.ts"), 50, options) for n, options in enumerate((first, second))]
        listing = path.with_name("list.txt")
        listing.write_text("".join(f"file '{part}'\n" for part in parts))
        ffmpeg("-f concat -safe 0 -i", listing, "-c copy", path)

    return make


def patched(options, marker, offset, data):
    def make(path):
        content = bytearray(make_video(path, options=options).read_bytes())
        at = content.rindex(marker) + offset
        content[at : at + len(data)] = data
        path.write_bytes(content)

    return make


def restarted_clock(path):
    make_video(path)
    path.write_bytes(path.read_bytes() * 2)


CASES = {
    "b-frames.mp4": encoded(H264),
    "b-frames.mov": encoded(H264),
    "b-frames.mkv": encoded(H264),
    "b-frames.avi": encoded(H264),
    "b-frames.ts": encoded(H264),
    "b-frames.m2ts": encoded(H264),
    "b-frames.flv": encoded(H264),
    "no-b-frames.mp4": encoded(f"{H264} -bf 0"),
    "one-gop.mp4": encoded(f"{H264} -g 500"),
    "slices.mp4": encoded(f"{H264} -slices 3"),
    "fragmented.mp4": encoded(f"{H264} -movflags frag_keyframe+empty_moov"),
    "latin-1-title.mkv": patched(f"{H264} -metadata title=Tuer", b"Tuer", 1, b"\xfc"),
    "no-index.mkv": encoded(f"{H264} -live 1"),
    "interlaced.mp4": encoded(f"{H264} -flags +ildct"),
    "open-gop.mp4": encoded(OPEN_GOP),
    "open-gop.mkv": encoded(OPEN_GOP),
    "open-gop.ts": encoded(OPEN_GOP),
    "intra-refresh.mp4": encoded(f"{H264} -bf 0 -x264-params intra-refresh=1"),
    "all-flagged-key.mp4": patched(H264, b"stss", 0, b"free"),
    "hevc-open-gop.mp4": encoded(HEVC),
    "hevc-open-gop.mkv": encoded(HEVC),
    "hevc-open-gop.ts": encoded(HEVC),
    "hevc-closed-gop.mp4": encoded(f"{HEVC}:open-gop=0:radl=2"),
    "hevc-layers.mp4": encoded(f"{HEVC}:temporal-layers=1"),
    "vp9.webm": encoded(VP9),
    "vp9.mp4": encoded(VP9),
    "vp8.webm": encoded("-c:v libvpx -g 12 -deadline realtime"),
    "av1.mkv": encoded("-c:v libaom-av1 -pix_fmt yuv420p -g 12 -cpu-used 8 -usage realtime"),
    "mpeg4.avi": encoded(MPEG4),
    "mpeg4.mp4": encoded(MPEG4),
    "xvid-packed.avi": encoded("-c:v libxvid -q:v 3 -g 12 -bf 2"),
    "mpeg2.mpg": encoded("-c:v mpeg2video -q:v 3 -g 12 -bf 2"),
    "mjpeg.avi": encoded("-c:v mjpeg -q:v 3"),
    "mjpeg.mov": encoded("-c:v mjpeg -q:v 3"),
    "ffv1.mkv": encoded("-c:v ffv1 -g 12"),
    "raw.avi": encoded("-c:v rawvideo -pix_fmt bgr24"),
    "raw.y4m": encoded("-pix_fmt yuv420p"),
    "variable-rate.mp4": encoded(f"{H264} {VARIABLE}"),
    "variable-rate.webm": encoded(f"{VP9} {VARIABLE}"),
    "late-start.mp4": encoded(f"{H264} -output_ts_offset 7.5"),
    "late-start.mkv": encoded(f"{H264} -output_ts_offset 7.5"),
    "clock-wraps.ts": encoded(f"{H264} -output_ts_offset 95441"),
    "clock-restarts.ts": restarted_clock,
    "duplicate-stamps.mkv": copied(f"{H264} -bf 0", ".mkv", after="-bsf:v setts=ts=floor(N/2)*66"),
    "stamps-in-stored-order.mkv": copied(H264, ".mkv", after="-bsf:v setts=ts=N*33"),
    "no-stamps.h264": encoded(H264),
    "no-stamps.hevc": encoded(HEVC),
    "dropped-frames.avi": encoded("-c:v mjpeg -q:v 3 -vf setpts=PTS*3"),
    "header-says-444.avi": patched(MPEG4, b"strh", 40, struct.pack("<I", 444)),
    "header-says-101.avi": patched(MPEG4, b"strh", 40, struct.pack("<I", 101)),
    "header-says-0.avi": patched(MPEG4, b"strh", 40, struct.pack("<I", 0)),
    "edit-list.mp4": copied(H264, ".mp4", before="-ss 0.57", after="-t 2.2"),
    "edit-list-open-gop.mp4": copied(OPEN_GOP, ".mp4", before="-ss 0.57"),
    "edit-list-hevc.mp4": copied(HEVC, ".mp4", before="-ss 0.57"),
    "edit-list-ends-early.mp4": patched(H264, b"elst", 12, struct.pack(">I", 2100)),
    "cut-open-gop.mkv": copied(OPEN_GOP, ".mp4", before="-ss 0.57"),
    "cut-hevc.mkv": copied(HEVC, ".mp4", before="-ss 0.57"),
    "starts-between-keys.ts": copied(H264, ".ts", after="-ss 0.2 -copyinkf"),
    "parameters-change.mp4": joined(H264, f"{H264} -coder 0 -qp 30"),
}
# The containers' key flags promise a start that is not one, so the reader has to give up seeking.
FALSE_KEYS = ("intra-refresh.mp4", "all-flagged-key.mp4")


@pytest.fixture
def decoded_packets(monkeypatch):
    numbers = []
    decode = VideoFile.decode
    monkeypatch.setattr(VideoFile, "decode", lambda self, packet, n: numbers.append(n) or decode(self, packet, n))
    return numbers


def sequential(path):
    frames = []
    with av.open(path) as container:
        for packet in container.demux(video=0):
            try:
                frames += [frame.to_ndarray(format="rgb24", threads=1) for frame in packet.decode()]
            except av.InvalidDataError:
                assert not frames
    return frames


@pytest.mark.parametrize("name", CASES)
def test_any_access_pattern_gives_the_frames_of_a_sequential_decode(name, tmp_path, decoded_packets):
    path = tmp_path / name
    CASES[name](path)
    theirs, exact = ffmpeg_frames(path), sequential(path)
    scanned = scan(path)
    timeline = Timeline(scanned.microseconds.copy(), scanned.seek)
    count = len(theirs)
    assert len(timeline.microseconds) == count > 50
    assert timeline.microseconds[0] == 0 and (np.diff(timeline.microseconds) > 0).all()

    random = np.random.default_rng(0)
    for threads in (1, 3):
        patterns = [[count - 1], range(0, 40, 4), range(37, count, 3), range(count)]
        patterns += [np.sort(random.choice(count, random.integers(1, 12), replace=False)) for _ in range(8)]
        with FrameReader(path, timeline, threads) as reader:
            for frames in patterns:
                for number, picture in zip(frames, reader.read(frames), strict=True):
                    rgb = upright(picture)
                    assert drawn_number(rgb) == drawn_number(theirs[number])
                    # The program and PyAV are different FFmpeg releases, whose conversions to RGB round differently.
                    assert np.abs(rgb.astype(int) - theirs[number]).mean() < 2
                    assert np.array_equal(rgb, exact[number])
            decoded_packets.clear()
            list(reader.read([count - 5]))
            if threads == 1 and name not in (*FALSE_KEYS, "one-gop.mp4"):
                assert len(decoded_packets) < 30, "the reader gave up seeking"


@pytest.mark.parametrize("options", [H264, HEVC, "-c:v mjpeg"])
def test_unwanted_frames_that_nothing_needs_are_not_decoded(options, tmp_path, decoded_packets):
    path = make_video(tmp_path / "a.mov", options=options)
    with FrameReader(path, scan(path)) as reader:
        decoded_packets.clear()
        assert [drawn_number(upright(p)) for p in reader.read(range(0, 100, 4))] == list(range(0, 100, 4))
    assert len(decoded_packets) < 65


def test_successive_calls_decode_no_packet_twice(tmp_path, decoded_packets):
    path = make_video(tmp_path / "a.mp4", options=f"{H264} -g 500")
    with FrameReader(path, scan(path)) as reader:
        decoded_packets.clear()
        numbers = [drawn_number(upright(p)) for start in range(0, 96, 6) for p in reader.read([start, start + 5])]
    assert numbers == [start + step for start in range(0, 96, 6) for step in (0, 5)]
    assert len(decoded_packets) == len(set(decoded_packets))


def test_an_abandoned_read_does_not_disturb_the_next(tmp_path):
    path = make_video(tmp_path / "a.mp4")
    with FrameReader(path, scan(path), threads=3) as reader:
        for first in range(0, 90, 7):
            next(reader.read([first, 99]))
            assert drawn_number(upright(next(reader.read([first + 1])))) == first + 1


def test_readers_in_several_threads_agree(tmp_path):
    path = make_video(tmp_path / "a.mp4")
    timeline = scan(path)

    def numbers(start):
        with FrameReader(path, timeline) as reader:
            return [drawn_number(upright(picture)) for picture in reader.read(range(start, 100, 4))]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(numbers, range(4))) == [list(range(start, 100, 4)) for start in range(4)]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [("h264.mp4", H264), ("hevc.mp4", f"{HEVC}:hash=1"), ("mpeg4.avi", MPEG4), ("h264.mkv", H264)],
)
def test_a_corrupt_frame_is_an_error_and_is_never_concealed(name, options, threads, tmp_path):
    path = make_video(tmp_path / name, options=options)
    with av.open(path) as container:
        data = [bytes(packet) for packet in container.demux(video=0) if packet.is_keyframe][4]
    half = len(data) // 2
    path.write_bytes(path.read_bytes().replace(data, data[:half] + bytes(len(data) - half)))
    with pytest.raises(VideoError, match=f"{re.escape(name)} is damaged"), FrameReader(path, scan(path), threads) as r:
        list(r.read([54]))


def test_a_timeline_of_another_video_is_refused(tmp_path):
    timeline = scan(make_video(tmp_path / "a.mp4"))
    other = make_video(tmp_path / "b.mp4", options=f"{H264} -g 7")
    with FrameReader(other, timeline) as reader, pytest.raises(VideoError, match="has changed since it was scanned"):
        list(reader.read([60]))


def test_bad_requests_and_bad_indexes_are_refused(tmp_path):
    path = make_video(tmp_path / "a.mp4", 10)
    timeline = scan(path)
    with FrameReader(path, timeline) as reader:
        assert list(reader.read([])) == []
        for frames in ([10], [-1, 2]):
            with pytest.raises(VideoError, match="its frames are 0 to 9"):
                reader.read(frames)
        with pytest.raises(ValueError, match="ascending"):
            reader.read([3, 3])
    for seek in (timeline.seek[:-5], timeline.seek.replace(b"seek 1", b"seek 0")):
        with pytest.raises(VideoError, match="seek index"):
            FrameReader(path, Timeline(timeline.microseconds, seek))
    path.unlink()
    with FrameReader(path, timeline) as reader, pytest.raises(VideoError, match="does not exist"):
        list(reader.read([0]))


def test_frames_are_freed_without_waiting_for_the_garbage_collector(tmp_path):
    path = make_video(tmp_path / "a.mp4", 300)
    resizer = Resizer(32, "crop")
    with FrameReader(path, scan(path)) as reader:
        gc.collect()
        gc.disable()
        try:
            before = sum(type(item) is av.VideoFrame for item in gc.get_objects())
            for picture in reader.read(range(300)):
                resizer(picture)
            assert sum(type(item) is av.VideoFrame for item in gc.get_objects()) - before < 10
        finally:
            gc.enable()
