"""Carrying out plans: finished runs are reused, and the rest train in groups that share their batches."""

import contextlib
import itertools
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from filelock import FileLock, Timeout

from tmask_cache.errors import DamagedFile, UserError
from tmask_cache.runs.differences import captions
from tmask_cache.runs.record import CHECKPOINT, CURVE, LOCK, RECORD, WEIGHTS, Run, read_run, versions, write_curve
from tmask_cache.system.files import clear_partials
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.system.tensors import save_tensors
from tmask_cache.train.learner import Learner
from tmask_cache.train.plan import Plan
from tmask_cache.train.tensorboard import live_boards, open_boards
from tmask_cache.train.trainer import Trainer

# Each run that waits to be scored keeps its lock, and so a file, open.
_MOST_HELD = 64


def execute(
    plans: Sequence[Plan],
    device: torch.device,
    memory_gb: float | None,
    worker: int = 0,
    workers: int = 1,
    tensorboard: bool = False,
) -> list[Run]:
    """Any number of processes may execute the same plans at once. Each run is trained by whichever locks it first."""
    distinct = list({plan.folder: plan for plan in plans}.values())
    named = captions({plan.folder: plan.identity for plan in distinct})
    numbers, total = itertools.count(1), sum(not plan.finished() for plan in distinct)

    def complete(pieces: list[list[Plan]]) -> None:
        """Train those of the runs that no other process has, and then score them together."""
        held: list[Plan] = []
        with contextlib.ExitStack() as locks:
            for group in (group for piece in pieces for group in _fitting(piece, Budget.measure(device, memory_gb))):
                locked = [plan for plan in group if _lock_unfinished(plan, locks)]
                for plan in locked if len(distinct) > 1 else ():
                    log.info(f"Run {next(numbers):,} of {total:,}: {named[plan.folder]}")
                if untrained := [plan for plan in locked if not plan.trained()]:
                    _train(untrained, Budget.measure(device, memory_gb), tensorboard)
                for plan in locked:
                    (plan.folder / CHECKPOINT).unlink(missing_ok=True)
                held += locked
                if len(held) >= _MOST_HELD:
                    _score(held, device, memory_gb)
                    held.clear()
                    locks.close()
            _score(held, device, memory_gb)

    for stage in ([plan for plan in distinct if not plan.base], [plan for plan in distinct if plan.base]):
        while pending := [plan for plan in possible(stage) if not plan.finished()]:
            pieces = share_out(pending, workers)
            # Workers start on different pieces, so that they do not split one between them.
            for alike in _sharing_tests(pieces[worker:] + pieces[:worker], workers):
                complete(alike)
            if waiting := next((plan for plan in pending if not plan.finished()), None):
                log.info(f"Waiting for another process, which is training {waiting.folder.name}.")
                with FileLock(waiting.folder / LOCK):
                    pass
    return [read_run(plan.folder) for plan in possible(plans)]


def execute_one(plan: Plan, device: torch.device, memory_gb: float | None, tensorboard: bool = False) -> Run:
    """For a command that makes one run, and fails if that is of no use."""
    if plan.finished():
        log.info(f"{plan.folder.name} has these settings and is finished. Reusing it.")
    if tensorboard:
        open_boards([plan])
    (run,) = execute([plan], device, memory_gb, tensorboard=tensorboard)
    if damage := run.damage():
        raise DamagedFile(damage[0])
    if run.status == "diverged":
        raise UserError(
            f"Training diverged at a learning rate of {plan.recipe.lr:g}, and the run has not been scored. "
            f"Its losses are in {run.folder / CURVE}. Try again with a lower --lr."
        )
    return run


def possible(plans: Sequence[Plan]) -> list[Plan]:
    """A run that diverged has nothing to build on."""
    return [plan for plan in plans if not (plan.base and (run := plan.base.trained()) and run.status == "diverged")]


