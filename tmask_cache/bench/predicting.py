"""`predict`: what the search adds to encoding a video, and how memory grows with its length."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil

from tmask_cache.backbones.catalogue import load_backbone
from tmask_cache.bench.synthetic import CLASSES, FPS, cabin_like_video, random_dinov2
from tmask_cache.bench.timing import Rig, Row
from tmask_cache.cache.settings import Encoding
from tmask_cache.errors import UserError
from tmask_cache.extract.sources import identify
from tmask_cache.predict.labeller import Labeller
from tmask_cache.predict.model import Card, Predictor
from tmask_cache.predict.model_file import write_model_file
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.probes.base import Shape
from tmask_cache.probes.catalogue import build_probe, probe_code
from tmask_cache.probes.motion import motion_widths
from tmask_cache.settings import Sampling
from tmask_cache.system.hardware import backbone_precision, training_precision
from tmask_cache.train.typical_motion import searches_by_motion

_SECONDS_BETWEEN_LOOKS = 0.02


def _predictor(backbone: Path, probe: str, sampling: str, rig: Rig) -> Predictor:
    """Untrained, which takes the same time. Its threshold masks nothing, which is the slowest case."""
    encoding = Encoding().changed(backbone=str(backbone), precision=backbone_precision("auto", rig.device))
    encoding = encoding.changed(image_size=56) if rig.small else encoding
    identity = load_backbone(str(backbone), encoding.image_size).identity(encoding)
    settings = {"probe": probe, "sampling": sampling, "precision": training_precision("auto", rig.device)}
    card = Card(
        name=probe,
        kind="probe",
        classes=[f"class {number}" for number in range(CLASSES)],
        settings=settings,
        code=probe_code(probe),
        cache_identity=asdict(identity),
        tau=0,
        token_rms=1,
        clip_seconds=2,
        clip_range=(1.3, 3),
        mask_seed=0,
        temperature=1,
    )
    if searches_by_motion(card.as_run().identity, identity):
        card = card.model_copy(update={"typical_motion": "01" * sum(motion_widths(Sampling().frames))})
    return Predictor(
        card, build_probe(probe, Shape(Sampling().frames, identity.patches, identity.dim, CLASSES)).state_dict()
    )


def predict_rows(folder: Path, rig: Rig) -> Iterator[Row]:
    path, model = folder / "video.mp4", folder / "model"
    folder.mkdir()
    seconds = 6 if rig.small else 240 if rig.device.type == "cuda" else 12
    cabin_like_video(path, seconds * FPS, *((128, 96) if rig.small else (640, 480)))
    random_dinov2(model, rig.small)
    for sampling in ("spread", "window"):
        yield from _search_rows(path, model, sampling, rig)
    if not (rig.quick or rig.small):
        yield from _memory_rows(folder, rig)


def _search_rows(path: Path, model: Path, sampling: str, rig: Rig) -> Iterator[Row]:
    """The search is timed on rows that were encoded before, and so apart from the encoding."""
    video, settings = identify(path.name, path), PredictSettings()
    probes = ("tempo", "flow", "step")
    labellers = {probe: Labeller(_predictor(model, probe, sampling, rig), rig.device) for probe in probes}
    reader, needed = labellers["tempo"].frames, labellers["tempo"].plan(video.microseconds, settings).needed()
    read, pieces = reader.read, list(reader.read(path, video, needed))
    encoding = rig.median_seconds(lambda: [None for _ in read(path, video, needed)])
    yield Row(f"predict, {sampling}: decode and encode", "frames/s", len(needed) / encoding)
    for probe, labeller in labellers.items():
        labeller.frames.read = lambda *_: (piece for piece in pieces)  # type: ignore[method-assign]
        labeller.label(path, video, settings)
        search = rig.median_seconds(partial(labeller.label, path, video, settings))
        yield Row(f"predict, {sampling}: the search with {probe}", "% of encoding", 100 * search / encoding)


def _memory_rows(folder: Path, rig: Rig) -> Iterator[Row]:
    """With a tiny backbone, so that the long video is quick and the weights hide no growth."""
    tiny, file, path = folder / "tiny", folder / "model.safetensors", folder / "long.mp4"
    random_dinov2(tiny, small=True)
    write_model_file(file, _predictor(tiny, "tempo", "window", rig))
    for minutes in (2, 20):
        cabin_like_video(path, minutes * 60 * FPS, 64, 48)
        words = ["predict", file, path, "--backbone", tiny, "--device", rig.device, "--out", folder]
        yield Row(f"predict: peak memory on {minutes} minutes", "MiB", _peak_bytes(words, folder / "log") / 2**20)


def _peak_bytes(words: list[object], log: Path) -> int:
    """By looking, since the peak that Linux reports for a process includes its parent's."""
    peak = 0
    with log.open("wb") as file:
        process = psutil.Popen([sys.executable, "-m", "tmask_cache", *map(str, words)], stdout=file, stderr=file)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    if process.returncode:
        raise UserError(f"tmask-cache predict failed: {log.read_text(errors='replace')}")
    return peak
