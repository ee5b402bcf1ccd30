"""ST-Adapter (Pan et al., NeurIPS 2022): in each block, the patches are mixed over time before the MLP."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tmask_cache.finetune.networks.adapted import OVER_TIME, Adapted, ConvolutionAdapter
from tmask_cache.finetune.networks.base import DROPOUT, Start, linear_head

_DINOV2_RATES = {"down": 0.1, "up": 0.1, "mix": 50.0}


class StAdapter(Adapted):
    def __init__(self, start: Start, classes: Sequence[str]) -> None:
        super().__init__(start, classes)
        dim, published = self.tower.dim, self.family == "clip"
        self.adapters = nn.ModuleList(ConvolutionAdapter(dim, OVER_TIME, bias=published) for _ in self.tower.blocks)
        self.classifier = linear_head(dim, len(classes), DROPOUT if published else 0.1)

    def features(self, pixels: Tensor) -> Tensor:
        return self.tower.norm(self.cls_tokens(pixels).mean(1))

    def adapted_block(self, stream: Tensor, number: int, last: bool) -> Tensor:
        block = self.tower.blocks[number]
        if last:  # Its adapter changes patches that nothing reads any more, in the authors' code too.
            stream = stream[:, :, :1] + block.attention(stream, cls_only=True)
        else:
            stream = stream + block.attention(stream)
            stream = torch.addcmul(stream, self.adapters[number](stream), self.tower.is_patch)
        return stream + block.mlp(block.norm2(stream))

    def rate_factor(self, name: str) -> float:
        return _DINOV2_RATES.get(name.split(".")[-2], 1.0) if self.family == "dinov2" else 1.0

    def token_bytes(self, itemsize: int) -> tuple[float, float, float]:
        dim, (attention, mlp) = self.tower.dim, self.tower.blocks[0].token_bytes(itemsize)
        adapter = 2 * itemsize * dim
        return adapter + mlp, attention + adapter + mlp, (4 + 2 * itemsize) * dim
