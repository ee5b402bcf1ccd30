"""What the methods that keep their backbone frozen have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.finetune.networks.base import Network, Start
from tmask_cache.finetune.networks.frozen import FrozenLinear, FrozenNorm, ImageTower


class Adapted(Network):
    """Only CLS tokens leave the tower, so its last block computes no others."""

    frame_vectors: Tensor | None
    """Added to each frame's tokens before any norm."""

    def __init__(self, start: Start, classes: Sequence[str]) -> None:
        super().__init__(start, classes)
        self.tower = ImageTower(start.loaded.image, start.image_size)
        self.register_parameter("frame_vectors", None)

    @property
    def frozen_parameters(self) -> int:
        layers = (part for part in self.modules() if isinstance(part, FrozenLinear | FrozenNorm))
        return self.tower.blank.numel() + sum(weight.numel() for layer in layers for weight in layer.buffers())

    def adapted_block(self, stream: Tensor, number: int, last: bool) -> Tensor:
        """[clips, frames, tokens, dim] in and out. The last block gives its first token alone."""
        raise NotImplementedError

    def cls_tokens(self, pixels: Tensor) -> Tensor:
        """[clips, frames, dim], before the final LayerNorm."""
        stream, blocks = self.tower.stream(pixels, self.frame_vectors), len(self.tower.blocks)
        for number in range(blocks):
            stream = self.block(self.adapted_block, stream, number, number == blocks - 1)
        return stream[:, :, 0]

    def token_bytes(self, itemsize: int) -> tuple[float, float, float]:
        """What the backward pass needs of each token in the first block, a middle one and the last."""
        raise NotImplementedError

    def kept_bytes(self, dtype: torch.dtype, device: torch.device) -> int:
        before_blocks = self.frame_vectors is not None and not isinstance(self.tower.first_norm, nn.Identity)
        return super().kept_bytes(dtype, device) + before_blocks * self.frames * self.tower.blank.nbytes

    def block_bytes(self, itemsize: int, device: torch.device) -> list[tuple[float, float]]:
        first, middle, last = self.token_bytes(itemsize)
        tokens, each = self.frames * self.tower.tokens, [first, *[middle] * (len(self.tower.blocks) - 2), last]
        return [(4 * tokens * self.tower.dim, tokens * needed) for needed in each]


class ConvolutionAdapter(nn.Module):
    """Down to half the width, a depthwise convolution that starts at zero, and up again. It has no activation.

    The convolution runs over the two axes before the last, which it reads in place as a channels-last image.
    """

    def __init__(self, dim: int, kernel: tuple[int, int], bias: bool = True) -> None:
        super().__init__()
        width = dim // 2
        self.down, self.up = nn.Linear(dim, width, bias), nn.Linear(width, dim, bias)
        self.mix = nn.Conv2d(width, width, kernel, padding=(kernel[0] // 2, kernel[1] // 2), groups=width, bias=bias)
        for name, parameter in self.named_parameters():
            if name not in ("down.weight", "up.weight"):
                nn.init.zeros_(parameter)

    def forward(self, rows: Tensor) -> Tensor:
        return self.up(self.mix(self.down(rows).permute(0, 3, 1, 2)).permute(0, 2, 3, 1))


OVER_TIME, OVER_SPACE = (3, 1), (3, 3)


class GeluAdapter(nn.Module):
    """Down, GELU, and up through a layer that starts at zero."""

    def __init__(self, dim: int, width: int, bias: bool = True) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(dim, width, bias), nn.Linear(width, dim, bias)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        nn.init.trunc_normal_(self.down.weight, std=0.02)

    def forward(self, rows: Tensor) -> Tensor:
        return self.up(F.gelu(self.down(rows)))
