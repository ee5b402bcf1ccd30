"""`calibrate`: TransDARC on a run's clip embeddings, or on a file's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tmask_cache.commands.train_probe import run_data
from tmask_cache.data.clips import Data
from tmask_cache.data.embedding_file import read_embedding_file
from tmask_cache.errors import UserError
from tmask_cache.runs.record import (
    CURVE,
    Run,
    load_run,
    run_workspace,
)
from tmask_cache.settings import Compute, DataSettings
from tmask_cache.system.files import PathLike, user_path
from tmask_cache.system.hardware import choose_device, training_precision
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.transdarc.calibrated import calibrate_base
from tmask_cache.transdarc.file_base import FileBase
from tmask_cache.transdarc.probe_base import ProbeBase, cached_variants
from tmask_cache.transdarc.settings import CalibrationSettings
from tmask_cache.workspace import Workspace


def calibrate_run(
    run: PathLike | None = None,
    settings: CalibrationSettings | None = None,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    embeddings: PathLike | None = None,
    task: str | None = None,
    split: int | None = None,
    train_view: Sequence[str] = (),
    cache: str | None = None,
) -> Run:
    """Train TransDARC's head on a run's clip embeddings, and score it. A finished run is reused.

    With `embeddings`, an HDF5 file takes the run's place, and `run` names the model that made it.
    """
    settings, compute = settings or CalibrationSettings(), compute or Compute()
    budget = Budget.measure(choose_device(compute.device), compute.memory_gb)
    if embeddings is not None and not cache and not settings.flip:
        chosen = DataSettings(task=task, split=split).changed(train_view=train_view)
        calibrated = _calibrate_file(user_path(embeddings), run, settings, Workspace(workspace), chosen, budget)
    elif embeddings is None and run and not task and split is None and not train_view:
        calibrated = _calibrate_probe(load_run(run, workspace), settings, workspace, cache, budget)
    else:
        raise UserError(
            "Give a run, or --embeddings FILE. --task, --split and --train-view go with --embeddings; "
            "--cache and --flip go with a run."
        )
    if calibrated.status == "diverged":
        raise UserError(
            f"The head diverged at a learning rate of {settings.lr:g} and has not been scored. "
            f"Its losses are in {calibrated.folder / CURVE}. Calibrate again with a lower --lr."
        )
    return calibrated


def _calibrate_probe(
    run: Run, settings: CalibrationSettings, workspace: PathLike | None, cache: str | None, budget: Budget
) -> Run:
    if run.kind != "probe":
        raise UserError(f"The run {run.name} is {run.kind}. Give a run of `tmask-cache train-probe`.")
    data = run_data(run, run_workspace(run, workspace), cache)
    resolved = resolve_for_probe(settings, run.settings, data, budget.device)
    if settings.augment is None and not resolved.augment:
        log.info(
            "The augmented branch is off. It needs variants from `tmask-cache extract --augment N`, "
            "and --flip here if they were extracted with it."
        )
    return calibrate_base(ProbeBase(run, data, budget), resolved, budget)


def _calibrate_file(
    path: Path,
    model: PathLike | None,
    settings: CalibrationSettings,
    workspace: Workspace,
    chosen: DataSettings,
    budget: Budget,
) -> Run:
    base = FileBase(read_embedding_file(path, budget.host), str(model or path.stem), workspace, chosen)
    variants = base.variants if settings.augment is None else settings.augment
    if variants > base.variants:
        raise UserError(
            f"--augment is {variants}, and {path} has {base.variants} variants of each clip. "
            "Lower it, or write `augmented` [clips, variants, dim]."
        )
    return calibrate_base(base, _resolved(settings, 0, variants, False, budget.device), budget)


def resolve_for_probe(
    settings: CalibrationSettings, base: Mapping[str, Any], data: Data, device: torch.device
) -> CalibrationSettings:
    flip = settings.flip or base["flip"]
    if settings.augment:
        data.augmented(settings.augment, flip)
    variants = cached_variants(data, flip) if settings.augment is None else settings.augment
    return _resolved(settings, base["seed"], variants, flip, device)


def _resolved(
    settings: CalibrationSettings, seed: int, variants: int, flip: bool, device: torch.device
) -> CalibrationSettings:
    return settings.changed(
        augment=variants,
        flip=flip and variants > 0,
        seed=seed if settings.seed is None else settings.seed,
        precision=training_precision(settings.precision, device),
    )
