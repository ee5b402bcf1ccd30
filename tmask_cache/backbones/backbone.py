"""A loaded image or video model, whichever library it comes from."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from tmask_cache.backbones.products import Activation
from tmask_cache.cache.identity import Identity, layer_name, stored_regions
from tmask_cache.cache.settings import Encoding
from tmask_cache.errors import UserError
from tmask_cache.system.files import digest
from tmask_cache.system.resources import cores
from tmask_cache.video.pixels import PREPROCESSING_VERSION

Affine = tuple[Tensor, Tensor]
"""A linear layer's weight and bias."""


@dataclass(frozen=True)
class BlockWeights:
    """x += project(attention(qkv(norm1(x)))), then x += contract(activation(expand(norm2(x))))."""

    norm1: nn.LayerNorm
    qkv: Affine
    project: Affine
    norm2: nn.LayerNorm
    expand: Affine
    contract: Affine


@dataclass(frozen=True)
class Standard:
    """The parts of a model that is the textbook vision transformer, with any LayerScale folded into its weights."""

    patchify: nn.Conv2d
    first_norm: nn.LayerNorm | None
    heads: int
    activation: Activation
    block_weights: Callable[[Any], BlockWeights]
    """From one of the library's blocks."""


class _Reached(Exception):
    """Ends a library's forward pass early."""


@dataclass(frozen=True)
class Backbone:
    name: str
    model: nn.Module
    forward: Callable[[Tensor], Any]
    """The library's pass over normalised images. The tokens are read from its `layers`."""
    layers: nn.ModuleList
    norm: nn.Module
    """The final LayerNorm."""
    patch_size: int
    dim: int
    mean: list[float]
    std: list[float]
    architecture: str
    """What decides the output besides the weights."""
    standard: Standard | None
    tubelet: int | None = None
    """Of a video model: the frames in each time step. Its images are windows [windows, frames, 3, height, width]."""

    @property
    def blocks(self) -> int:
        return len(self.layers)

    @property
    def overflows_float16(self) -> bool:
        """DINOv3 was trained in bfloat16, and has activations and attention scores beyond 65,504."""
        return self.architecture.startswith("dinov3")

    @functools.cached_property
    def weights(self) -> str:
        """A digest of the values alone: the libraries rename their parameters between releases."""
        with ThreadPoolExecutor(cores()) as pool:
            arrays = [parameter.detach().cpu().contiguous().numpy() for parameter in self.model.parameters()]
            return digest(sorted(pool.map(lambda array: hashlib.sha256(array).hexdigest(), arrays)))

    def identity(self, encoding: Encoding) -> Identity:
        """`encoding` has a resolved precision."""
        if (encoding.layer or 1) > self.blocks:
            raise UserError(
                f"{self.name} has {self.blocks} blocks, so there is no layer {encoding.layer}. "
                f"Give --layer a number from 1 to {self.blocks}."
            )
        return Identity(
            **encoding.model_dump(exclude={"layer", "region"}),
            regions=stored_regions(encoding),
            weights=self.weights,
            architecture=self.architecture,
            layer=layer_name(encoding.layer, self.blocks),
            blocks=self.blocks,
            mean=self.mean,
            std=self.std,
            preprocessing=PREPROCESSING_VERSION,
            patches=grid_side(self.name, self.patch_size, encoding.image_size) ** 2,
            dim=self.dim,
            by_window=self.tubelet is not None,
            tubelet=self.tubelet or 1,
        )

    def run(self, images: Tensor, blocks: Sequence[int]) -> list[Tensor]:
        """These blocks' tokens after the final LayerNorm: any CLS and registers, then patches.

        A video model's patches come step by step. One pass of the library, which stops after the deepest.
        """
        found: dict[int, Tensor] = {}

        def keep(block: int, module: nn.Module, given: Any, output: Any) -> None:
            found[block] = self.norm(tokens_of(output).float())
            if block == max(blocks):
                raise _Reached

        with contextlib.ExitStack() as hooks, contextlib.suppress(_Reached):
            for block in set(blocks):
                hooks.enter_context(self.layers[block - 1].register_forward_hook(functools.partial(keep, block)))
            self.forward(images)
        return [found[block] for block in blocks]

    def input_of(self, module: nn.Module, images: Tensor) -> Tensor:
        """The tokens that reach one of the model's modules. The pass stops there."""
        found: list[Tensor] = []

        def keep(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            found.append((*args, *kwargs.values())[0])
            raise _Reached

        with module.register_forward_pre_hook(keep, with_kwargs=True), contextlib.suppress(_Reached):
            self.forward(images)
        return found[0]


def tokens_of(output: Any) -> Tensor:
    """Some models' blocks return more than their tokens."""
    return output if isinstance(output, Tensor) else output[0]


def grid_side(name: str, patch_size: int, image_size: int) -> int:
    side, rest = divmod(image_size, patch_size)
    if rest:
        raise UserError(
            f"{name} cuts images into patches of {patch_size} pixels, and the image size "
            f"{image_size} is no multiple of that. Try --image-size {(side + 1) * patch_size}."
        )
    return side


def affine(linear: nn.Linear, scale: Tensor | float | None = None) -> Affine:
    """`scale` multiplies the layer's output."""
    weight, bias = linear.weight, linear.weight.new_zeros(len(linear.weight)) if linear.bias is None else linear.bias
    return (weight, bias) if scale is None else ((weight.T * scale).T, bias * scale)


def perceptron(expand: nn.Linear, contract: nn.Linear, scale: Tensor | None, quick: bool) -> tuple[Affine, Affine]:
    """With `quick`, the weights with which SiLU gives QuickGELU, x * sigmoid(1.702 * x), in one step."""
    weight, bias = affine(contract, scale)
    return (affine(expand, 1.702), (weight / 1.702, bias)) if quick else (affine(expand), (weight, bias))
