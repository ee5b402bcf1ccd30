"""AIM (Yang et al., ICLR 2023): each block's frozen attention also runs along time, and three adapters train."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tmask_cache.finetune.networks.adapted import Adapted, GeluAdapter
from tmask_cache.finetune.networks.base import DROPOUT, Start, linear_head
from tmask_cache.finetune.networks.frozen import FrozenBlock, attend

_DEEPEST_DROP_PATH = 0.2
_DINOV2_RATES = {"up.weight": 0.3, "frame_vectors": 3.0}


class Aim(Adapted):
    def __init__(self, start: Start, classes: Sequence[str]) -> None:
        super().__init__(start, classes)
        dim, published = self.tower.dim, self.family == "clip"
        self.time, self.space, self.joint = (
            nn.ModuleList(GeluAdapter(dim, dim // 4, bias=published) for _ in self.tower.blocks) for _ in range(3)
        )
        self.frame_vectors = nn.Parameter(torch.zeros(self.frames, dim))
        self.norm = self.tower.norm.thawed()
        self.classifier = linear_head(dim, len(classes), DROPOUT if published else 0.1)

    def features(self, pixels: Tensor) -> Tensor:
        return self.norm(self.cls_tokens(pixels)).mean(1)

    def adapted_block(self, stream: Tensor, number: int, last: bool) -> Tensor:
        block = self.tower.blocks[number]
        stream = torch.addcmul(stream, self.time[number](_over_time(block, stream)), self._path(stream, number))
        attended = block.attention(stream, cls_only=last)
        stream = (stream[:, :, :1] if last else stream) + (attended + self.space[number](attended))
        normalised = block.norm2(stream)
        joint = torch.addcmul(block.mlp(normalised), self.joint[number](normalised), self._path(stream, number) / 2)
        return stream + joint

    def _path(self, stream: Tensor, number: int) -> Tensor:
        """Each clip's factor for a branch: 0 where training drops it."""
        kept = 1 - self.training * _DEEPEST_DROP_PATH * number / max(1, len(self.tower.blocks) - 1)
        factors = stream.new_ones(stream.shape[0], 1, 1, 1)
        return factors if kept == 1 else factors.bernoulli_(kept).div_(kept)

    def rate_factor(self, name: str) -> float:
        return _DINOV2_RATES.get(name.split(".", 2)[-1], 1.0) if self.family == "dinov2" else 1.0

    def token_bytes(self, itemsize: int) -> tuple[float, float, float]:
        dim, (attention, mlp) = self.tower.dim, self.tower.blocks[0].token_bytes(itemsize)
        adapter = 1.5 * itemsize * dim
        whole = 2 * attention + 3 * adapter + mlp
        return whole, whole, attention + adapter + (4 + 2 * itemsize) * dim


def _over_time(block: FrozenBlock, stream: Tensor) -> Tensor:
    """Each position's heads count as further heads of one attention over frames, so nothing is transposed."""
    normalised = block.norm1(stream)
    parts = (block.qkv(normalised, slice(part * block.dim, (part + 1) * block.dim)).flatten(2) for part in range(3))
    return block.project(attend(*parts, heads=stream.shape[2] * block.heads).view(stream.shape))
