"""Decoding on many threads and on NVDEC. The oracle is one software decoder that reads each video from its start."""

import logging
import os
import threading
from contextlib import closing

import av
import numpy as np
import pytest
import torch
from PIL import Image

from tests.cache.contents import contents, leftovers
from tests.video.videos import H264, HEVC, MPEG4, make_video
from tmask_cache.cache import layout
from tmask_cache.cache.index import make_keys
from tmask_cache.cache.settings import Encoding
from tmask_cache.errors import VideoError
from tmask_cache.extract import decoder, feed
from tmask_cache.extract.decoder import Decoder, GpuDecoder
from tmask_cache.extract.feed import Feed
from tmask_cache.extract.sources import identify
from tmask_cache.video import decode, nvdec
from tmask_cache.video.container import VideoFile
from tmask_cache.video.pixels import Picture, Resizer

CPU = torch.device("cpu")
SQUARES = [(32, "crop"), (48, "pad")]
KINDS = {
    "h264": H264,
    "full range": H264.replace("yuv420p", "yuvj420p"),
    "bt709": f"{H264} -colorspace bt709 -color_primaries bt709 -color_trc bt709 -chroma_sample_location topleft",
    "hevc 10 bits": HEVC.replace("yuv420p", "yuv420p10le"),
}


def source(path, count=100, options=H264, **size):
    return path, identify(path.name, make_video(path, count, options, **size))


def plainly(path, frames, square):
    with av.open(str(path)) as container:
        return np.stack([Resizer(*square)(Picture(frame)) for frame in container.decode(video=0)])[frames]


def check_fills(reader, path, video, squares=SQUARES):
    for frames in (np.arange(40, 70, 3), np.arange(1, 30, 2)):
        pixels = [np.zeros((len(frames), size, size, 3), np.uint8) for size, _ in squares]
        reader.fill(path, video, make_keys(video.id, 0, frames), pixels)
        for found, square in zip(pixels, squares, strict=True):
            np.testing.assert_array_equal(found, plainly(path, frames, square))


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch, caplog):
    monkeypatch.setattr(decoder, "_checks", {})
    caplog.set_level(logging.INFO, "tmask_cache")


@pytest.fixture
def no_cuda(monkeypatch):
    monkeypatch.setattr(decoder, "make_current", lambda device: None)
    monkeypatch.setattr(nvdec, "_FEWEST_PIXELS", 0)


@pytest.fixture
def stand_in(monkeypatch, no_cuda):
    """Software decoding that gives NVDEC's layouts. `spoil(path, frame)` sees each frame that it gives."""

    class StandIn(VideoFile):
        frames = 0
        spoil = staticmethod(lambda path, frame: None)

        def __init__(self, path, threads=1, hwaccel=None):
            super().__init__(path, threads)
            self.accelerated = hwaccel is not None

        def decode(self, packet, number):
            return [self.given(frame) for frame in super().decode(packet, number)]

        def drain(self):
            return [self.given(frame) for frame in super().drain()]

        def given(self, frame):
            if self.accelerated:
                interleaved, levels = "p010le" if "10" in frame.format.name else "nv12", frame.color_range
                frame = frame.reformat(format=interleaved, src_color_range=levels, dst_color_range=levels)
                StandIn.frames += 1
                self.spoil(self.path, frame)
            return frame

    monkeypatch.setattr(decode, "VideoFile", StandIn)
    return StandIn


@pytest.fixture
def many_cores(monkeypatch):
    """The CPU is fed as a GPU would be, on a machine of 48 cores."""
    monkeypatch.setattr(feed, "cores", lambda: 48)
    monkeypatch.setattr(feed, "_CORES_PER_DECODER_ON_CPU", 1)
    monkeypatch.setattr(feed, "_PART_FRAMES", 4)


def gpu_decoder(squares=SQUARES, device=CPU):
    return closing(GpuDecoder(squares, threading.Event(), device))


@pytest.mark.parametrize("kind", KINDS)
def test_nvdecs_layouts_give_the_very_same_pixels(tmp_path, stand_in, caplog, kind):
    squares = [*SQUARES, (96, "pad")]  # The last is not scaled, which is another route through swscale.
    with gpu_decoder(squares) as reader:
        check_fills(reader, *source(tmp_path / "a.mp4", options=KINDS[kind]), squares)
    assert stand_in.frames > 25 and not caplog.text


