"""One trainer for 1..n probes that share their batches.

Every random draw follows from the seed and the epoch. So a probe sees the same batches alone, in a sweep, or
resumed from a checkpoint.
"""

import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tmask_cache.data.batches import Batch, Batches, Windows
from tmask_cache.data.clip_set import ClipSet
from tmask_cache.system.hardware import to_device
from tmask_cache.system.progress import log, progress
from tmask_cache.train.heads import TOKENS_PER_PASS, masks_of, passes
from tmask_cache.train.inference import infer
from tmask_cache.train.learner import Learner
from tmask_cache.train.optimiser import schedule

CHECKPOINT_SECONDS = 10.0
_TRAINING_PER_CHECKPOINT_TIME = 30


def epoch_windows(clips: ClipSet, seed: int, epoch: int) -> Windows:
    """Every clip once, shuffled, each with a random window of a random variant."""
    random, pools = np.random.default_rng([seed, epoch]), clips.pools
    order = random.permutation(len(clips))
    starts = pools.firsts + random.integers(pools.sizes - pools.window + 1)
    seeds = random.integers(2**32, size=len(clips))
    starts += random.integers(len(clips.rows), size=len(clips)) * len(pools.frames)
    return Windows(order, starts[order], seeds)


class Trainer:
    """The learners agree in seed, epochs and batch size. At most `clips_at_once` clips are in memory together."""

    def __init__(
        self,
        learners: Sequence[Learner],
        batches: Batches,
        labels: np.ndarray,
        clips_at_once: int,
        device: torch.device,
    ) -> None:
        self._learners, self._batches, self._labels, self._device = learners, batches, labels, device
        self._settings, self._clips_at_once = learners[0].settings, clips_at_once
        self._tokens_per_pass = TOKENS_PER_PASS[device.type]

    def fit(self, validation: Batches | None, validation_labels: np.ndarray) -> None:
        """Train to the last epoch, and leave each probe with its best epoch's weights."""
        settings, learners = self._settings, self._learners
        first = min(len(learner.curve) for learner in learners)
        due = time.monotonic() + CHECKPOINT_SECONDS
        what = f"Training {len(learners)} probes" if len(learners) > 1 else f"Training {settings.probe}"
        with progress(what, (settings.epochs - first) * len(self._labels), "clips") as advance:
            for epoch in range(first, settings.epochs):
                active = [learner for learner in learners if len(learner.curve) == epoch and not learner.diverged]
                if not active:
                    continue
                losses = self.train_epoch(active, epoch, advance)
                logits: list[np.ndarray | None] = [None] * len(active)
                if validation:
                    heads = [learner.head for learner in active]
                    logits = [
                        o.logits for o in infer(heads, validation, settings.seed, self._clips_at_once, middle_only=True)
                    ]
                for learner, loss, own in zip(active, losses, logits, strict=True):
                    learner.end_epoch(loss, own, validation_labels)
                if (began := time.monotonic()) >= due:
                    for learner in active:
                        learner.save_checkpoint()
                    ended = time.monotonic()
                    due = ended + max(CHECKPOINT_SECONDS, _TRAINING_PER_CHECKPOINT_TIME * (ended - began))
        for learner in learners:
            learner.head.probe.load_state_dict(learner.best)

    def train_epoch(self, learners: Sequence[Learner], epoch: int, advance: Callable[[int], None]) -> list[float]:
        """One pass over the clips. Returns each learner's mean loss."""
        began, settings = time.perf_counter(), self._settings
        updates = epoch_windows(self._batches.clips, settings.seed, epoch).split(settings.batch_size)
        loads = [update.split(self._clips_at_once) for update in updates]
        batches = self._batches.load(windows for update in loads for windows in update)
        losses: list[list[torch.Tensor]] = [[] for _ in learners]
        for learner in learners:
            learner.head.probe.train()
        for number, update in enumerate(updates):
            for load in range(len(loads[number])):
                windows, batch = next(batches)
                self._accumulate(learners, windows, batch, len(update), losses, may_retry=load == 0)
            share = schedule(epoch * len(updates) + number, settings.epochs * len(updates))
            for learner in learners:
                assert learner.settings.lr is not None
                learner.optimiser.step(learner.settings.lr * share)
            advance(len(update))
        # The only wait for the device in an epoch.
        means = [torch.stack(own).sum().item() / len(self._labels) for own in losses]
        for learner in learners:
            learner.seconds += time.perf_counter() - began
        return means

    def _accumulate(
        self,
        learners: Sequence[Learner],
        windows: Windows,
        batch: Batch,
        update_clips: int,
        losses: list[list[torch.Tensor]],
        may_retry: bool,
    ) -> None:
        heads = [learner.head for learner in learners]
        labels, masks = to_device(self._labels[windows.clips], self._device), masks_of(heads, batch)

        # A function, so that a failed attempt's graph is freed with its variables before the next one begins.
        def attempt() -> list[tuple[int, torch.Tensor]]:
            found = []
            for results in passes(heads, batch, masks, self._tokens_per_pass):
                own = [learners[number].loss(embeddings, labels[clips]) for number, clips, embeddings in results]
                (sum(own[1:], own[0]) / update_clips).backward()
                found += [(number, loss.detach()) for (number, _, _), loss in zip(results, own, strict=True)]
            return found

        while True:
            try:
                found = attempt()
                break
            except torch.OutOfMemoryError:
                if not may_retry or self._tokens_per_pass < 2:
                    raise
                self._tokens_per_pass //= 2
                log.info(f"The device ran out of memory. Going on with {self._tokens_per_pass:,} tokens at a time.")
                for learner in learners:
                    learner.optimiser.forget_gradients()
        for number, loss in found:
            losses[number].append(loss)
