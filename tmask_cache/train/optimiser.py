"""AdamW with warm-up and cosine decay."""

import math

import torch
from torch import Tensor, nn

_WARM_UP_SHARE = 0.1


def schedule(update: int, updates: int) -> float:
    """The share of the peak learning rate for an update, counted from 0."""
    warm = max(1, round(_WARM_UP_SHARE * updates))
    if update < warm:
        return (update + 1) / warm
    return 0.5 * (1 + math.cos(math.pi * (update + 1 - warm) / (updates + 1 - warm)))


class AdamW:
    """PyTorch's fused kernel, called directly: `torch.optim` takes longer per update than a linear probe's whole step.

    Only weight matrices decay.
    """

    def __init__(self, module: nn.Module, weight_decay: float) -> None:
        self._parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._decay = {
            n: weight_decay if p.ndim > 1 and n.endswith("weight") else 0.0 for n, p in self._parameters.items()
        }
        self.state: dict[str, Tensor] = {}
        for name, parameter in self._parameters.items():
            self.state |= {f"{name}.{moment}": torch.zeros_like(parameter) for moment in ("mean", "square")}
        self._updates = self.state["updates"] = torch.zeros((), device=next(module.parameters()).device)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        self._updates += 1
        for decay in set(self._decay.values()):
            group = {n: p for n, p in self._parameters.items() if self._decay[n] == decay and p.grad is not None}
            if group:
                torch._fused_adamw_(
                    list(group.values()),
                    [parameter.grad for parameter in group.values()],  # type: ignore[misc]
                    [self.state[f"{name}.mean"] for name in group],
                    [self.state[f"{name}.square"] for name in group],
                    [],
                    [self._updates] * len(group),
                    lr=lr,
                    beta1=0.9,
                    beta2=0.999,
                    weight_decay=decay,
                    eps=1e-8,
                    amsgrad=False,
                    maximize=False,
                )
        self.forget_gradients()

    def forget_gradients(self) -> None:
        for parameter in self._parameters.values():
            parameter.grad = None