def test_nvdec_steps_aside_only_for_the_kind_of_stream_on_which_it_differs(tmp_path, stand_in, caplog):
    def blacken(path, frame):
        if path.stem == "hevc":
            frame.planes[0].update(bytes(frame.planes[0].buffer_size))

    stand_in.spoil = staticmethod(blacken)
    used = []
    with gpu_decoder() as reader:
        for name, options, count in (("hevc", HEVC, 80), ("hevc2", HEVC, 81), ("mpeg4", MPEG4, 80), ("h264", H264, 80)):
            stand_in.frames = 0
            check_fills(reader, *source(tmp_path / f"{name}.mp4", count, options))
            used.append(stand_in.frames > 0)
    assert used == [True, False, False, True]
    (note,) = caplog.messages
    assert "NVDEC for hevc" in note and "differs" in note


def test_software_takes_over_when_nvdec_fails_after_its_check(tmp_path, stand_in, caplog):
    def fail(path, frame):
        if frame.pts < 30 and stand_in.frames > 40:
            raise av.error.ExternalError(-1, "lost")

    stand_in.spoil = staticmethod(fail)
    with gpu_decoder() as reader:
        check_fills(reader, *source(tmp_path / "a.mp4"))
    assert "failed on" in caplog.text


def test_zeroed_bytes_are_refused_although_nvdec_would_conceal_them(tmp_path, stand_in, caplog, monkeypatch):
    path = make_video(tmp_path / "a.mp4")
    with av.open(path) as container:
        data = [bytes(packet) for packet in container.demux(video=0) if packet.is_keyframe][7]
    half = len(data) // 2
    path.write_bytes(path.read_bytes().replace(data, data[:half] + bytes(len(data) - half)))
    video, given = identify(path.name, path), stand_in.given

    def concealed(self, frame):
        if not (self.accelerated and frame.is_corrupt):
            return given(self, frame)
        patched = av.VideoFrame.from_ndarray(frame.to_ndarray(), frame.format.name)
        patched.pts, patched.key_frame = frame.pts, frame.key_frame
        return given(self, patched)

    monkeypatch.setattr(stand_in, "given", concealed)
    with gpu_decoder() as reader:
        check_fills(reader, path, video)
        with pytest.raises(VideoError, match="is damaged"):
            reader.fill(path, video, make_keys(video.id, 0, np.array([86])), [np.empty((1, n, n, 3)) for n in (32, 48)])
    assert stand_in.frames and not caplog.text


def test_nvdec_goes_on_after_zeros_that_software_finds_harmless(tmp_path, stand_in, caplog):
    path = make_video(tmp_path / "a.h264")
    with av.open(path) as container:
        data = [bytes(packet) for packet in container.demux(video=0)][20]
    path.write_bytes(path.read_bytes().replace(data, data + bytes(32)))  # A bare stream may be padded so.
    with gpu_decoder() as reader:
        check_fills(reader, path, identify(path.name, path))
    assert stand_in.frames and not caplog.text


@pytest.mark.parametrize("moment", ["before", "meanwhile"])
def test_a_folder_is_listed_once_and_a_changed_image_is_still_noticed(tmp_path, monkeypatch, moment):
    for number in range(12):
        Image.new("L", (8, 8), number).save(tmp_path / f"{number}.png")
    video, listings, listdir = identify("a", tmp_path), [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda folder: listings.append(folder) or listdir(folder))
    fed = Feed({video.id: (tmp_path, video)}, Encoding(image_size=14), CPU)
    for number in range(11 if moment == "meanwhile" else 0):
        assert (fed.decode(make_keys(video.id, 0, np.array([number]))).pixels == number).all()
    Image.new("RGB", (8, 8), "red").save(tmp_path / "11.png")
    decoded = fed.decode(make_keys(video.id, 0, np.array([11])))
    assert "changed while it was being read" in decoded.failures[video.id] and not len(decoded.keys)
    assert listings == [tmp_path]


@pytest.mark.skipif(torch.cuda.is_available(), reason="NVDEC would work")
def test_nvdec_steps_aside_where_ffmpeg_cannot_open_it(tmp_path, no_cuda, caplog):
    with gpu_decoder() as reader:
        check_fills(reader, *source(tmp_path / "a.mp4"))
    (note,) = caplog.messages
    assert "NVDEC for h264" in note and "not a video" not in note


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_real_nvdec_passes_its_check_beside_pytorch(tmp_path, caplog, kind):
    device = torch.ones(1, device="cuda").device
    path, video = source(tmp_path / "a.mp4", 80, KINDS[kind], width=1280, height=720)
    with gpu_decoder(device=device) as reader, feed.ThreadPoolExecutor(1) as thread:
        thread.submit(check_fills, reader, path, video).result()
    assert len(decoder._checks) == 1 and not caplog.text


