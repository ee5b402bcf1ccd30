"""AdamW with warm-up and cosine decay, for one model's weights or a stack's."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

STATE = ("mean", "square", "step")
_WARM_UP_SHARE = 0.1


def schedule(update: int, updates: int) -> float:
    """The share of the peak learning rate for an update, counted from 0."""
    warm = max(1, round(_WARM_UP_SHARE * updates))
    if update < warm:
        return (update + 1) / warm
    return 0.5 * (1 + math.cos(math.pi * (update + 1 - warm) / (updates + 1 - warm)))


def fresh_state(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"{name}.{part}": torch.zeros((), device=weight.device) if part == "step" else torch.zeros_like(weight)
        for name, weight in weights.items()
        for part in STATE
    }


class AdamW:
    """Through `torch.optim`'s function: its class takes longer for an update than a linear probe's whole step.

    `rates` and `decays` have a value for each model of a stack. Only the weights named in `decaying` decay.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        state: Mapping[str, Tensor],
        decaying: set[str],
        rates: Sequence[float],
        decays: Sequence[float],
    ) -> None:
        self._weights, self._state, self._decaying = weights, state, decaying
        self._rate, self._decay = rates[0], decays[0]
        self._moves: dict[str, Tensor] = {}
        if len(set(zip(rates, decays, strict=True))) > 1:
            self._moves = {name: torch.zeros_like(weight) for name, weight in weights.items()}
            self._rates, self._decays = torch.tensor([rates, decays]).to(next(iter(weights.values())).device)

    @torch.no_grad()
    def step(self, share: float) -> None:
        names = [name for name, weight in self._weights.items() if weight.grad is not None]
        if self._moves:
            # The kernel takes one rate. At a rate and a decay of 1 it leaves Adam's bare move, which each model scales.
            self._update(self._moves, names, 1.0, 1.0)
            rates = share * self._rates
            kept = 1 - rates * self._decays
            for name in names:
                weight, by_model = self._weights[name], (-1, *[1] * (self._weights[name].ndim - 1))
                if name in self._decaying:
                    weight.mul_(kept.view(by_model))
                weight.addcmul_(self._moves[name], rates.view(by_model))
        else:
            self._update(self._weights, [n for n in names if n in self._decaying], share * self._rate, self._decay)
            self._update(self._weights, [n for n in names if n not in self._decaying], share * self._rate, 0.0)
        self.forget_gradients()

    def forget_gradients(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def _update(self, targets: Mapping[str, Tensor], names: list[str], lr: float, weight_decay: float) -> None:
        means, squares, steps = ([self._state[f"{name}.{part}"] for name in names] for part in STATE)
        adamw(
            [targets[name] for name in names],
            [self._weights[name].grad for name in names],  # type: ignore[misc]
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )
