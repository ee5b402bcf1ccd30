"""Whole training steps from the cache, against textbook probes on tokens that are already in memory."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tmask_cache.bench import textbook
from tmask_cache.bench.synthetic import CLASSES, TAU, token_workspace
from tmask_cache.bench.timing import Rate, Rig, Row
from tmask_cache.data.batches import clip_source
from tmask_cache.data.clips import CachedClips
from tmask_cache.probes.base import Shape
from tmask_cache.probes.catalogue import build_probe
from tmask_cache.settings import DataSettings, ProbeSettings
from tmask_cache.system.hardware import DTYPES, has_bfloat16, training_precision
from tmask_cache.system.memory import Budget, reusing_freed_memory
from tmask_cache.tmask.rules import Mask
from tmask_cache.train.learner import Learner, Recipe
from tmask_cache.train.memory import plan_pace
from tmask_cache.train.model import Model, needs_of
from tmask_cache.train.thresholds import middle_windows
from tmask_cache.train.trainer import Lesson, Trainer

BATCH = ProbeSettings().batch_size
SWEEP = 20
QUERIES = 256
_TEXTBOOK: dict[str, Callable[..., Tensor]] = {
    "attn": textbook.textbook_attn,
    "self-attn": textbook.textbook_self_attn,
    "step": textbook.textbook_step,
    "linear": lambda probe, tokens, keep: textbook.textbook_linear(probe, tokens, tokens[:, :, 0]),
}


def paper_shape(rig: Rig) -> Shape:
    return Shape(16, 4, 64, CLASSES) if rig.small else Shape(16, 256, 768, CLASSES)


def paper_shaped_data(folder: Path, rig: Rig) -> CachedClips:
    """One batch on a CPU. A GPU gets several, so that its queue fills."""
    shape, clips = paper_shape(rig), BATCH * (8 if rig.device.type == "cuda" else 1)
    return CachedClips(token_workspace(folder, {"view": {"train": clips}}, shape.patches, shape.dim), DataSettings())


def our_steps(data: CachedClips, rig: Rig, name: str, probes: int = 1, queries: int | None = None) -> Rate:
    """Clips per second in epochs after the first, which also measures each frame's distances.

    The probes of a sweep differ in their learning rates.
    """
    shape, clips, precision = paper_shape(rig), data.train.clips, training_precision("auto", rig.device)
    models = [Model(build_probe(name, shape, n), Mask("tmask", {}, TAU), queries, 0, precision) for n in range(probes)]
    recipes = [Recipe(0, 60, BATCH, 1e-4 / (1 + number), 0.05) for number in range(probes)]
    learners = [Learner(*pair, np.ones(CLASSES), rig.device) for pair in zip(models, recipes, strict=True)]
    budget = Budget.measure(rig.device, None)
    pace = plan_pace(models, shape, BATCH, budget)
    source = clip_source(data.cache, clips, needs_of(models), DTYPES[precision], rig.device, budget)
    trainer = Trainer(learners, Lesson(source, data.labels(clips), pace), rig.device)
    cheap = queries or not models[0].probe.attends_between_tokens
    epochs = 3 if cheap and probes == 1 else 1
    # Every window's distances, without the cost of training on them.
    for epoch in range(epochs):
        for _ in source.load(source.epoch(0, epoch).split(pace.clips_at_once)):
            pass

    def rate() -> float:
        with reusing_freed_memory(rig.device):
            if cheap or rig.device.type != "cpu":
                trainer.train_epoch(learners, 0)
            return epochs * len(clips) / rig.seconds(lambda: [trainer.train_epoch(learners, e) for e in range(epochs)])

    return rate


def textbook_steps(data: CachedClips, rig: Rig, name: str, probes: int = 1) -> tuple[Rate, str]:
    """Clips per second at the faster precision, which is also returned. The masks are given for free.

    On a CPU a batch is accumulated from passes of eight clips, of which one is timed.
    """
    clips = BATCH if rig.device.type == "cuda" or name == "linear" else 8
    exact = torch.stack(list(middle_windows(data, np.arange(BATCH)))).to(rig.device)
    keep, labels = textbook.textbook_mask(exact, TAU), torch.arange(BATCH, device=rig.device) % CLASSES
    models: list[Any] = [build_probe(name, paper_shape(rig), seed).to(rig.device) for seed in range(probes)]
    optimiser = torch.optim.AdamW([p for model in models for p in model.parameters()], 1e-4, fused=True)

    def rate(tokens: Tensor, count: int, models: list[Any]) -> float:
        def one_pass() -> None:
            drawn = torch.randperm(BATCH, device=rig.device)[:count]
            batch = tokens.index_select(0, drawn)
            for model in models:
                with torch.autocast(rig.device.type, torch.bfloat16, enabled=batch.dtype == torch.bfloat16):
                    loss = F.cross_entropy(_TEXTBOOK[name](model, batch, keep[drawn]), labels[drawn])
                loss.backward()

        per_clip = rig.seconds(one_pass) / count + rig.seconds(optimiser.step) / BATCH
        optimiser.zero_grad()
        return 1 / per_clip

    options = [exact, exact.bfloat16()] if has_bfloat16(rig.device) else [exact]
    trial = clips if clips == BATCH else 1
    tokens = max(options, key=lambda own: max(rate(own, trial, models[:1]) for _ in range(2)))
    return lambda: rate(tokens, clips, models), str(tokens.dtype).removeprefix("torch.")


def training_rows(data: CachedClips, rig: Rig) -> Iterator[Row]:
    for probes, work in ((1, "attn"), (SWEEP, f"{SWEEP} attn probes in a sweep")):
        plain, precision = textbook_steps(data, rig, "attn", probes)
        ours, baseline = rig.in_turn([our_steps(data, rig, "attn", probes), plain])
        yield Row(work, "clips/s", ours, baseline, f"{probes} textbook probe{'s' * (probes > 1)}, {precision}")
    for name in ("step", "self-attn"):
        plain, precision = textbook_steps(data, rig, name)
        contenders = {
            f"{name}, exact": our_steps(data, rig, name),
            f"{name}, {QUERIES} queries": our_steps(data, rig, name, queries=QUERIES),
        }
        baseline, *rates = rig.in_turn([plain, *contenders.values()])
        for work, ours in zip(contenders, rates, strict=True):
            yield Row(work, "clips/s", ours, baseline, f"textbook probe, {precision}")
    ours, baseline = rig.in_turn([our_steps(data, rig, "tempo"), our_steps(data, rig, "step")])
    yield Row("tempo", "clips/s", ours, baseline, "our exact step")