@pytest.mark.gpu
def test_real_nvdec_works_beside_a_software_thread(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(feed, "cores", lambda: 1)
    path, video = source(tmp_path / "a.mp4", 300, width=640, height=480)
    pieces = np.array_split(make_keys(video.id, 0, np.arange(300)), 3)
    decoded = Feed({video.id: (path, video)}, Encoding(), torch.device("cuda:0")).ahead(pieces, 3)
    pixels = torch.cat([piece.pixels for piece in decoded])
    assert pixels.is_cuda and decoder._checks and not caplog.text
    np.testing.assert_array_equal(pixels.cpu(), plainly(path, slice(None), (224, Encoding().fit)))


def test_one_piece_of_one_video_keeps_more_than_32_decoders_busy(tmp_path, many_cores, stand_in, monkeypatch):
    path, video = source(tmp_path / "a.mp4", 12 * 51)
    monkeypatch.setattr(feed, "gpu_decoders", lambda device: 3)
    together, fill = threading.Barrier(51, timeout=60), Feed._fill
    monkeypatch.setattr(Feed, "_fill", lambda *given: (together.wait(), fill(*given))[1])
    frames, encodings = np.arange(0, 12 * 51, 2), [Encoding(image_size=size, fit=fit) for size, fit in SQUARES]
    (decoded,) = Feed({video.id: (path, video)}, encodings, CPU).ahead([make_keys(video.id, 0, frames)], 1)
    assert stand_in.frames
    for pixels, square in zip(decoded.squares, SQUARES, strict=True):
        np.testing.assert_array_equal(pixels, plainly(path, frames, square))


def test_a_video_with_one_key_frame_is_read_once_by_ffmpegs_threads(tmp_path, many_cores, monkeypatch):
    path, video = source(tmp_path / "a.mp4", 100, H264.replace("-g 12", "-g 999"))
    opened = []
    monkeypatch.setattr(decode, "VideoFile", lambda *given: opened.append(given[1]) or VideoFile(*given))
    fed = Feed({video.id: (path, video)}, Encoding(image_size=32), CPU)
    decoded = fed.ahead(np.array_split(make_keys(video.id, 0, np.arange(100)), 10), fed.pieces_ahead(10))
    pixels = torch.cat([piece.pixels for piece in decoded])
    np.testing.assert_array_equal(pixels, plainly(path, slice(None), (32, Encoding().fit)))
    assert opened == [16]


def test_what_is_decoded_ahead_is_bounded_and_stops_when_closed(tmp_path, many_cores, monkeypatch):
    path, video = source(tmp_path / "a.mp4", 600)
    fed, threads = Feed({video.id: (path, video)}, Encoding(), CPU), threading.active_count()
    monkeypatch.setattr(feed, "free_memory", lambda cap: 10**12)
    assert (fed.pieces_ahead(256), fed.pieces_ahead(4096)) == (25, 3)
    monkeypatch.setattr(feed, "free_memory", lambda cap: 10**9)
    assert fed.pieces_ahead(256) == 6
    pieces = iter(np.array_split(make_keys(video.id, 0, np.arange(600)), 60))
    with closing(fed.ahead(pieces, 6)) as decoded:
        next(decoded)
    assert len(list(pieces)) == 60 - 7 and threading.active_count() == threads


def test_the_devices_thread_never_waits_for_a_sync_and_claims_share_theirs(world, many_cores, monkeypatch):
    expected = contents(world.cache)
    monkeypatch.setattr(layout, "_MOST_SHARD_ROWS", 8)
    world.without_caches()
    synced, fsync, fill = [], os.fsync, Decoder.fill

    def filling(*given):
        synced.append("decoding")
        fill(*given)

    monkeypatch.setattr(os, "fsync", lambda file: synced.append(threading.current_thread()) or fsync(file))
    monkeypatch.setattr(Decoder, "fill", filling)
    world.extract()
    assert contents(world.cache) == expected and not leftovers(world.cache)
    later = [thread for thread in synced[synced.index("decoding") :] if thread != "decoding"]
    # Writing a shard takes eight: four files, and each one's folder.
    assert threading.main_thread() not in later and 8 <= len(later) / (len(expected) // 8) < 10
