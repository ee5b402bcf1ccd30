"""What every network takes and gives."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tmask_cache.finetune.networks.methods import METHODS, Defaults
from tmask_cache.probes.base import Clips, Probe, Shape

IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
DROPOUT = 0.5


@dataclass(frozen=True)
class Start:
    """A method with its backbone, starting weights and input size, all checked and with no default left open."""

    method: str
    backbone: str
    family: str
    weights: str
    """The name of published weights, "random", or a file's absolute path."""
    digest: str
    """Of the starting weights' values, or "random"."""
    frames: int
    image_size: int
    loaded: Any = field(default=None, compare=False, repr=False)
    """The weights as they were read for the check, so that building does not read them again."""

    @property
    def defaults(self) -> Defaults:
        return METHODS[self.method].defaults[self.family]


class Network(Probe):
    """A probe whose `clips.tokens` are pixels from 0 to 255, [clips, frames, size, size, 3], of any number type.

    The caller turns autocast on. Frozen weights are buffers outside `state_dict`, so every parameter trains.
    """

    couples_clips: ClassVar[bool] = False
    """Whether training depends on which clips share a pass, as with BatchNorm or a contrastive loss."""

    def __init__(self, start: Start, classes: Sequence[str]) -> None:
        super().__init__()
        self.frames, self.image_size, self.family = start.frames, start.image_size, start.family
        self.checkpointing = False
        """Keep only each block's input, and run the block again in the backward pass."""

    def features(self, pixels: Tensor) -> Tensor:
        """[clips, width]."""
        raise NotImplementedError

    def embed(self, clips: Clips) -> Tensor:
        return self.features(clips.tokens)

    @property
    def trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    @property
    def frozen_parameters(self) -> int:
        return 0

    def block_bytes(self, itemsize: int, device: torch.device) -> list[tuple[float, float]]:
        """For one clip and each call of `block`: its input's size, and all that its backward pass needs."""
        raise NotImplementedError

    def kept_bytes(self, dtype: torch.dtype, device: torch.device) -> int:
        """What autograd holds for each clip between the forward and the backward pass."""
        blocks = self.block_bytes(dtype.itemsize, device)
        return int(sum(given if self.checkpointing else needed for given, needed in blocks))

    def clip_bytes(self, shape: Shape | None, dtype: torch.dtype, device: torch.device, queries: int | None) -> int:
        """A network knows its own shape. The largest block's gradients take about as much as its activations."""
        largest = max(needed for _, needed in self.block_bytes(dtype.itemsize, device))
        pixels = 2 * 4 * 3 * self.frames * self.image_size**2
        return int(self.kept_bytes(dtype, device) + (1 + self.checkpointing) * largest + pixels)

    def fixed_bytes(self, dtype: torch.dtype) -> int:
        """What a pass of any size takes besides the parameters: frozen weights, and autocast's copies."""
        copies = sum(tensor.numel() for tensor in (*self.parameters(), *self.buffers())) * dtype.itemsize
        return sum(buffer.nbytes for buffer in self.buffers()) + copies * (dtype != torch.float32)

    def block(self, function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        if not (self.checkpointing and torch.is_grad_enabled()):
            return function(*inputs)
        return checkpoint(
            function, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), self._repeating(function))
        )

    def _repeating(self, function: Callable[..., Tensor]) -> AbstractContextManager[Any]:
        """Surrounds a block's second run."""
        return nullcontext()


class Normalise(nn.Module):
    """Pixels from 0 to 255, with the colour last, as float32 in a model's own range."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / (255 * torch.tensor(std)), persistent=False)
        self.register_buffer("shift", -torch.tensor(mean) / torch.tensor(std), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self.shift, pixels, self.scale)


def for_products(rows: Tensor) -> Tensor:
    """In autocast's type. Autocast itself would convert them again for each layer that reads them."""
    return rows.to(torch.get_autocast_dtype(rows.device.type)) if _casting(rows) else rows


def without_autocast(rows: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(rows.device.type, enabled=False) if _casting(rows) else nullcontext()


def _casting(rows: Tensor) -> bool:
    return not rows.is_meta and torch.is_autocast_enabled(rows.device.type)


def linear_head(dim: int, classes: int, dropout: float = DROPOUT) -> nn.Sequential:
    linear = nn.Linear(dim, classes)
    nn.init.normal_(linear.weight, std=0.01)
    nn.init.zeros_(linear.bias)
    return nn.Sequential(nn.Dropout(dropout), linear)