def share_out(plans: Sequence[Plan], workers: int) -> list[list[Plan]]:
    """Pieces of work, the heavy ones first. Runs that share batches are parted only to keep every worker busy."""
    groups: dict[Hashable, list[Plan]] = defaultdict(list)
    for plan in plans:
        groups[plan.batch_key, plan.heavy and workers > 1].append(plan)
    pieces = []
    for group in groups.values():
        parts = min(len(group), workers if group[0].heavy else -(-workers // len(groups)))
        pieces += [group[part::parts] for part in range(parts)]
    return sorted(pieces, key=lambda piece: not piece[0].heavy)


def _sharing_tests(pieces: list[list[Plan]], workers: int) -> list[list[list[Plan]]]:
    """Pieces that can be scored on one reading of the test clips, which may take longer than their training."""
    alike: dict[Hashable, list[list[Plan]]] = defaultdict(list)
    for piece in pieces:
        keys = {plan.score_key for plan in piece}
        # A light piece that joined a heavy one would go before the other heavy ones.
        alike[keys.pop() if len(keys) == 1 else piece[0].batch_key, piece[0].heavy and workers > 1].append(piece)
    return list(alike.values())


def _fitting(plans: list[Plan], budget: Budget) -> Iterator[list[Plan]]:
    """Cut a group where its models would take more than a third of the memory."""
    group: list[Plan] = []
    size = 0
    for plan in plans:
        added = plan.model_bytes() if len(plans) > 1 else 0
        if group and size + added > budget.on_device // 3:
            yield group
            group, size = [], 0
        group, size = [*group, plan], size + added
    yield group


def _lock_unfinished(plan: Plan, locks: contextlib.ExitStack) -> bool:
    plan.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as lock:
        try:
            lock.enter_context(FileLock(plan.folder / LOCK, blocking=False))
        except Timeout:
            return False
        clear_partials(plan.folder)
        if plan.finished():
            return False
        locks.push(lock.pop_all())
    return True


def _score(plans: list[Plan], device: torch.device, memory_gb: float | None) -> None:
    for group in _fitting(plans, Budget.measure(device, memory_gb)):
        if runs := {plan: run for plan in group if (run := read_run(plan.folder)).status == "done"}:
            group[0].score(runs, Budget.measure(device, memory_gb))


def _train(plans: list[Plan], budget: Budget, tensorboard: bool) -> None:
    """Leaves each run with its weights and a record that has no scores yet."""
    for record in (path for plan in plans if (path := plan.folder / RECORD).exists()):
        log.info(f"{record} is damaged or its base has changed, so that run is trained again.")
    began, device = time.perf_counter(), budget.device
    models, lesson = plans[0].prepare(plans, budget)
    loading, learners = time.perf_counter() - began, []
    for plan, model in zip(plans, models, strict=True):
        learners.append(Learner(model, plan.recipe, np.bincount(lesson.labels), device, plan.folder / CHECKPOINT))
        learners[-1].seconds += loading
    if lesson.validation is None:
        log.info("There are no validation clips, so the last epoch is kept.")
    what = plans[0].folder.name + f" and {len(plans) - 1:,} more" * (len(plans) > 1)
    folders = dict(zip(learners, (plan.folder for plan in plans), strict=True))
    with live_boards(folders if tensorboard else {}) as after_epoch:
        Trainer(learners, lesson, device).fit(what, after_epoch)

    for plan, learner in zip(plans, learners, strict=True):
        run, weights, written = plan.record(learner)
        write_curve(plan.folder, learner.curve)
        if not learner.diverged:
            save_tensors(plan.folder / WEIGHTS, weights)
        update = {
            "folder": plan.folder,
            "kind": plan.identity.kind,
            "settings": plan.identity.recorded(),
            "status": "diverged" if learner.diverged else "done",
            "best_epoch": None if learner.diverged else learner.best_epoch,
            "train_clips_per_second": len(learner.curve) * len(lesson.labels) / learner.seconds,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            "versions": versions(),
            **dict.fromkeys(("test_data", "validation", "validation_loss", "test")),
            "checksums": {},
        }
        run.model_copy(update=update).save(written=[*written, CURVE, *[WEIGHTS] * (not learner.diverged)])
