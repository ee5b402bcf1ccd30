"""`calibrate`: TransDARC on a run's clip embeddings, or on a file's."""

from collections.abc import Sequence

import torch

from tmask_cache.data.embedding_file import read_embedding_file
from tmask_cache.data.selection import Selection
from tmask_cache.errors import UserError
from tmask_cache.finetune.loading import load_trained
from tmask_cache.finetune.plan import NetworkPlan
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.current import Present
from tmask_cache.runs.record import Run, load_run, run_workspace
from tmask_cache.settings import Compute
from tmask_cache.system.files import PathLike, user_path
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.train.cache_plan import CachePlan
from tmask_cache.train.execution import execute, execute_one
from tmask_cache.train.loading import code_of
from tmask_cache.train.probe_plan import ProbePlan
from tmask_cache.transdarc.file_base import FileBase
from tmask_cache.transdarc.plan import CalibrationPlan
from tmask_cache.transdarc.probe_base import ProbeBase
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
    tensorboard: bool = False,
) -> Run:
    """Train TransDARC's head on a run's clip embeddings, and score it. A finished run is reused.

    With `embeddings`, an HDF5 file takes the run's place, and `run` names the model that made it.
    """
    settings, compute = settings or CalibrationSettings(), compute or Compute()
    device = choose_device(compute.device)
    start: ProbeBase | FileBase
    if embeddings is not None and not cache and not settings.flip:
        path, workspace = user_path(embeddings), Workspace(workspace)
        file = read_embedding_file(path, Budget.measure(device, compute.memory_gb).host)
        selection = Selection(load_manifest(workspace), task, split, train_view)
        start = FileBase(file, str(run or path.stem), workspace, selection)
    elif embeddings is None and run and not task and split is None and not train_view:
        start = ProbeBase(_scored_base(load_run(run, workspace), workspace, cache, device, compute.memory_gb))
    else:
        raise UserError(
            "Give a run, or --embeddings FILE. --task, --split and --train-view go with --embeddings; "
            "--cache and --flip go with a run."
        )
    plan = CalibrationPlan(start, settings, device)
    if start.plan and settings.augment is None and not plan.variants:
        data = start.plan.data
        command = f"{data.extract_command(data.train_views)} --part train --augment 1" + " --flip" * settings.flip
        source = "a network with --crop or --brightness" if start.identity.network else f"`{command}`"
        log.info(f"The augmented branch is off. It needs variants, as from {source}.")
    calibrated = execute_one(plan, device, compute.memory_gb, tensorboard)
    if settings.mine_every and (calibrated.best_epoch or 0) < settings.mine_every:
        log.info(
            f"Mining had no effect on this head: epoch {calibrated.best_epoch} was kept, and the first pass over hard "
            f"samples comes in epoch {settings.mine_every}. A lower --mine-every starts it sooner."
        )
    return calibrated


def _scored_base(
    run: Run, workspace: PathLike | None, cache: str | None, device: torch.device, memory_gb: float | None
) -> CachePlan:
    """The plan that made the run, after its scores have been brought up to date."""
    if run.kind not in ("probe", "finetuned"):
        raise UserError(f"The run {run.name} is {run.kind}. Give a run of `tmask-cache train-probe` or `finetune`.")
    # These say what is wrong with a run that cannot be used.
    load_trained(run, torch.device("cpu"))
    data = Present(run_workspace(run, workspace)).trained_on(run, cache)
    plan: CachePlan = (
        NetworkPlan(run.identity, data) if run.identity.network else ProbePlan(run.identity, data, run.tau, None)
    )
    plan.folder = run.folder
    if run.code != code_of(run.identity):
        # The training clips will be embedded by today's code, so the scored ones must be too.
        plan.score({plan: run}, Budget.measure(device, memory_gb))
    if execute([plan], device, memory_gb)[0].status == "diverged":
        raise UserError(f"The run {run.name} gives logits that are not finite. It is now marked as diverged.")
    return plan
