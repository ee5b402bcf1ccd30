"""CLIP's frozen text side, reading class names or prompts."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.backbones.text import TextSide
from tmask_cache.errors import UserError
from tmask_cache.finetune.networks.base import without_autocast
from tmask_cache.finetune.networks.frozen import Frozen, FrozenBlock, FrozenLinear, FrozenNorm, frozen_blocks


def as_words(label: str) -> str:
    """`sitting_still`, `sit-down` and `PlayingGuitar` as people would write them."""
    return " ".join(re.sub(r"[_\-/]|(?<=[a-z])(?=[A-Z])", " ", label).lower().split())


def cosine_logits(videos: Tensor, texts: Tensor, scale: float) -> Tensor:
    """In float32, since the scale of about 100 would magnify rounding."""
    with without_autocast(videos):
        return scale * F.normalize(videos.float(), dim=-1) @ F.normalize(texts.float(), dim=-1).T


class TextTower(Frozen):
    """For a fixed list of texts, each after `gap` places for learned vectors.

    Attention is causal, so the padding past the longest text changes nothing and is left out.
    """

    start: Tensor
    """[texts, length, dim]: the first block's input, with positions alone in the gap."""
    ends: Tensor

    def __init__(self, side: TextSide, texts: Sequence[str], gap: int = 0) -> None:
        super().__init__()
        numbers = [side.tokenise(text) for text in texts]
        longest, room = max(numbers, key=len), len(side.positions) - gap
        if len(longest) > room:
            raise UserError(
                f"The text {texts[numbers.index(longest)][:80]!r} has {len(longest):,} tokens, and the text side has "
                f"room for {room}. Shorten it."
            )
        words = side.embedding[torch.tensor([row + [0] * (len(longest) - len(row)) for row in numbers])]
        start = torch.cat([words[:, :1], F.pad(words[:, 1:], (0, 0, gap, 0))], 1)
        ends = torch.tensor([len(row) + gap - 1 for row in numbers])
        self.hold(start=start + side.positions[: start.shape[1]], ends=ends)
        self.blocks = frozen_blocks(side.blocks, side.heads, side.activation)
        self.ending = TextEnding(side, self.blocks[-1])

    def before_last_mlp(self, learned: Tensor | None = None) -> Tensor:
        """Each text's last token. `learned` is [texts, gap, dim]."""
        stream = self.start
        if learned is not None:
            stream = stream + F.pad(learned, (0, 0, 1, stream.shape[1] - 1 - learned.shape[1]))
        for number, block in enumerate(self.blocks, 1):
            stream = stream + block.attention(stream, causal=True)
            if number < len(self.blocks):  # By number, since tracing gives modules new identities.
                stream = stream + block.mlp(block.norm2(stream))
        return stream.take_along_dim(self.ends[:, None, None], 1)[:, 0]

    def forward(self, learned: Tensor | None = None) -> Tensor:
        """[texts, width] in the space that images are projected to."""
        return self.ending(self.before_last_mlp(learned))


class TextEnding(nn.Module):
    """The last MLP, the final LayerNorm and the projection."""

    def __init__(self, side: TextSide, block: FrozenBlock) -> None:
        super().__init__()
        self.block, self.norm, self.project = block, FrozenNorm(side.norm), FrozenLinear(side.projection)

    def forward(self, stream: Tensor) -> Tensor:
        return self.project(self.norm(stream + self.block.mlp(self.block.norm2(stream))))
