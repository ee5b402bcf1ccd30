"""One trainer for any models that share their batches.

Every random draw follows from the seed and the epoch. So a model sees the same batches alone, in a sweep, or
resumed from a checkpoint.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from tmask_cache.data.windows import Batch, Source, Windows
from tmask_cache.errors import UserError
from tmask_cache.system.hardware import to_device
from tmask_cache.system.memory import reusing_freed_memory
from tmask_cache.system.progress import progress
from tmask_cache.train.inference import infer
from tmask_cache.train.learner import Learner
from tmask_cache.train.memory import Pace
from tmask_cache.train.model import Group, Masks, Model, Stack, group_models, stack_in_place
from tmask_cache.train.optimiser import OPTIMISERS, schedule

CHECKPOINT_SECONDS = 10.0
_TRAINING_PER_CHECKPOINT_TIME = 30


@dataclass(frozen=True)
class Lesson:
    """What some models are trained on."""

    training: Source
    labels: np.ndarray
    pace: Pace
    validation: Source | None = None
    validation_labels: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    hard_samples: Callable[[int], np.ndarray] | None = None
    """Given an epoch that has just been trained, the clips that get one more pass."""
    targets: np.ndarray | None = None
    """Soft labels to learn in place of `labels`: float32 [clips, classes]. The curve's loss stays that of `labels`."""


