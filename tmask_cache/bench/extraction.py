"""Extraction and decoding, against PyAV and transformers as they come."""

import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
import torch

from tmask_cache.backbones.catalogue import load_backbone
from tmask_cache.bench.synthetic import CLIP_FRAMES, cabin_like_video, random_dinov2
from tmask_cache.bench.timing import Rate, Rig, Row
from tmask_cache.cache.index import make_keys
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.settings import Encoding
from tmask_cache.cache.writer import create_cache, register
from tmask_cache.extract.encoder import Encoder
from tmask_cache.extract.feed import Feed
from tmask_cache.extract.loop import encode_frames
from tmask_cache.extract.sources import identify
from tmask_cache.settings import Sampling
from tmask_cache.system.hardware import backbone_precision, has_bfloat16
from tmask_cache.system.resources import cores

STRIDE = 4
# DINOv2-B at 224 pixels: 12 blocks on 257 tokens of width 768, and the patch embedding.
FLOPS_PER_FRAME = 2 * (12 * 257 * (12 * 768**2 + 2 * 257 * 768) + 256 * 588 * 768)
_DECODED_PER_CORE = 960
_SPARSE_PERIOD = 480


def _clips(rig: Rig) -> int:
    return 2 if rig.small else 364 if rig.device.type == "cuda" else 11


def make_video(folder: Path, rig: Rig) -> Path:
    path = folder / "video.mp4"
    if not path.exists():
        size = (128, 96) if rig.small else (1280, 1024)
        cabin_like_video(path, max(_clips(rig) * CLIP_FRAMES, _DECODED_PER_CORE), *size)
    return path


def decoding_rows(video: Path, rig: Rig) -> Iterator[Row]:
    """Every core works through the same stretch of video. Rates are in source frames."""
    source = identify(video.name, video)

    def bare(_: int) -> None:
        with av.open(str(video)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for _frame in itertools.islice(container.decode(video=0), _DECODED_PER_CORE):
                pass

    def ours(frames: np.ndarray) -> Callable[[int], None]:
        def work(_: int) -> None:
            feed = Feed({source.id: (video, source)}, Encoding(), torch.device("cpu"))
            assert len(feed.decode(make_keys(source.id, 0, frames)).keys) == len(frames)
            feed.close()

        return work

    dense = np.arange(0, _DECODED_PER_CORE, STRIDE)
    sparse = dense[(dense + 200) % _SPARSE_PERIOD < CLIP_FRAMES]
    with ThreadPoolExecutor(cores()) as pool:

        def on_all_cores(work: Callable[[int], None]) -> Rate:
            return rig.rate(cores() * _DECODED_PER_CORE, lambda: list(pool.map(work, range(cores()))))

        baseline, *found = rig.in_turn([on_all_cores(work) for work in (bare, ours(dense), ours(sparse))])
    for work, rate in zip(("every fourth frame", "19% of the video annotated"), found, strict=True):
        yield Row(f"decode and resize, {work}", "source frames/s", rate, baseline, "bare decoding on all cores")


def extraction_rows(video: Path, rig: Rig) -> Iterator[Row]:
    """Loading the model is left out on both sides. Ours includes hashing the video and writing the cache."""
    import transformers

    folder = video.parent / "model"
    random_dinov2(folder, rig.small)
    backbone = load_backbone(str(folder), Encoding().image_size)
    identity = backbone.identity(Encoding(precision=backbone_precision("auto", rig.device)))  # type: ignore[arg-type]
    encoder, layout = Encoder(backbone, identity, rig.device), Layout.new(video.parent / "caches/cache", identity)
    wanted = np.arange(0, _clips(rig) * CLIP_FRAMES, STRIDE)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder).to(rig.device)

    def ours() -> None:
        shutil.rmtree(layout.path, ignore_errors=True)
        create_cache(layout)
        source = identify(video.name, video)
        register(layout.path, [source], Sampling())
        keys = make_keys(source.id, 0, wanted)
        assert not encode_frames(
            [layout.path], keys, {source.id: (video, source)}, [encoder], lambda count: None
        ).failures

    @torch.no_grad()
    def plain(clips: int, windows: Sequence[slice], autocast: bool) -> None:
        with av.open(str(video)) as container, torch.autocast(rig.device.type, torch.bfloat16, enabled=autocast):
            container.streams.video[0].codec_context.thread_type = "AUTO"
            pictures = container.decode(video=0)
            for _ in range(clips):
                images = [picture.to_image() for picture in itertools.islice(pictures, 0, CLIP_FRAMES, STRIDE)]
                for window in windows:
                    model(**processor(images[window], return_tensors="pt").to(rig.device)).last_hidden_state.cpu()

    clips, per_clip, low = max(1, _clips(rig) // 20), len(range(0, CLIP_FRAMES, STRIDE)), has_bfloat16(rig.device)
    encoder.start(torch.zeros(1, identity.image_size, identity.image_size, 3, dtype=torch.uint8))()
    frames, defaults, windowed = rig.in_turn(
        [
            rig.rate(len(wanted), ours),
            rig.rate(clips * per_clip, lambda: plain(clips, [slice(None)], False)),
            rig.rate(clips, lambda: plain(clips, [slice(at, at + 16) for at in (0, 3, 7)], low)),
        ]
    )
    yield Row("extract", "frames/s", frames, defaults, "PyAV and transformers at their defaults")
    each_window = f"the same{' under bfloat16 autocast' * low}, each window encoded"
    yield Row("extract, three-window test clips", "clips/s", frames * _clips(rig) / len(wanted), windowed, each_window)
    pixels = torch.zeros(2048 if rig.device.type == "cuda" else 32, 224, 224, 3, dtype=torch.uint8, device=rig.device)
    (alone,) = rig.in_turn([rig.rate(len(pixels), lambda: encoder.start(pixels)())])
    yield Row("backbone and quantising alone", "frames/s", alone)
