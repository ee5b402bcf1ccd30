"""Frozen weights that are random. They are never stored, so they must come out the same on every machine."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from tmask_cache.backbones.backbone import Affine, BlockWeights
from tmask_cache.backbones.from_open_clip import clip_tokens
from tmask_cache.backbones.text import TextSide
from tmask_cache.finetune.networks.base import IMAGENET
from tmask_cache.finetune.networks.frozen import ImageWeights
from tmask_cache.finetune.networks.methods import Vit
from tmask_cache.probes.base import HEAD_WIDTH


class Draws:
    """From NumPy's legacy generator, whose stream is fixed for good. PyTorch's varies with release and processor."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.RandomState(seed)

    def uniform(self, bound: float, *shape: int) -> Tensor:
        values = torch.empty(shape)
        if not values.is_meta:
            values.numpy()[...] = np.frombuffer(self._random.bytes(values.numel()), np.int8).reshape(shape)
            values.add_(0.5).mul_(bound / 128)
        return values

    def linear(self, inputs: int, outputs: int) -> Affine:
        """Distributed as a new `nn.Linear`."""
        bound = 1 / math.sqrt(inputs)
        return self.uniform(bound, outputs, inputs), self.uniform(bound, outputs)

    def block(self, dim: int) -> BlockWeights:
        attention = nn.LayerNorm(dim), self.linear(dim, 3 * dim), self.linear(dim, dim)
        return BlockWeights(*attention, nn.LayerNorm(dim), self.linear(dim, 4 * dim), self.linear(4 * dim, dim))


def random_image_weights(vit: Vit, image_size: int) -> ImageWeights:
    draws, clip = Draws(0), vit.family == "clip"
    return ImageWeights(
        *IMAGENET,
        draws.uniform(1 / vit.patch_size, vit.dim, 3, vit.patch_size, vit.patch_size),
        draws.uniform(0.5, vit.tokens(image_size), vit.dim),
        nn.LayerNorm(vit.dim) if clip else None,
        [draws.block(vit.dim) for _ in range(vit.blocks)],
        nn.LayerNorm(vit.dim),
        vit.dim // HEAD_WIDTH,
        "silu" if clip else "gelu",
    )


def random_text_side(image_dim: int) -> TextSide:
    """Of CLIP ViT-B/16's size."""
    draws, dim, tokenise = Draws(2), 512, clip_tokens()
    assert tokenise is not None
    words = tokenise, draws.uniform(0.03, 49_408, dim), draws.uniform(0.02, 77, dim)
    blocks = [draws.block(dim) for _ in range(12)], dim // HEAD_WIDTH
    projections = draws.linear(dim, dim)[0], draws.linear(image_dim, dim)[0]
    return TextSide(*words, *blocks, "silu", nn.LayerNorm(dim), *projections, 100.0)
