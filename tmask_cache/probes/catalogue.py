"""Probes by name: the built-in ones, and a user's class as `module:Class`."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tmask_cache.errors import UserError
from tmask_cache.probes.attentive import AttentiveProbe
from tmask_cache.probes.base import Clips, Probe, Shape
from tmask_cache.probes.flow import FlowProbe
from tmask_cache.probes.linear import LinearProbe
from tmask_cache.probes.self_attention import SelfAttentionProbe
from tmask_cache.probes.step import StepProbe
from tmask_cache.probes.tempo import TempoProbe
from tmask_cache.system.plugins import check_options, import_named, seeded, source_digest

BUILT_IN: dict[str, type[Probe]] = {
    "linear": LinearProbe,
    "attn": AttentiveProbe,
    "self-attn": SelfAttentionProbe,
    "step": StepProbe,
    "tempo": TempoProbe,
    "flow": FlowProbe,
}


class LogitsProbe(Probe):
    """Wraps a module whose `forward(tokens, keep)` gives logits. These stand in for its embedding."""

    def __init__(self, module: nn.Module, shape: Shape) -> None:
        super().__init__()
        self.module, self.classifier, self._classes = module, nn.Identity(), shape.classes
        for name in ("clips_per_pass", "clip_bytes") if isinstance(module, Probe) else ():
            setattr(self, name, getattr(module, name))

    def embed(self, clips: Clips) -> Tensor:
        tokens = clips.tokens
        keep = tokens.new_ones(tokens.shape[:3], dtype=torch.bool) if clips.keep is None else clips.keep
        logits = self.module(tokens, keep)
        if getattr(logits, "shape", None) != (len(tokens), self._classes):
            found = f"shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise UserError(
                f"{type(self.module).__name__} returned {found}. A probe returns logits [clips, classes], here "
                f"{(len(tokens), self._classes)}. To give an embedding too, subclass tmask_cache.Probe."
            )
        return logits


def named_class(name: str) -> type[nn.Module]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        raise UserError(f"There is no probe {name!r}. Give one of {', '.join(BUILT_IN)}, or module:Class for your own.")
    found = import_named(name, "probe")
    if not (inspect.isclass(found) and issubclass(found, nn.Module)):
        raise UserError(f"The probe {name} must be a subclass of torch.nn.Module.")
    return found


def probe_class(name: str) -> type[Probe]:
    """The class that the trainer sees. One that has a `forward` of its own is run through that."""
    named = named_class(name)
    if not issubclass(named, Probe):
        return LogitsProbe
    if named.forward is Probe.forward:
        return named
    inherited = {"learning_rate": named.learning_rate, "reads_patches": named.reads_patches}
    return type(named.__name__, (LogitsProbe,), inherited)


def check_probe(name: str, options: Mapping[str, Any]) -> None:
    check_options(named_class(name), 1, options, f"The probe {name}", "--probe-option")


def build_probe(name: str, shape: Shape, seed: int = 0, options: Mapping[str, Any] | None = None) -> Probe:
    """On the CPU, so that a seed gives the same weights on any device."""
    with seeded(seed, torch.device("cpu")):
        built: Any = named_class(name)(shape, **options or {})
    if any(map(nn.parameter.is_lazy, built.parameters())):
        raise UserError(f"The probe {name} has a lazy layer. Give each layer its input size, from `shape`.")
    if not any(parameter.requires_grad for parameter in built.parameters()):
        raise UserError(f"The probe {name} has no weight to train. Keep its layers in modules, and unfreeze one.")
    if issubclass(kind := probe_class(name), LogitsProbe):
        return kind(built, shape)
    if not hasattr(built, "classifier") or type(built).embed is Probe.embed:
        raise UserError(f"The probe {name} needs a method `embed(clips)` and a module `classifier`.")
    return built


def probe_code(name: str) -> str | None:
    """What stands for the probe's code in a run's name. Nothing, for the first version of a built-in one."""
    kind = probe_class(name)
    parts = [source_digest(name, named_class(name))] if name not in BUILT_IN else []
    return " ".join(parts + [f"version {kind.version}"] * (kind.version > 1)) or None
