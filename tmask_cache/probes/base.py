"""What every probe takes and gives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from tmask_cache.settings import LEARNING_RATE

HEAD_WIDTH = 64
NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Shape:
    frames: int
    patches: int
    dim: int
    classes: int
    token_rms: float = 1.0
    """The size of a typical token entry, which sets the initial size of what is added to tokens."""

    @property
    def heads(self) -> int:
        """Heads of about 64 channels: 12 at ViT-B."""
        return next(heads for heads in range(math.ceil(self.dim / HEAD_WIDTH), 0, -1) if self.dim % heads == 0)


@dataclass(frozen=True)
class Clips:
    """A batch. The type of `tokens` is the type of the large matrix products; everything else is float32."""

    tokens: Tensor
    """[clips, frames, patches, dim]. For a probe that reads no patches: [clips, 1, 2, dim], mean CLS and patch."""
    keep: Tensor | None = None
    """Boolean [clips, frames, patches]: the tokens that serve as keys and values. None keeps all."""
    queries: Tensor | None = None
    """[clips, n]: which of a clip's flattened tokens serve as queries. None means all."""
    inverse_norm: Tensor | None = None
    """[clips, frames, patches]: `inverse_norm(tokens)`, where the caller has it already."""
    seed: int = 0
    """For a probe that draws random numbers, as dropout does."""
    scratch: bool = False
    """Whether the probe may hold its `scratch_bytes`. Each pass's backward pass then comes before the next pass."""
    motion: Tensor | None = None
    """`probes.motion.describe_motion(tokens)`, where the caller has it already."""

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, clips: slice) -> "Clips":
        return replace(self, **{name: value[clips] for name, value in vars(self).items() if isinstance(value, Tensor)})  # type: ignore[arg-type]


def inverse_norm(tokens: Tensor) -> Tensor:
    """What LayerNorm multiplies each centred token by."""
    tokens = tokens.float()
    variance = torch.linalg.vector_norm(tokens, dim=-1).square() / tokens.shape[-1] - tokens.mean(-1).square()
    return (variance.clamp(min=0) + NORM_EPSILON).rsqrt()


class Probe(nn.Module):
    """`embed` gives a clip embedding, and `classifier` turns that into logits."""

    learning_rate: ClassVar[float] = LEARNING_RATE
    version: ClassVar[int] = 1
    """Of a built-in probe's arithmetic. Raising it starts new runs."""
    reads_patches: ClassVar[bool] = True
    attends_between_tokens: ClassVar[bool] = False
    """Such a probe costs the square of the token count: it runs on a few clips at a time and can sample queries."""
    uses_inverse_norm: ClassVar[bool] = False
    uses_motion: ClassVar[bool] = False
    own_tokens: ClassVar[int] = 0
    """Learned tokens after the patches, which can be sampled as queries too."""

    classifier: nn.Module

    def embed(self, clips: Clips) -> Tensor:
        raise NotImplementedError

    def clips_per_pass(self, tokens: int, device: torch.device, queries: int | None) -> int | None:
        """The most clips of `tokens` tokens to embed at once, or None for a whole batch."""
        return None

    def clip_bytes(self, shape: Shape, dtype: torch.dtype, device: torch.device, queries: int | None) -> int:
        """What each clip of a training pass takes at its peak, besides its tokens and the probe's weights."""
        return 4 * 4 * shape.heads * shape.frames * shape.patches * self.reads_patches

    def scratch_bytes(self, shape: Shape, dtype: torch.dtype, device: torch.device, queries: int | None) -> int:
        """Further memory that makes training quicker, and that the probe can do without."""
        return 0

    def fixed_bytes(self, dtype: torch.dtype) -> int:
        """What a pass of any size takes besides the parameters."""
        return 0

    def extra_loss(self, labels: Tensor) -> Tensor | None:
        """For each clip of the training pass just made, what is added to the cross-entropy of its logits."""
        return None

    def rate_factor(self, name: str) -> float:
        """What the learning rate is multiplied by for this parameter."""
        return 1.0

    def decaying(self) -> set[str]:
        """The layers' weights, and not biases, norms, prompts or positions."""
        return {name for name, value in self.named_parameters() if value.ndim > 1 and name.endswith("weight")}

    def forward(self, tokens: Tensor | Clips, keep: Tensor | None = None) -> Tensor:
        return self.classifier(self.embed(tokens if isinstance(tokens, Clips) else Clips(tokens, keep)))


class StackableProbe(Probe):
    """A small probe that is written for many sets of weights at once, so that a sweep of them runs as one."""

    def embed_stack(self, weights: Mapping[str, Tensor], clips: Clips, keep: Tensor | None) -> Tensor:
        """[probes, clips, width]. Each weight has a first axis of probes, and `keep` one of probes or of 1."""
        raise NotImplementedError

    def embed(self, clips: Clips) -> Tensor:
        weights = {name: weight[None] for name, weight in self.named_parameters(remove_duplicate=False)}
        return self.embed_stack(weights, clips, None if clips.keep is None else clips.keep[None])[0]


def stacked_linear(weights: Mapping[str, Tensor], layer: str, rows: Tensor) -> Tensor:
    """Each probe's `layer` on its own [probes, clips, width]. In this order the weight's gradient needs no copy."""
    return torch.baddbmm(weights[f"{layer}.bias"][..., None], weights[f"{layer}.weight"], rows.mT).mT


def mlp(dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(dim, 4 * dim), nn.GELU(), nn.Linear(4 * dim, dim))


def project_values(attention: nn.MultiheadAttention, pooled: Tensor) -> Tensor:
    """Attention's output from each head's weighted mean of its inputs, [clips, heads, dim].

    The weights sum to 1, so the value projection commutes with the mean and is applied once per head.
    """
    weight = attention.in_proj_weight.chunk(3)[2].unflatten(0, (attention.num_heads, -1))
    values = torch.bmm(pooled.transpose(0, 1), weight.mT).transpose(0, 1).flatten(1)
    return attention.out_proj(values + attention.in_proj_bias.chunk(3)[2])
