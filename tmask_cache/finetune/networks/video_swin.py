"""Video Swin (Liu et al., CVPR 2022), as torchvision builds it."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models import get_model_weights
from torchvision.models.video import SwinTransformer3d

from tmask_cache.finetune.networks.methods import SWIN_PATCH, SWIN_WINDOW, SWINS, swin_grid, swin_stages
from tmask_cache.finetune.networks.weight_files import Weights, timm_weights
from tmask_cache.finetune.networks.whole import Whole
from tmask_cache.finetune.networks.window_attention import WindowAttention

_HEAD_WIDTH = 32
_BODY_RATE = 0.1


class VideoSwin(Whole):
    layouts = "a Video Swin of torchvision or of its authors, or an image Swin with windows of 7, of that size"

    @staticmethod
    def new_body(backbone: str, frames: int, image_size: int) -> tuple[nn.Module, int]:
        dim, depths = SWINS[backbone]
        heads = [dim * 2**stage // _HEAD_WIDTH for stage in range(len(depths))]
        body = SwinTransformer3d(list(SWIN_PATCH), dim, list(depths), heads, list(SWIN_WINDOW), num_classes=1)
        for stage, blocks in enumerate(body.features[::2]):
            for block in blocks:
                block.attn = WindowAttention(block.attn, swin_grid(stage, frames, image_size))
        body.head = nn.Identity()
        return body, body.num_features

    @staticmethod
    def download(backbone: str, weights: str) -> Weights:
        if weights == "imagenet":
            size = {"t": "tiny", "s": "small", "b": "base"}[backbone[-1]]
            return timm_weights(f"swin_{size}_patch4_window7_224.ms_in1k")
        published = get_model_weights(f"swin3d_{backbone[-1]}").KINETICS400_V1
        return published.get_state_dict(progress=False, check_hash=True, weights_only=True, map_location="cpu")

    @staticmethod
    def renamed(found: Weights) -> Weights:
        # timm counts each merging of patches to the stage after it, and the authors to the one before.
        merging = 1 if any("layers.0.downsample" in name for name in found) else -1
        named = {}
        for name, value in found.items():
            name = re.sub(
                r"^layers\.(\d+)\.blocks", lambda m: f"features.{2 * int(m[1])}", name.removeprefix("backbone.")
            )
            name = re.sub(r"^layers\.(\d+)\.downsample", lambda m: f"features.{2 * int(m[1]) + merging}", name)
            if not re.search(r"^(cls_)?head\.|relative_position_index|attn_mask", name):
                named[name.replace("mlp.fc1", "mlp.0").replace("mlp.fc2", "mlp.3")] = value
        kernel = named.get("patch_embed.proj.weight")
        return _inflated(named) if kernel is not None and kernel.ndim == 4 else named

    def features(self, pixels: Tensor) -> Tensor:
        body: Any = self.body
        stream = self.block(body.patch_embed, self.normalise(pixels).permute(0, 4, 1, 2, 3))
        for part in body.features:
            for block in part if isinstance(part, nn.Sequential) else [part]:
                stream = self.block(block, stream.float())
        return body.norm(stream).mean((1, 2, 3))

    def rate_factor(self, name: str) -> float:
        return _BODY_RATE if name.startswith("body.") else 1.0

    def block_bytes(self, itemsize: int, device: torch.device) -> list[tuple[float, float]]:
        pixels, blocks = 3 * self.frames * self.image_size**2, list[tuple[float, float]]()
        for count, dim, tokens, padded, window in swin_stages(self.backbone, self.frames, self.image_size):
            merging = 8 * dim * tokens, (8 + 2 * itemsize) * dim * tokens
            blocks.append(merging if blocks else (4 * pixels, itemsize * pixels + 4 * dim * tokens))
            # Only CUDA has a fused kernel for a bias that trains. Elsewhere attention is kept whole, in float32.
            attention = 3 * itemsize if device.type == "cuda" else 4 * (3 + window / _HEAD_WIDTH)
            needed = dim * (tokens * (8 + 9 * itemsize) + padded * (2 * itemsize + attention))
            blocks += [(4 * dim * tokens, needed)] * count
        return blocks

    def fixed_bytes(self, dtype: torch.dtype) -> int:
        stages = swin_stages(self.backbone, self.frames, self.image_size)
        biases = sum(count * padded * window * dim // _HEAD_WIDTH for count, dim, _, padded, window in stages)
        return super().fixed_bytes(dtype) + biases * dtype.itemsize


def _inflated(image: Weights) -> Weights:
    """The video model that gives a still clip the image model's output."""
    steps, tables = SWIN_PATCH[0], [name for name in image if name.endswith("bias_table")]
    kernel = torch.stack([image["patch_embed.proj.weight"] / steps] * steps, 2)
    repeated = {name: torch.cat([image[name]] * (2 * SWIN_WINDOW[0] - 1)) for name in tables}
    return image | repeated | {"patch_embed.proj.weight": kernel}
