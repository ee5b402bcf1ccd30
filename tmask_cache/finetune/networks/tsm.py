"""TSM (Lin et al., ICCV 2019): a ResNet-50 whose residual branches take some channels from neighbouring frames."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.resnet import Bottleneck, ResNet

from tmask_cache.finetune.networks.weight_files import Weights, timm_weights
from tmask_cache.finetune.networks.whole import BatchNorm, Whole

DEPTHS = (3, 4, 6, 3)


def _shifted(maps: Tensor, frames: int, step: int) -> Tensor:
    """An eighth of the channels comes from `step` frames later, and an eighth from as many earlier."""
    clips, eighth = maps.permute(0, 2, 3, 1).unflatten(0, (-1, frames)), maps.shape[1] // 8
    later, earlier, rest = clips.split([eighth, eighth, maps.shape[1] - 2 * eighth], -1)
    moved = (F.pad(part, (0, 0, 0, 0, 0, 0, -by, by)) for part, by in ((later, step), (earlier, -step)))
    return torch.cat([*moved, rest], -1).flatten(0, 1).permute(0, 3, 1, 2)


class _Shift(torch.autograd.Function):
    """Its gradient is the opposite shift: one copy, where autograd would make several."""

    @staticmethod
    def forward(context: Any, maps: Tensor, frames: int) -> Tensor:
        context.frames = frames
        return _shifted(maps, frames, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _shifted(gradient, context.frames, -1), None


class ShiftingConvolution(nn.Module):
    def __init__(self, plain: nn.Conv2d, frames: int) -> None:
        super().__init__()
        self.weight, self._frames = plain.weight, frames

    def forward(self, maps: Tensor) -> Tensor:
        return F.conv2d(_Shift.apply(maps, self._frames), self.weight)


def _blocks(body: Any) -> list[Any]:
    return [part for part in body.modules() if isinstance(part, Bottleneck)]


class Tsm(Whole):
    couples_clips = True
    layouts = "a ResNet-50 of torchvision or timm, or a ResNet-50 checkpoint of TSM's authors"

    @staticmethod
    def new_body(backbone: str, frames: int, image_size: int) -> tuple[nn.Module, int]:
        body = ResNet(Bottleneck, list(DEPTHS), num_classes=1, zero_init_residual=True, norm_layer=BatchNorm)
        for block in _blocks(body):
            block.conv1 = ShiftingConvolution(block.conv1, frames)
        width, body.fc = body.fc.in_features, nn.Identity()
        return body.to(memory_format=torch.channels_last), width

    @staticmethod
    def download(backbone: str, weights: str) -> Weights:
        return timm_weights("resnet50.a1_in1k")

    @staticmethod
    def renamed(found: Weights) -> Weights:
        named = {name.removeprefix("base_model.").replace(".net.", "."): value for name, value in found.items()}
        return {name: value for name, value in named.items() if not name.startswith(("fc.", "new_fc."))}

    def features(self, pixels: Tensor) -> Tensor:
        body: Any = self.body
        maps = self.normalise(pixels).flatten(0, 1).permute(0, 3, 1, 2)
        for block in (nn.Sequential(body.conv1, body.bn1, body.relu, body.maxpool), *_blocks(body)):
            maps = self.block(block, maps)
        return maps.mean((2, 3), dtype=torch.float32).unflatten(0, (-1, self.frames)).mean(1)

    def block_bytes(self, itemsize: int, device: torch.device) -> list[tuple[float, float]]:
        def area(stride: int) -> int:
            return self.frames * (-(-self.image_size // stride)) ** 2

        # Each convolution's input and each BatchNorm's are kept. Pooling keeps its choices as 64-bit numbers.
        stride, blocks = (
            4,
            [(12.0 * area(1), itemsize * (3.0 * area(1) + 128 * area(2)) + 64 * (8 + itemsize) * area(4))],
        )
        for block in _blocks(self.body):
            (width, given), before = block.conv1.weight.shape[:2], area(stride)
            stride *= block.stride
            values = (given + 2 * width) * before + (10 if block.downsample is None else 14) * width * area(stride)
            blocks.append((itemsize * given * before, itemsize * values))
        return blocks
