"""STEP: a learned vector per frame, a global CLS token, one self-attention layer, and the mean of its outputs."""

import weakref
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.probes import fused
from tmask_cache.probes.base import Clips, Probe, Shape, project_values
from tmask_cache.probes.blocked import blocks_bytes
from tmask_cache.probes.scratch import SCRATCH
from tmask_cache.probes.step_pooling import padded_keys, pool
from tmask_cache.probes.tokens import clips_per_pass, query_rows


class StepProbe(Probe):
    attends_between_tokens = True
    own_tokens = 1

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.temporal = nn.Parameter(0.5 * shape.token_rms * torch.randn(shape.frames, shape.dim))
        self.cls = nn.Parameter(0.02 * torch.randn(shape.dim))
        self.attention = nn.MultiheadAttention(shape.dim, shape.heads, batch_first=True)
        self.classifier = nn.Linear(shape.dim, shape.classes)
        weakref.finalize(self, SCRATCH.free)

    def train(self, mode: bool = True) -> Self:
        if not mode:
            SCRATCH.free()
        return super().train(mode)

    def embed(self, clips: Clips) -> Tensor:
        # A subclass may learn something in front of the probe, and then the tokens need gradients.
        if clips.tokens.is_cpu and not clips.tokens.requires_grad:
            return self.embed_pooling_first(clips)
        return self.embed_fused(clips)

    def embed_pooling_first(self, clips: Clips) -> Tensor:
        return project_values(self.attention, pool(clips, self.attention, self._vectors()))

    def embed_fused(self, clips: Clips) -> Tensor:
        """Tokens are extended by a one-hot code of their frame, and the projections by the temporal vectors' images.

        So no token needs a gradient.
        """
        x, vectors, keep = self._extend(clips)
        projections = self._projections(vectors, x.dtype)
        attended = fused.attend(query_rows(x, clips.queries), x, keep, projections, self.attention.num_heads)
        return self.attention.out_proj(attended.sum(1, dtype=torch.float32) / attended.shape[1])

    def clips_per_pass(self, tokens: int, device: torch.device, queries: int | None) -> int:
        return clips_per_pass(tokens, queries, device, tokens_on_cpu=32768)

    def clip_bytes(self, shape: Shape, dtype: torch.dtype, device: torch.device, queries: int | None) -> int:
        asking, keys = _counts(shape, queries)
        if device.type == "cpu":
            # The keys' gradients are summed in float32.
            rows = shape.dim * (dtype.itemsize * (3 * asking + 4 * keys) + 8 * keys)
            return rows + blocks_bytes(shape.heads, asking, keys, dtype)
        row = (shape.dim + _code_width(shape.frames)) * dtype.itemsize
        return row * (6 * asking + 7 * keys) + fused.matrix_bytes(shape.heads, shape.dim, asking, keys, device)

    def scratch_bytes(self, shape: Shape, dtype: torch.dtype, device: torch.device, queries: int | None) -> int:
        """On a CPU, a pass's attention matrices, which the backward pass then need not compute again."""
        asking, keys = _counts(shape, queries)
        clips = self.clips_per_pass(shape.frames * shape.patches, device, queries)
        return clips * shape.heads * asking * keys * dtype.itemsize if device.type == "cpu" else 0

    def _vectors(self) -> Tensor:
        return torch.cat([self.temporal, self.cls[None]])

    def _extend(self, clips: Clips) -> tuple[Tensor, Tensor, Tensor | None]:
        """Tokens with their one-hot codes and the CLS token last; the codes' vectors; the mask to match."""
        count, frames, patches, dim = clips.tokens.shape
        codes = _code_width(frames)
        one_hot = torch.eye(codes, dtype=clips.tokens.dtype, device=clips.tokens.device)
        x = clips.tokens.new_empty(count, frames * patches + 1, dim + codes)
        x[:, :-1, :dim], x[:, -1, :dim] = clips.tokens.flatten(1, 2), 0
        x[:, :-1, dim:], x[:, -1, dim:] = one_hot[:frames].repeat_interleave(patches, dim=0), one_hot[frames]
        vectors = F.pad(self._vectors(), (0, 0, 0, codes - frames - 1))
        return x, vectors, None if clips.keep is None else F.pad(clips.keep.flatten(1), (0, 1), value=True)

    def _projections(self, vectors: Tensor, dtype: torch.dtype) -> fused.Projections:
        """Weight and bias for queries, keys and values, on extended tokens."""
        weight = self.attention.in_proj_weight
        weights = torch.cat([weight, weight @ vectors.T], dim=1).to(dtype).chunk(3)
        return list(zip(weights, self.attention.in_proj_bias.to(dtype).chunk(3), strict=True))


def _counts(shape: Shape, queries: int | None) -> tuple[int, int]:
    """The most queries and keys that a clip has."""
    tokens = shape.frames * shape.patches
    return min(queries or tokens + 1, tokens + 1), padded_keys(tokens)


def _code_width(frames: int) -> int:
    """Matrix units want widths in multiples of 32."""
    return (frames + 32) // 32 * 32
