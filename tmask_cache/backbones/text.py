"""What a CLIP has besides its image tower."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from tmask_cache.backbones.backbone import Backbone, BlockWeights
from tmask_cache.backbones.products import Activation
from tmask_cache.system.files import digest


def values_digest(tensors: Iterable[Tensor]) -> str:
    return digest([hashlib.sha256(tensor.detach().float().contiguous().numpy().data).hexdigest() for tensor in tensors])


@dataclass(frozen=True)
class TextSide:
    """A causal transformer, read at a text's last token."""

    tokenise: Callable[[str], list[int]]
    """With the marks for the start and the end, and never cut short."""
    embedding: Tensor
    positions: Tensor
    blocks: Sequence[BlockWeights]
    heads: int
    activation: Activation
    norm: nn.LayerNorm
    projection: Tensor
    """[width, dim]."""
    image_projection: Tensor
    """[width, the image tower's dim], for its CLS token after the final LayerNorm."""
    scale: float
    """Turns cosines into logits."""

    def digest(self) -> str:
        read = [self.embedding, self.positions, self.projection, self.image_projection, *self.norm.parameters()]
        for block in self.blocks:
            read += [*block.qkv, *block.project, *block.expand, *block.contract]
            read += [*block.norm1.parameters(), *block.norm2.parameters()]
        return digest([values_digest(read), self.heads, self.activation, f"{self.scale:.3g}"])


@dataclass(frozen=True, kw_only=True)
class Clip(Backbone):
    text: Callable[[], TextSide | None]
    """Reads the model again, since most uses have no need to hold this part. None if it is not built as OpenAI's."""


def text_side(backbone: Backbone) -> TextSide | None:
    return backbone.text() if isinstance(backbone, Clip) else None
