"""Masking rules by name: the built-in ones, and a user's function as `module:function`.

A rule is `function(tokens, distances, **options)`. One that has a parameter `tau` is given the threshold, and one that
has `seeds` an int64 seed for each clip.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tmask_cache.errors import UserError
from tmask_cache.system.hardware import to_device
from tmask_cache.system.plugins import check_options, import_named, seeded, source_digest
from tmask_cache.tmask.masks import random_mask, temporal_mask, topk

NO_MASK = "none"
BUILT_IN: dict[str, Callable[..., Tensor]] = {
    "tmask": lambda tokens, distances, tau: temporal_mask(distances, tau),
    "random": lambda tokens, distances, tau, seeds: random_mask(distances, tau, seeds),
    "topk": topk,
}
VERSIONS = dict.fromkeys(BUILT_IN, 1)
"""Of each built-in rule's arithmetic. Raising one starts new runs."""


def named_rule(name: str) -> Callable[..., Tensor]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        raise UserError(
            f"There is no mask {name!r}. Give one of {', '.join([*BUILT_IN, NO_MASK])}, or your module:function."
        )
    if not callable(found := import_named(name, "mask")):
        raise UserError(f"The mask {name} must be a function of tokens and distances.")
    return found


def supplied(name: str, options: Mapping[str, Any]) -> set[str]:
    """Which of `tau` and `seeds` the rule is given without being told."""
    return (
        set()
        if name == NO_MASK
        else {"tau", "seeds"} & inspect.signature(named_rule(name)).parameters.keys() - options.keys()
    )


def resolve_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Checked, and for a built-in rule with its defaults, so that equal work has one name."""
    if name == NO_MASK:
        return {}
    rule = named_rule(name)
    if name in BUILT_IN and options.keys() & {"tau", "seeds"}:
        raise UserError(f"The mask {name} takes no such --mask-option. Give --tau or --seed.")
    check_options(rule, 2, [*options, *supplied(name, options)], f"The mask {name}", "--mask-option")
    parameters = inspect.signature(rule).parameters.values() if name in BUILT_IN else ()
    return {p.name: p.default for p in parameters if p.default is not p.empty} | dict(options)


def rule_code(name: str) -> str | None:
    """What stands for the rule's code in a run's name. Nothing, for the first version of a built-in one."""
    if ":" in name:
        return source_digest(name, named_rule(name))
    return f"version {VERSIONS[name]}" if VERSIONS.get(name, 1) > 1 else None


@dataclass(frozen=True)
class Mask:
    """A rule with its options and, if it takes one, its threshold."""

    rule: str
    options: Mapping[str, Any]
    tau: float | None

    @classmethod
    def of(cls, rule: str, options: Mapping[str, Any], tau: float | None) -> "Mask | None":
        return None if rule == NO_MASK else cls(rule, options, tau)

    def __hash__(self) -> int:
        return hash((self.rule, self.tau))

    @cached_property
    def _supplied(self) -> set[str]:
        return supplied(self.rule, self.options)

    @torch.no_grad()
    def keep(self, tokens: Tensor, distances: Tensor, seeds: np.ndarray | Tensor) -> Tensor:
        """Boolean [clips, frames, patches]: True for kept."""
        rule, given = named_rule(self.rule), dict(self.options)
        given |= {"tau": self.tau} if "tau" in self._supplied else {}
        if "seeds" in self._supplied:
            given["seeds"] = seeds if isinstance(seeds, Tensor) else to_device(seeds, tokens.device)
        if self.rule in BUILT_IN:
            return rule(tokens, distances, **given)
        with seeded(int(seeds[0]), tokens.device):
            # Copies, because the probes read the same batch and the rule may write to it.
            keep = rule(tokens.to(torch.float32, copy=True), distances.clone(), **given)
        if not isinstance(keep, Tensor) or (keep.shape, keep.dtype) != (tokens.shape[:3], torch.bool):
            found = f"{keep.dtype} of shape {tuple(keep.shape)}" if isinstance(keep, Tensor) else type(keep).__name__
            raise UserError(
                f"The mask {self.rule} returned {found}. A rule returns a boolean tensor [clips, frames, patches], "
                f"here of shape {tuple(tokens.shape[:3])}. `distances` has one frame less."
            )
        if not keep.flatten(1).any(1).all():
            raise UserError(
                f"The mask {self.rule} keeps nothing of a clip. True means kept, and each clip needs a token."
            )
        return keep.to(tokens.device).contiguous()
