"""A run's trained probe, from its folder alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from tmask_cache.errors import UserError
from tmask_cache.probes.base import Probe, Shape
from tmask_cache.probes.catalogue import build_probe, probe_code
from tmask_cache.probes.zero_shot import ZeroShotProbe
from tmask_cache.runs.code import Code
from tmask_cache.runs.identity import ZERO_SHOT, RunIdentity
from tmask_cache.runs.record import WEIGHTS, Run
from tmask_cache.system.hardware import native_precision
from tmask_cache.system.progress import log
from tmask_cache.system.tensors import load_tensors
from tmask_cache.tmask.rules import Mask, rule_code
from tmask_cache.train.model import Model

Weights = dict[str, Tensor]
Head = Callable[[Weights], nn.Module]


def code_of(identity: RunIdentity) -> str | None:
    if identity.network or identity.kind == ZERO_SHOT:
        return None  # A network's version is among its settings.
    return Code(probe_code(identity.probe), rule_code(identity.mask)).recorded()


def run_shape(run: Run) -> Shape:
    assert run.cache_identity
    patches, dim = run.cache_identity["patches"], run.cache_identity["dim"]
    steps = run.identity.frames // run.cache_identity.get("tubelet", 1)
    return Shape(steps, patches, dim, len(run.classes), run.token_rms or 1.0)


def load_weights(run: Run) -> Weights:
    with run.reading(WEIGHTS) as path:
        return load_tensors(path, "pt")[0]


def require_model(run: Run) -> None:
    if run.status == "diverged":
        raise UserError(f"The run {run.name} diverged, so it has no probe to use. Train again with a lower --lr.")
    if run.cache_identity is None:
        raise UserError(
            f"The run {run.name} was made from another model's outputs, so it has no probe that reads videos. "
            "Give a run of `tmask-cache train-probe`, or one that was calibrated from such a run."
        )


def outdated(run: Run) -> UserError:
    mask = " or its mask" * (run.identity.mask != "none")
    return UserError(
        f"The run {run.name} was trained with another version of {run.identity.probe}{mask}. Its saved scores "
        "stay readable. To use it on clips, train it again."
    )


@contextmanager
def explaining_misfit(run: Run) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        probe = run.identity.probe
        raise UserError(f"The weights of {run.name} do not fit {probe}: {error}\nTrain it again.") from error


def load_probe(run: Run, device: torch.device, classifier: Head | None = None, weights: Weights | None = None) -> Model:
    """`classifier` builds another last layer than the probe's own, given the weights: by default the stored ones."""
    require_model(run)
    identity, weights = run.identity, load_weights(run) if weights is None else weights
    if run.code != code_of(identity) and ":" not in identity.probe + identity.mask:
        raise outdated(run)
    if run.code not in (None, code_of(identity)):
        log.info(f"The code of the probe or the mask has been edited since {run.name} was trained.")
    if identity.kind == ZERO_SHOT:
        probe: Probe = ZeroShotProbe(weights)
    else:
        probe = build_probe(identity.probe, run_shape(run), identity.seed, identity.probe_option)
    if classifier:
        probe.classifier = classifier(weights)
    with explaining_misfit(run):
        probe.load_state_dict(weights)
    mask = Mask.of(identity.mask, identity.mask_option, run.tau)
    return Model(probe.to(device).eval(), mask, None, identity.seed, native_precision(identity.precision, device))
