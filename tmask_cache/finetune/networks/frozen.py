"""A frozen transformer in parts, for adapters to go between. Its weights are buffers that no checkpoint holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.backbones.backbone import Backbone, BlockWeights
from tmask_cache.backbones.products import Activation
from tmask_cache.finetune.networks.base import Normalise, for_products, without_autocast


class Frozen(nn.Module):
    def hold(self, **tensors: Tensor | None) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, None if tensor is None else tensor.detach().contiguous(), persistent=False)


class FrozenLinear(Frozen):
    weight: Tensor
    bias: Tensor

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        super().__init__()
        self.hold(weight=weight, bias=bias)

    def forward(self, rows: Tensor, outputs: slice = slice(None)) -> Tensor:
        return F.linear(rows, self.weight[outputs], None if self.bias is None else self.bias[outputs])


class FrozenNorm(Frozen):
    weight: Tensor
    bias: Tensor

    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.hold(weight=norm.weight, bias=norm.bias)
        self._epsilon = norm.eps

    def forward(self, rows: Tensor) -> Tensor:
        return F.layer_norm(rows, rows.shape[-1:], self.weight, self.bias, self._epsilon)

    def thawed(self) -> nn.LayerNorm:
        """A copy that trains."""
        norm = nn.LayerNorm(len(self.weight), self._epsilon)
        norm.weight, norm.bias = nn.Parameter(self.weight.clone()), nn.Parameter(self.bias.clone())
        return norm


class InputNorm(FrozenNorm):
    """One that only linear layers read."""

    def forward(self, rows: Tensor) -> Tensor:
        return for_products(super().forward(rows))


def attend(*parts: Tensor, heads: int, causal: bool = False) -> Tensor:
    """From queries, keys and values, along the axis before the last."""
    query, key, value = (part.flatten(0, -3).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    return F.scaled_dot_product_attention(query, key, value, is_causal=causal).transpose(1, 2).reshape(parts[0].shape)


class FrozenBlock(nn.Module):
    """Its branches take the residual stream, [..., tokens, dim], and give what is added to it."""

    def __init__(self, weights: BlockWeights, heads: int, activation: Activation) -> None:
        super().__init__()
        self.norm1, self.norm2 = InputNorm(weights.norm1), InputNorm(weights.norm2)
        self.qkv, self.project = FrozenLinear(*weights.qkv), FrozenLinear(*weights.project)
        self.expand, self.contract = FrozenLinear(*weights.expand), FrozenLinear(*weights.contract)
        self.heads, self._activation, self.dim = heads, activation, len(weights.project[0])

    def attention(self, stream: Tensor, cls_only: bool = False, causal: bool = False) -> Tensor:
        normalised = self.norm1(stream)
        if cls_only:
            parts = self.qkv(normalised[..., :1, :], slice(self.dim)), *self.keys_and_values(normalised).chunk(2, -1)
        else:
            parts = self.qkv(normalised).chunk(3, -1)
        return self.project(attend(*parts, heads=self.heads, causal=causal))

    def keys_and_values(self, normalised: Tensor) -> Tensor:
        return self.qkv(normalised, slice(self.dim, None))

    def mlp(self, normalised: Tensor) -> Tensor:
        wide = self.expand(normalised)
        if self._activation == "silu":
            return self.contract(F.silu(wide))
        return self.contract(F.gelu(wide, approximate="tanh" if self._activation == "gelu_tanh" else "none"))

    def token_bytes(self, itemsize: int) -> tuple[int, int]:
        """What the backward pass needs of each token: for attention, and for the MLP."""
        return (4 + 4 * itemsize) * self.dim + 4 * self.heads, 4 * self.dim + itemsize * len(self.expand.weight)


def frozen_blocks(blocks: Sequence[BlockWeights], heads: int, activation: Activation) -> Sequence[FrozenBlock]:
    return cast(Sequence[FrozenBlock], nn.ModuleList(FrozenBlock(block, heads, activation) for block in blocks))


@dataclass(frozen=True)
class ImageWeights:
    """A standard vision transformer at one image size."""

    mean: Sequence[float]
    std: Sequence[float]
    kernel: Tensor
    """[dim, 3, patch, patch]."""
    blank: Tensor
    """[tokens, dim]: what a blank image gives before any norm. CLS, any registers, then the patches' positions."""
    first_norm: nn.LayerNorm | None
    blocks: Sequence[BlockWeights]
    norm: nn.LayerNorm
    heads: int
    activation: Activation

    @classmethod
    @torch.no_grad()
    def of(cls, backbone: Backbone, image_size: int) -> "ImageWeights":
        standard = backbone.standard
        assert standard is not None and isinstance(backbone.norm, nn.LayerNorm)
        blank = backbone.input_of(standard.first_norm or backbone.layers[0], torch.zeros(1, 3, image_size, image_size))
        blocks = [standard.block_weights(layer) for layer in backbone.layers]
        stem = backbone.mean, backbone.std, standard.patchify.weight, blank[0], standard.first_norm
        return cls(*stem, blocks, backbone.norm, standard.heads, standard.activation)


class ImageTower(Frozen):
    blank: Tensor
    is_patch: Tensor
    """[tokens, 1]."""

    def __init__(self, weights: ImageWeights, image_size: int) -> None:
        super().__init__()
        self._patch, (self.tokens, self.dim) = weights.kernel.shape[-1], weights.blank.shape
        self.side = image_size // self._patch
        self.first_patch = self.tokens - self.side**2
        self.normalise = Normalise(weights.mean, weights.std)
        self.patchify = FrozenLinear(weights.kernel.permute(0, 2, 3, 1).flatten(1))
        self.hold(blank=weights.blank, is_patch=(torch.arange(self.tokens)[:, None] >= self.first_patch).float())
        self.first_norm = FrozenNorm(weights.first_norm) if weights.first_norm else nn.Identity()
        self.blocks = frozen_blocks(weights.blocks, weights.heads, weights.activation)
        self.norm = FrozenNorm(weights.norm)

    def stream(self, pixels: Tensor, frame_vectors: Tensor | None = None) -> Tensor:
        """The first block's input, float32 [clips, frames, tokens, dim]."""
        grid = pixels.unflatten(3, (self.side, self._patch)).unflatten(2, (self.side, self._patch))
        patches = self.normalise(grid.transpose(3, 4).contiguous()).flatten(4).flatten(2, 3)
        # In 16 bits this one product would put CLIP's last tokens 2% off.
        with without_autocast(pixels):
            stream = F.pad(self.patchify(patches), (0, 0, self.first_patch, 0)).add_(self.blank)
        return self.first_norm(stream if frame_vectors is None else stream + frame_vectors[:, None])
