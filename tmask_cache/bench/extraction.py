"""Extraction and decoding, against PyAV, transformers and ONNX Runtime as they come."""

import importlib.util
import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch import Tensor

from tmask_cache.backbones.backbone import Backbone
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
from tmask_cache.system.progress import log
from tmask_cache.system.resources import cores

STRIDE = 4
# DINOv2-B at 224 pixels: 12 blocks on 257 tokens of width 768, and the patch embedding.
FLOPS_PER_FRAME = 2 * (12 * 257 * (12 * 768**2 + 2 * 257 * 768) + 256 * 588 * 768)
_DECODED_PER_CORE = 960
_SPARSE_PERIOD = 480
_EARLY_LAYER = 6
_FRAMES_PER_CLIP = len(range(0, CLIP_FRAMES, STRIDE))


def _frames(rig: Rig) -> int:
    """To extract in each repeat."""
    return 32 if rig.small else (4096 if rig.quick else 8192) if rig.device.type == "cuda" else 64


def make_video(folder: Path, rig: Rig) -> Path:
    path = folder / "video.mp4"
    if not path.exists():
        size = (128, 96) if rig.small else (1280, 1024)
        cabin_like_video(path, max(_frames(rig) * STRIDE, _DECODED_PER_CORE), *size)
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
    """Loading the model is left out on all sides. Ours includes hashing the video and writing the cache."""
    import transformers

    folder = video.parent / "model"
    random_dinov2(folder, rig.small)
    backbone = load_backbone(str(folder), Encoding().image_size)
    whole, early = (_warm_encoder(backbone, layer, rig) for layer in (None, min(_EARLY_LAYER, backbone.blocks)))
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder).to(rig.device)
    clips, low = max(1, _frames(rig) // 20 // _FRAMES_PER_CLIP), has_bfloat16(rig.device)

    def library(images: Tensor) -> Tensor:
        return model(images.to(rig.device)).last_hidden_state.cpu()

    @torch.no_grad()
    def plain(encode: Callable[[Tensor], object], windows: Sequence[slice], autocast: bool = False) -> None:
        with av.open(str(video)) as container, torch.autocast(rig.device.type, torch.bfloat16, enabled=autocast):
            container.streams.video[0].codec_context.thread_type = "AUTO"
            pictures = container.decode(video=0)
            for _ in range(clips):
                images = [picture.to_image() for picture in itertools.islice(pictures, 0, CLIP_FRAMES, STRIDE)]
                for window in windows:
                    encode(processor(images[window], return_tensors="pt").pixel_values)

    with torch.no_grad():
        library(torch.zeros(1, 3, 224, 224))
    pixels = torch.zeros(_frames(rig) // 4, 224, 224, 3, dtype=torch.uint8, device=rig.device)
    rates = {
        "whole": rig.rate(_frames(rig), lambda: _extract(video, whole, _frames(rig))),
        "library": rig.rate(clips * _FRAMES_PER_CLIP, lambda: plain(library, [slice(None)])),
        "early": rig.rate(_frames(rig), lambda: _extract(video, early, _frames(rig))),
        "alone": rig.rate(len(pixels), lambda: whole.start(pixels)()),
    }
    if not rig.quick:
        rates["windows"] = rig.rate(clips, lambda: plain(library, [slice(at, at + 16) for at in (0, 3, 7)], low))
        if onnx := _onnx_runtime(model, folder / "model.onnx", rig.device):
            rates["onnx"] = rig.rate(clips * _FRAMES_PER_CLIP, lambda: plain(onnx, [slice(None)]))
    found = dict(zip(rates, rig.in_turn(list(rates.values())), strict=True))

    defaults = "PyAV and transformers at their defaults"
    yield Row("extract", "frames/s", found["whole"], found["library"], defaults)
    yield Row(f"extract --layer {_EARLY_LAYER}", "frames/s", found["early"], found["library"], defaults)
    if "onnx" in found:
        yield Row("extract, against ONNX Runtime", "frames/s", found["whole"], found["onnx"], "ONNX Runtime in float32")
    if "windows" in found:
        each = f"transformers{' under bfloat16 autocast' * low}, each window encoded"
        yield Row(
            "extract, three-window test clips", "clips/s", found["whole"] / _FRAMES_PER_CLIP, found["windows"], each
        )
    yield Row("backbone and quantising alone", "frames/s", found["alone"])


def _warm_encoder(backbone: Backbone, layer: int | None, rig: Rig) -> Encoder:
    identity = backbone.identity(Encoding().changed(layer=layer, precision=backbone_precision("auto", rig.device)))
    encoder = Encoder(backbone, identity, rig.device)
    encoder.start(torch.zeros(1, identity.image_size, identity.image_size, 3, dtype=torch.uint8))()
    return encoder


def _extract(video: Path, encoder: Encoder, frames: int) -> None:
    layout = Layout.new(video.parent / "caches/cache", encoder.identity)
    shutil.rmtree(layout.path, ignore_errors=True)
    create_cache(layout)
    source = identify(video.name, video)
    register(layout.path, [source], Sampling())
    keys = make_keys(source.id, 0, STRIDE * np.arange(frames))
    work = encode_frames([layout.path], keys, {source.id: (video, source)}, [encoder], lambda count: None)
    assert work.frames_encoded == frames


def _onnx_runtime(model: Any, file: Path, device: torch.device) -> Callable[[Tensor], object] | None:
    """The model as an exported graph for one clip's frames, with ONNX Runtime's default optimisations."""
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime", "onnxscript"))):
        log.warning("The ONNX Runtime baseline is left out. `pip install 'tmask-cache[bench]'` adds it.")
        return None
    import onnxruntime

    provider = f"{device.type.upper()}ExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        log.warning(f"The ONNX Runtime baseline is left out, since this build of it cannot use {device.type}.")
        return None
    torch.onnx.export(model, (torch.zeros(_FRAMES_PER_CLIP, 3, 224, 224, device=device),), file, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(file, options, [provider])
    return lambda images: session.run(None, {"pixel_values": images.numpy()})
