"""A network's whole training step against its bare passes, and the pixel cache against decoding each clip again."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import numpy as np
from torch.nn import functional as F

from tmask_cache.bench.synthetic import CLASSES, CLIP_FRAMES, FPS, cabin_like_video
from tmask_cache.bench.timing import Rate, Rig, Row
from tmask_cache.cache.settings import PIXELS
from tmask_cache.data.clips import CachedClips
from tmask_cache.data.pixel_batches import Augmentation, PixelBatches
from tmask_cache.extract.job import extract_tokens
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.finetune.networks.methods import METHODS, RANDOM
from tmask_cache.finetune.planner import NetworkPlanner
from tmask_cache.finetune.settings import FinetuneSettings
from tmask_cache.manifest.importing import import_csv
from tmask_cache.settings import Compute, DataSettings, ProbeSettings
from tmask_cache.system.hardware import to_device
from tmask_cache.system.memory import Budget, reusing_freed_memory
from tmask_cache.system.resources import cores
from tmask_cache.train.learner import Learner
from tmask_cache.train.planner import Planner
from tmask_cache.train.trainer import Trainer
from tmask_cache.workspace import Workspace

_BATCH = ProbeSettings().batch_size
# With one clip of each class, so that an epoch is one short update.
_CLASSES_ON_A_CPU = 2
_EPOCHS_OF_LOADING = 4


def finetune_rows(folder: Path, rig: Rig) -> Iterator[Row]:
    on_gpu = rig.device.type == "cuda" and not rig.small
    clips, classes = (2 * _BATCH, CLASSES) if on_gpu else (4 if rig.small else _BATCH, _CLASSES_ON_A_CPU)
    data = _pixel_data(folder, clips, classes, rig)
    yield from _loading_rows(data, rig)
    if not on_gpu:  # An update of so few clips can only raise the share of everything but the passes.
        small = FinetuneSettings(method="st-adapter", backbone="dinov2-small", weights=RANDOM)
        yield _step_row(data.workspace, rig, small.changed(batch_size=_CLASSES_ON_A_CPU, shots=1))
        return
    for method in ("st-adapter", "video-swin") if rig.quick else METHODS:
        yield _step_row(data.workspace, rig, FinetuneSettings(method=method, weights=RANDOM))


def _pixel_data(folder: Path, clips: int, classes: int, rig: Rig) -> CachedClips:
    """Three-second clips of one video, really extracted."""
    folder.mkdir()
    cabin_like_video(folder / "video.mp4", clips * CLIP_FRAMES, *((128, 96) if rig.small else (1280, 1024)))
    rows = [f"video.mp4,class {n % classes},train,{n * CLIP_FRAMES},{(n + 1) * CLIP_FRAMES}" for n in range(clips)]
    (folder / "clips.csv").write_text("\n".join(["video,label,part,start_frame,end_frame", *rows]))
    workspace, size = Workspace(folder / "workspace"), {"image_size": 28, "frames": 4} if rig.small else {}
    import_csv(folder / "clips.csv", workspace)
    extract_tokens(ExtractSettings(backbone=PIXELS).changed(**size), workspace, Compute(device="cpu"))
    return CachedClips(workspace, DataSettings(backbone=PIXELS))


def _loading_rows(data: CachedClips, rig: Rig) -> Iterator[Row]:
    """Ours has its crops and brightness. The usual loader is spared those, and has every core."""
    clips, size, video = data.train.clips, data.cache.identity.image_size, data.manifest.path("video.mp4")
    budgets = {"held in memory": Budget.measure(rig.device, None), "read from the cache": None}
    sources = [PixelBatches(data.cache, clips, Augmentation(), rig.device, budget) for budget in budgets.values()]

    def ours(source: PixelBatches) -> Rate:
        requests = [some for epoch in range(_EPOCHS_OF_LOADING) for some in source.epoch(0, epoch).split(_BATCH)]
        rate = rig.rate(_EPOCHS_OF_LOADING * len(clips), lambda: sum(1 for _ in source.load(requests)))
        rate()
        return rate

    def decoded(start: int) -> np.ndarray:
        wanted = clips.pools.frames[start : start + clips.pools.window]
        with av.open(str(video)) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            container.seek(int(wanted[0] / FPS / stream.time_base), stream=stream)
            pictures = (picture for picture in container.decode(stream) if round((picture.time or 0) * FPS) in wanted)
            chosen = itertools.islice(pictures, len(wanted))
            return np.stack([picture.to_ndarray(width=size, height=size, format="rgb24") for picture in chosen])

    starts = clips.pools.test_windows()[: 4 * cores(), 1]
    with ThreadPoolExecutor(cores()) as pool, reusing_freed_memory(rig.device):
        usual = rig.rate(len(starts), lambda: to_device(np.stack(list(pool.map(decoded, starts))), rig.device))
        baseline, *rates = rig.in_turn([usual, *map(ours, sources)])
    for where, rate in zip(budgets, rates, strict=True):
        yield Row(f"pixel batches, {where}", "clips/s", rate, baseline, "decoding each clip, on all cores")


def _step_row(workspace: Workspace, rig: Rig, settings: FinetuneSettings) -> Row:
    """The bare side has the same network and passes, with clips that lie ready on the device, and makes no update."""
    plan = NetworkPlanner(Planner(workspace, rig.device)).plan(settings, keep_weights=True)
    (model,), lesson = plan.prepare([plan], Budget.measure(rig.device, None))
    learners = [Learner(model, plan.recipe, np.bincount(lesson.labels), rig.device)]
    trainer, count = Trainer(learners, lesson, rig.device), len(lesson.labels)
    first = lesson.training.epoch(0, 0)[: lesson.pace.clips_at_once]
    (batch,), labels = lesson.training.load([first]), to_device(lesson.labels[first.clips], rig.device)
    passes = count // len(first)

    def bare() -> None:
        for _ in range(passes):
            with model.autocast(rig.device):
                loss, extra = F.cross_entropy(model.probe(batch.tokens), labels), model.probe.extra_loss(labels)
            (loss if extra is None else loss + extra.mean()).backward()
        model.probe.zero_grad()

    with reusing_freed_memory(rig.device):
        whole = rig.rate(count, lambda: trainer.train_epoch(learners, 0))
        whole()
        ours, baseline = rig.in_turn([whole, rig.rate(passes * len(first), bare)])
    work = f"{settings.method} on {plan.identity.backbone}, whole steps"
    return Row(work, "clips/s", ours, baseline, "its bare forward and backward passes")
