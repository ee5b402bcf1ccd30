"""Vita-CLIP (Wasim et al., CVPR 2023): learned prompts and summaries of the frames join CLIP's frozen attention."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tmask_cache.backbones.text import TextSide
from tmask_cache.finetune.networks.adapted import Adapted
from tmask_cache.finetune.networks.base import Start
from tmask_cache.finetune.networks.frozen import FrozenLinear, attend
from tmask_cache.finetune.networks.stand_ins import Draws
from tmask_cache.finetune.networks.text import TextTower, as_words, cosine_logits

GLOBAL_PROMPTS = TEXT_PROMPTS = 8


class Prompts(nn.Module):
    """One block's further tokens."""

    def __init__(self, dim: int, heads: int, frames: int, bound: float, draws: Draws) -> None:
        super().__init__()
        self.project = FrozenLinear(*draws.linear(dim, dim))
        self.summary_norm, self.summary = nn.LayerNorm(dim), nn.MultiheadAttention(dim, heads, batch_first=True)
        self.global_prompts = nn.Parameter(torch.empty(GLOBAL_PROMPTS, dim).uniform_(-bound, bound))
        self.local_prompts = nn.Parameter(torch.empty(frames, dim).uniform_(-bound, bound))

    def forward(self, cls_tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens that all of a clip's frames see, [clips, prompts, dim], and each frame's summary."""
        projected = self.project(cls_tokens).float()
        normalised = self.summary_norm(projected)
        summaries = projected + self.summary(normalised, normalised, normalised, need_weights=False)[0]
        everywhere = self.global_prompts.expand(projected.shape[0], -1, -1)
        return torch.cat([everywhere, self.local_prompts + projected], 1), summaries


class PromptedNames(nn.Module):
    """Scores a video against each class's learned vectors and name."""

    def __init__(self, side: TextSide, classes: Sequence[str]) -> None:
        super().__init__()
        self.text, self._scale = TextTower(side, [f"{as_words(name)}." for name in classes], TEXT_PROMPTS), side.scale
        self.prompts = nn.Parameter(torch.empty(len(classes), TEXT_PROMPTS, side.embedding.shape[1]).normal_(std=0.02))

    def forward(self, videos: Tensor) -> Tensor:
        return cosine_logits(videos, self.text(self.prompts), self._scale)


class VitaClip(Adapted):
    classifier: PromptedNames

    def __init__(self, start: Start, classes: Sequence[str]) -> None:
        super().__init__(start, classes)
        dim, side, draws = self.tower.dim, start.loaded.text, Draws(1)
        bound = math.sqrt(6 / (self.tower.patchify.weight.shape[1] + dim))
        self.prompts = nn.ModuleList(Prompts(dim, b.heads, self.frames, bound, draws) for b in self.tower.blocks)
        self.frame_vectors = nn.Parameter(torch.empty(self.frames, dim).normal_(std=0.02))
        self.project, self.classifier = FrozenLinear(side.image_projection), PromptedNames(side, classes)

    def features(self, pixels: Tensor) -> Tensor:
        return self.project(self.tower.norm(self.cls_tokens(pixels)).mean(1))

    def adapted_block(self, stream: Tensor, number: int, last: bool) -> Tensor:
        """The further tokens are dropped after attention, so they serve as keys and values alone."""
        block = self.tower.blocks[number]
        normalised = block.norm1(stream)
        shared, summaries = (block.keys_and_values(block.norm1(t)) for t in self.prompts[number](stream[:, :, 0]))
        shared = shared[:, None].expand(-1, self.frames, -1, -1)
        keys_and_values = torch.cat([block.keys_and_values(normalised), shared, summaries[:, :, None]], 2)
        if last:
            stream, normalised = stream[:, :, :1], normalised[:, :, :1]
        queries = block.qkv(normalised, slice(block.dim))
        stream = stream + block.project(attend(queries, *keys_and_values.chunk(2, -1), heads=block.heads))
        return stream + block.mlp(block.norm2(stream))

    def token_bytes(self, itemsize: int) -> tuple[float, float, float]:
        dim, (attention, mlp) = self.tower.dim, self.tower.blocks[0].token_bytes(itemsize)
        further = (2 * itemsize * (GLOBAL_PROMPTS + self.frames + 1) + 16 + 6 * itemsize) * dim / self.tower.tokens
        return attention + mlp + further, attention + mlp + further, (4 + 2 * itemsize) * dim + further

    def fixed_bytes(self, dtype: torch.dtype) -> int:
        if not isinstance(self.classifier, PromptedNames):  # TransDARC's head has taken its place.
            return super().fixed_bytes(dtype)
        text = self.classifier.text
        activations = text.start.shape[:2].numel() * sum(sum(b.token_bytes(dtype.itemsize)) for b in text.blocks)
        return super().fixed_bytes(dtype) + activations
