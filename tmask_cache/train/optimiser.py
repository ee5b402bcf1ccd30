"""AdamW or SGD with warm-up and cosine decay, for one model's weights or a stack's."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

_MOMENTUM = 0.9
_WARM_UP_SHARE = 0.1


def schedule(update: int, updates: int) -> float:
    """The share of the peak learning rate for an update, counted from 0."""
    warm = max(1, round(_WARM_UP_SHARE * updates))
    if update < warm:
        return (update + 1) / warm
    return 0.5 * (1 + math.cos(math.pi * (update + 1 - warm) / (updates + 1 - warm)))


def fresh_state(weights: Mapping[str, Tensor], parts: Sequence[str]) -> dict[str, Tensor]:
    return {
        f"{name}.{part}": torch.zeros((), device=weight.device) if part == "step" else torch.zeros_like(weight)
        for name, weight in weights.items()
        for part in parts
    }


class AdamW:
    """Through `torch.optim`'s function: its class takes longer for an update than a linear probe's whole step.

    `rates` and `decays` have a value for each model of a stack. Only the weights named in `decaying` decay.
    """

    STATE = ("mean", "square", "step")

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        state: Mapping[str, Tensor],
        decaying: set[str],
        rates: Sequence[float],
        decays: Sequence[float],
    ) -> None:
        self._weights, self._decaying, self._moves = weights, decaying, dict[str, Tensor]()
        self._state = {name: [state[f"{name}.{part}"] for part in self.STATE] for name in weights}
        self._rate: Any = rates[0]
        self._decay: Any = decays[0]
        if len(set(zip(rates, decays, strict=True))) > 1:
            self._moves = {name: torch.zeros_like(weight) for name, weight in weights.items()}
            self._rate, self._decay = torch.tensor([rates, decays]).to(next(iter(weights.values())).device)

    def step(self, share: float) -> None:
        weights = {name: weight.detach() for name, weight in self._weights.items() if weight.grad is not None}
        rate = share * self._rate
        kept = 1 - rate * self._decay
        for name in self._decaying & weights.keys():
            weights[name].mul_(_by_model(kept, weights[name]))
        # The kernel takes one rate. At a rate and a decay of 1 it leaves Adam's bare move, which each model scales.
        targets, lr, decay = (self._moves, 1.0, 1.0) if self._moves else (weights, rate, 0.0)
        means, squares, steps = ([self._state[name][part] for name in weights] for part in range(len(self.STATE)))
        adamw(
            [targets[name] for name in weights],
            [self._weights[name].grad for name in weights],  # type: ignore[misc]
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=decay,
            eps=1e-8,
            maximize=False,
        )
        for name, weight in weights.items() if self._moves else ():
            weight.addcmul_(self._moves[name], _by_model(rate, weight))


class Sgd:
    """With momentum, for one model. It takes what `AdamW` takes."""

    STATE = ("momentum",)

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        state: Mapping[str, Tensor],
        decaying: set[str],
        rates: Sequence[float],
        decays: Sequence[float],
    ) -> None:
        self._weights, self._state, self._decaying, (self._rate,), (self._decay,) = (
            weights,
            state,
            decaying,
            rates,
            decays,
        )

    def step(self, share: float) -> None:
        gradients = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        for names, decay in ((gradients.keys() & self._decaying, self._decay), (gradients.keys() - self._decaying, 0)):
            sgd(
                [self._weights[name].detach() for name in names],
                [gradients[name] for name in names],
                [self._state[f"{name}.momentum"] for name in names],
                fused=True,
                weight_decay=decay,
                momentum=_MOMENTUM,
                lr=share * self._rate,
                dampening=0.0,
                nesterov=False,
                maximize=False,
            )


OPTIMISERS: dict[str, type[AdamW | Sgd]] = {"adamw": AdamW, "sgd": Sgd}


def _by_model(value: Any, weight: Tensor) -> Any:
    return value.view(-1, *[1] * (weight.ndim - 1)) if isinstance(value, Tensor) else value
