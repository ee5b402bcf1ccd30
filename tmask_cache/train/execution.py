"""Carrying out planned runs: finished ones are reused, and the rest train in groups that share their batches."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np
import torch
from filelock import FileLock, Timeout

from tmask_cache.data.batches import Batches
from tmask_cache.data.clips import Data
from tmask_cache.probes.base import Shape
from tmask_cache.probes.catalogue import build_probe, probe_class
from tmask_cache.runs.metrics import label_numbers
from tmask_cache.runs.record import CHECKPOINT, PREDICTIONS, RECORD, WEIGHTS, Run, read_run, write_curve
from tmask_cache.system.files import clear_partials
from tmask_cache.system.hardware import DTYPES
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.train.heads import Head, needs_of
from tmask_cache.train.learner import Learner, save_tensors
from tmask_cache.train.memory import clips_at_once, probe_bytes, working_bytes
from tmask_cache.train.planning import Planned
from tmask_cache.train.scoring import load_head, score_runs
from tmask_cache.train.thresholds import middle_windows
from tmask_cache.train.trainer import Trainer

_CLIPS_FOR_RMS = 4


def finished(plan: Planned) -> Run | None:
    """The run, if it has been trained and has been scored on the test clips as they are now."""
    if not (plan.folder / RECORD).exists():
        return None
    run = read_run(plan.folder)
    annotations = all(plan.data.view_digests.get(view) == own for view, own in run.manifest.items())
    whole = run.test is None or (plan.folder / PREDICTIONS).exists()
    return run if run.status == "diverged" or (run.test_data == plan.test.digest and annotations and whole) else None


def sharing_batches(plans: Sequence[Planned]) -> list[list[Planned]]:
    groups: dict[object, list[Planned]] = defaultdict(list)
    for plan in plans:
        # Probes that read no patches have nothing to share with the others, and are far quicker without them.
        groups[plan.batch_key, probe_class(plan.settings.probe).reads_patches].append(plan)
    return list(groups.values())


def execute(plans: Sequence[Planned], device: torch.device, memory_gb: float | None) -> list[Run]:
    """Any number of processes may execute the same plans at once. Each run is trained by one of them."""
    pending = [plan for plan in {plan.folder: plan for plan in plans}.values() if not finished(plan)]
    while pending:
        for group in sharing_batches(pending):
            shape = data_shape(group[0].data)
            for some in _fitting(group, shape, Budget.measure(device, memory_gb)):
                with contextlib.ExitStack() as locks:
                    if own := [plan for plan in some if _lock(plan, locks) and not finished(plan)]:
                        _complete(own, shape, device, memory_gb)
        if pending := [plan for plan in pending if not finished(plan)]:
            log.info(f"Waiting for another process, which has {pending[0].folder.name} in hand.")
            with FileLock(pending[0].folder / ".lock"):
                pass
    return [read_run(plan.folder) for plan in plans]


def data_shape(data: Data) -> Shape:
    clips = np.linspace(0, len(data.train.clips) - 1, _CLIPS_FOR_RMS).astype(int)
    rms = np.mean([np.square(tokens.numpy(), dtype=np.float64).mean() for tokens in middle_windows(data, clips)]) ** 0.5
    identity = data.cache.identity
    return Shape(data.sampling.frames, identity.patches, identity.dim, len(data.classes), float(rms) or 1.0)


def _median_seconds(data: Data) -> float:
    clips = data.train.clips
    times = (data.cache.videos[name].microseconds for name in clips.table["video"].to_pylist())
    frame_seconds = np.array([own[-1] / max(len(own) - 1, 1) / 1e6 for own in times])
    return float(np.median((clips.ends - clips.starts) * frame_seconds))


def _lock(plan: Planned, locks: contextlib.ExitStack) -> bool:
    plan.folder.mkdir(parents=True, exist_ok=True)
    try:
        locks.enter_context(FileLock(plan.folder / ".lock", blocking=False))
    except Timeout:
        return False
    clear_partials(plan.folder)
    return True


def _fitting(group: list[Planned], shape: Shape, budget: Budget) -> Iterator[list[Planned]]:
    """Cut a group where its probes would take more than a third of the memory."""
    clips = clips_at_once(shape, group[0].settings.batch_size, budget)
    sizes = {name: probe_bytes(build_probe(name, shape), shape, clips) for name in {p.settings.probe for p in group}}
    some: list[Planned] = []
    for plan in group:
        if some and sum(sizes[other.settings.probe] for other in (*some, plan)) > budget.on_device // 3:
            yield some
            some = []
        some.append(plan)
    yield some


def _complete(plans: list[Planned], shape: Shape, device: torch.device, memory_gb: float | None) -> None:
    if untrained := [plan for plan in plans if not (plan.folder / RECORD).exists()]:
        _train(untrained, shape, Budget.measure(device, memory_gb))
    for plan in plans:
        (plan.folder / CHECKPOINT).unlink(missing_ok=True)
    runs = [run for plan in plans if (run := read_run(plan.folder)).status == "done"]
    if runs:
        heads = [load_head(run, device) for run in runs]
        score_runs(runs, heads, plans[0].data, plans[0].test, Budget.measure(device, memory_gb))


def _train(plans: list[Planned], shape: Shape, budget: Budget) -> None:
    """Leaves each run with its weights and a record that has no scores yet."""
    data, settings, device = plans[0].data, plans[0].settings, budget.device
    labels = label_numbers(data.train.clips.labels, data.classes)
    learners = []
    for plan in plans:
        own = plan.settings
        head = Head(build_probe(own.probe, shape, own.seed), own.mask, plan.tau, own.train_queries)
        learners.append(Learner(head, own, np.bincount(labels), device, plan.folder / CHECKPOINT))
    heads = [learner.head for learner in learners]
    at_once = clips_at_once(shape, settings.batch_size, budget) if heads[0].probe.reads_patches else settings.batch_size
    budget.reserve(working_bytes([head.probe for head in heads], shape, at_once, device))

    began, how = time.perf_counter(), (needs_of(heads), DTYPES[settings.precision], device, budget)
    batches = Batches(data.cache, data.augmented(settings.augment, settings.flip), *how)
    for learner in learners:
        learner.seconds += time.perf_counter() - began
    validation = Batches(data.cache, data.val.clips, *how) if len(data.val.clips) else None
    log.info(
        f"Training on {len(labels):,} clips of {', '.join(data.train_views)} in {len(data.classes)} classes, "
        f"on {device} in {settings.precision}, with tokens {batches.place}."
        + ("" if validation else " There are no validation clips, so the last epoch is kept.")
    )
    Trainer(learners, batches, labels, at_once, device).fit(
        validation, label_numbers(data.val.clips.labels, data.classes)
    )

    for plan, learner in zip(plans, learners, strict=True):
        write_curve(plan.folder, learner.curve)
        if not learner.diverged:
            save_tensors(plan.folder / WEIGHTS, learner.best)
        run = Run(
            folder=plan.folder,
            status="diverged" if learner.diverged else "done",
            settings=plan.settings.model_dump(mode="json"),
            classes=data.classes,
            class_counts=np.bincount(labels).tolist(),
            manifest={view: data.view_digests[view] for view in data.train_views},
            cache_fingerprint=data.cache.identity.fingerprint,
            cache_identity=asdict(data.cache.identity),
            training_data=data.training_digest,
            tau=plan.tau,
            threshold=plan.threshold.name if plan.threshold else None,
            token_rms=shape.token_rms,
            clip_seconds=_median_seconds(data),
            parameters=sum(parameter.numel() for parameter in learner.head.probe.parameters()),
            best_epoch=None if learner.diverged else learner.best_epoch,
            train_clips_per_second=len(learner.curve) * len(labels) / learner.seconds,
            left_out={"train": data.train.total_left_out, "val": data.val.total_left_out},
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        )
        run.save()
