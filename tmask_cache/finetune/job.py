"""`finetune`."""

from tmask_cache.finetune.planner import NetworkPlanner
from tmask_cache.finetune.settings import FinetuneSettings
from tmask_cache.runs.record import Run
from tmask_cache.settings import Compute
from tmask_cache.system.files import PathLike
from tmask_cache.system.hardware import choose_device
from tmask_cache.train.execution import execute_one
from tmask_cache.train.planner import Planner
from tmask_cache.workspace import Workspace


def finetune_network(
    settings: FinetuneSettings | None = None,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    tensorboard: bool = False,
) -> Run:
    """Train one network from the pixel cache and score it. A finished run is reused, and an interrupted one resumes."""
    settings, compute = settings or FinetuneSettings(), compute or Compute()
    device = choose_device(compute.device)
    plan = NetworkPlanner(Planner(Workspace(workspace), device)).plan(settings, keep_weights=True)
    return execute_one(plan, device, compute.memory_gb, tensorboard)