class _Team:
    """A group of models with its optimiser."""

    def __init__(self, group: Group, learners: Sequence[Learner], device: torch.device) -> None:
        self.group, self.learners = group, learners
        state = learners[0].optimiser_state
        if isinstance(group, Stack):
            state = {name: stack_in_place([learner.optimiser_state[name] for learner in learners]) for name in state}
            # All have taken equally many steps, which the optimiser counts once.
            for name in (name for name in state if name.endswith(".step")):
                state[name] = state[name][0]
                for learner in learners:
                    learner.optimiser_state[name] = state[name]
        probe, recipes = group.models[0].probe, [learner.recipe for learner in learners]
        by_factor: dict[float, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in group.weights.items():
            by_factor[probe.rate_factor(name)][name] = weight
        kind, decays = OPTIMISERS[recipes[0].optimiser], [recipe.weight_decay for recipe in recipes]
        self._optimisers = [
            kind(weights, state, probe.decaying(), [factor * recipe.lr for recipe in recipes], decays)
            for factor, weights in by_factor.items()
        ]
        priors = np.stack([learner.prior for learner in learners]).astype(np.float32)
        self._classes = priors.shape[1]
        self._priors = to_device(priors[:, None], device) if priors.any() else None

    def learn(
        self, batch: Batch, labels: Tensor, masks: Masks, update_clips: int, targets: Tensor | None = None
    ) -> list[Tensor]:
        """Add the batch's share of the gradients. Returns each pass's log-probabilities of the labels."""
        found = []
        for clips, logits in self.group.passes(batch, self.group.keep(batch, masks), training=True):
            if logits.shape[-1] != self._classes:
                raise UserError(
                    f"The probe's classifier gives {logits.shape[-1]:,} logits, and there are {self._classes:,} "
                    "classes. Give it `shape.classes` outputs."
                )
            wanted = labels[None, clips, None].expand(logits.shape[0], -1, 1)
            adjusted = logits.detach() if self._priors is None else logits.detach() + self._priors
            log_probabilities = adjusted.log_softmax(-1)
            found.append(log_probabilities.gather(-1, wanted))
            # The cross-entropy's gradient is the probabilities, less the targets: 1 at the label.
            gradient = log_probabilities.exp_()
            if targets is None:
                gradient.scatter_(-1, wanted, found[-1].expm1())
            else:
                gradient.sub_(targets[clips])
            gradient.div_(update_clips)
            if (extra := self.group.models[0].extra_loss(labels[clips])) is None:
                self.group.backward(logits, gradient)
            else:
                torch.autograd.backward([logits, extra.sum() / update_clips], [gradient, None])
        return found

    def update(self, share: float) -> None:
        for optimiser in self._optimisers:
            optimiser.step(share)
        self.forget_gradients()

    def forget_gradients(self) -> None:
        for weight in self.group.weights.values():
            weight.grad = None


class Trainer:
    def __init__(self, learners: Sequence[Learner], lesson: Lesson, device: torch.device) -> None:
        self._learners, self._lesson, self._device = learners, lesson, device
        self._recipe = learners[0].recipe
        self._active: Sequence[Learner] = ()
        self._teams: list[_Team] = []

    def fit(self, what: str, after_epoch: Callable[[Learner], None] = lambda learner: None) -> None:
        """Train to the last epoch, and leave each model with its best epoch's weights."""
        lesson, epochs = self._lesson, self._recipe.epochs
        first = min(len(learner.curve) for learner in self._learners)
        due = time.monotonic() + CHECKPOINT_SECONDS
        with (
            reusing_freed_memory(self._device),
            progress(f"Training {what}", (epochs - first) * len(lesson.labels), "clips") as advance,
        ):
            for epoch in range(first, epochs):
                active = [learner for learner in self._learners if len(learner.curve) == epoch and not learner.diverged]
                if not active:
                    continue
                entries = self.train_epoch(active, epoch, advance)
                groups = [team.group for team in self._teams]
                outputs = infer(groups, lesson.validation, lesson.pace, middle_only=True) if lesson.validation else {}
                for learner in active:
                    logits = outputs[learner.model].logits if outputs else None
                    learner.end_epoch(entries[learner], logits, lesson.validation_labels)
                    after_epoch(learner)
                if (began := time.monotonic()) >= due:
                    for learner in active:
                        learner.save_checkpoint()
                    ended = time.monotonic()
                    due = ended + max(CHECKPOINT_SECONDS, _TRAINING_PER_CHECKPOINT_TIME * (ended - began))
        for learner in self._learners:
            learner.take_best()

    def train_epoch(
        self, learners: Sequence[Learner], epoch: int, advance: Callable[[int], None] = lambda count: None
    ) -> dict[Learner, dict[str, float]]:
        """One pass over the clips. Returns each learner's line of its curve."""
        began, recipe, lesson = time.perf_counter(), self._recipe, self._lesson
        if learners != self._active:
            of_model: dict[Model, Learner] = {learner.model: learner for learner in learners}
            self._teams.clear()
            for group in group_models(list(of_model), lesson.pace.scratch):
                self._teams.append(_Team(group, [of_model[model] for model in group.models], self._device))
            self._active = learners
        windows = lesson.training.epoch(recipe.seed, epoch)
        updates = windows.split(recipe.batch_size, lesson.pace.never_alone)
        shares = [schedule(epoch * len(updates) + n, recipe.epochs * len(updates)) for n in range(len(updates))]
        entries = {learner: {"train_loss": loss} for learner, loss in self._train(updates, shares, advance).items()}
        if lesson.hard_samples:
            hard = windows[np.isin(windows.clips, lesson.hard_samples(epoch))]
            if updates := hard.split(recipe.batch_size):
                self._train(updates, shares[:1] * len(updates), lambda count: None)
            entries = {learner: entry | {"hard_samples": len(hard)} for learner, entry in entries.items()}
        for learner in learners:
            learner.seconds += time.perf_counter() - began
        return entries

    def _train(
        self, updates: list[Windows], shares: list[float], advance: Callable[[int], None]
    ) -> dict[Learner, float]:
        """Each learner's mean loss. `shares` are those of the peak learning rate."""
        teams, lesson, targets = self._teams, self._lesson, self._lesson.targets
        losses: list[list[list[Tensor]]] = []
        for learner in self._active:
            learner.model.probe.train()

        def train_the_rest() -> None:
            for team in teams:
                team.forget_gradients()
            pace = lesson.pace
            loads = [update.split(pace.clips_at_once, pace.never_alone) for update in updates[len(losses) :]]
            with closing(lesson.training.load([windows for pieces in loads for windows in pieces])) as batches:
                for pieces in loads:
                    count, found = len(updates[len(losses)]), [list[Tensor]() for _ in teams]
                    for windows, batch in zip(pieces, batches, strict=False):
                        labels, masks = to_device(lesson.labels[windows.clips], self._device), Masks()
                        soft = None if targets is None else to_device(targets[windows.clips], self._device)
                        for team, so_far in zip(teams, found, strict=True):
                            so_far += team.learn(batch, labels, masks, count, soft)
                    for team in teams:
                        team.update(shares[len(losses)])
                    losses.append(found)
                    advance(count)
                next(batches, None)  # A source that is closed before its end gives up its buffers.

        lesson.pace.persist(train_the_rest)
        # The only wait for the device in an epoch.
        means = (
            -torch.cat([part for update in of_team for part in update], 1).mean((1, 2))
            for of_team in zip(*losses, strict=True)
        )
        return {
            learner: loss
            for team, mean in zip(teams, means, strict=True)
            for learner, loss in zip(team.learners, mean.tolist(), strict=True)
        }
