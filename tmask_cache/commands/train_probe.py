"""`train-probe`."""

from tmask_cache.errors import UserError
from tmask_cache.probes.catalogue import probe_class
from tmask_cache.runs.record import Run
from tmask_cache.settings import Compute, ProbeSettings
from tmask_cache.system.files import PathLike
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.progress import log
from tmask_cache.tmask.rules import NO_MASK
from tmask_cache.train.execution import execute_one
from tmask_cache.train.planner import Planner
from tmask_cache.workspace import Workspace


def refuse_idle_options(settings: ProbeSettings) -> None:
    """A sweep drops these where they do not apply. For one probe they are a mistake."""
    if settings.train_queries and not probe_class(settings.probe).attends_between_tokens:
        raise UserError(
            f"--train-queries is for step and self-attn. The {settings.probe} probe has no queries to sample."
        )
    if settings.mask_option and settings.mask == NO_MASK:
        raise UserError("--mask-option is for a masking rule, and --mask is none. Leave out one of them.")


def train_probe(
    settings: ProbeSettings | None = None,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    tensorboard: bool = False,
) -> Run:
    """Train one probe from the cache and score it. A finished run is reused, and an interrupted one resumes."""
    settings, compute = settings or ProbeSettings(), compute or Compute()
    kind = probe_class(settings.probe)
    refuse_idle_options(settings)
    device = choose_device(compute.device)
    plan = Planner(Workspace(workspace), device).plan(settings)
    if not kind.reads_patches and settings.given().keys() & {"mask", "tau", "delta"} and settings.mask != NO_MASK:
        log.info(f"The {settings.probe} probe reads no patch tokens, so it is never masked.")
    elif plan.tau is None and (settings.tau, settings.delta) != (None, None):
        log.info(f"The mask {settings.mask} takes no threshold, so --tau and --delta have no effect.")
    if plan.threshold:
        log.info(f"tau {plan.tau:.4f} = mode {plan.threshold.mode:.4f} + delta {plan.identity.delta:g}")
    return execute_one(plan, device, compute.memory_gb, tensorboard)
