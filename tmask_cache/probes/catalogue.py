"""Probes by name: the built-in ones, and a user's own `nn.Module` as `module:Class`."""

import inspect
import pkgutil

import torch
from torch import Tensor, nn

from tmask_cache.errors import UserError
from tmask_cache.probes.attentive import AttentiveProbe
from tmask_cache.probes.base import Clips, Probe, Shape
from tmask_cache.probes.linear import LinearProbe
from tmask_cache.probes.self_attention import SelfAttentionProbe
from tmask_cache.probes.step import StepProbe
from tmask_cache.probes.tempo import TempoProbe
from tmask_cache.system.files import digest

BUILT_IN: dict[str, type[Probe]] = {
    "linear": LinearProbe,
    "attn": AttentiveProbe,
    "self-attn": SelfAttentionProbe,
    "step": StepProbe,
    "tempo": TempoProbe,
}


class OwnProbe(Probe):
    """Wraps `Module(shape)`, whose `forward(tokens, keep)` gives logits. These stand in for its embedding."""

    learning_rate = 1e-3

    def __init__(self, module: nn.Module, shape: Shape) -> None:
        super().__init__()
        self.module, self.classifier, self._classes = module, nn.Identity(), shape.classes

    def embed(self, clips: Clips) -> Tensor:
        tokens = clips.tokens
        keep = (
            torch.ones(tokens.shape[:3], dtype=torch.bool, device=tokens.device) if clips.keep is None else clips.keep
        )
        with (
            torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.dtype == torch.bfloat16),
            torch.random.fork_rng([tokens.device] if tokens.is_cuda else []),
        ):
            torch.manual_seed(clips.seed)
            # Copies, because the other probes of a sweep read the same batch and this one may write to it.
            logits = self.module(tokens.clone(), keep.clone())
        if logits.shape != (len(tokens), self._classes):
            raise UserError(
                f"{type(self.module).__name__} returned shape {tuple(logits.shape)}. "
                f"A probe returns logits [clips, classes], here {(len(tokens), self._classes)}."
            )
        return logits.float()


def probe_class(name: str) -> type[Probe]:
    if name not in BUILT_IN:
        _own_class(name)
    return BUILT_IN.get(name, OwnProbe)


def build_probe(name: str, shape: Shape, seed: int = 0) -> Probe:
    """On the CPU, so that a seed gives the same weights on any device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return BUILT_IN[name](shape) if name in BUILT_IN else OwnProbe(_own_class(name)(shape), shape)


def code_digest(name: str) -> str | None:
    """Changes when a user edits their probe, so that an old run is not reused for it."""
    if name in BUILT_IN:
        return None
    own = _own_class(name)
    try:
        return digest(inspect.getsource(inspect.getmodule(own) if own.__module__ != "__main__" else own))  # type: ignore[arg-type]
    except (OSError, TypeError):  # A class typed at a prompt or in a notebook has no source file.
        methods = [method.__code__ for method in vars(own).values() if inspect.isfunction(method)]
        constants = [[repr(value) for value in code.co_consts if not inspect.iscode(value)] for code in methods]
        return digest([[(code.co_code.hex(), code.co_names) for code in methods], constants])


def _own_class(name: str) -> type[nn.Module]:
    if ":" not in name:
        raise UserError(f"There is no probe {name!r}. Give one of {', '.join(BUILT_IN)}, or module:Class for your own.")
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"The probe {name} cannot be imported: {error}. Define the class at the top level of a module that is "
            "on PYTHONPATH."
        ) from error
    if not (inspect.isclass(found) and issubclass(found, nn.Module)):
        raise UserError(f"The probe {name} must be a subclass of torch.nn.Module.")
    return found
