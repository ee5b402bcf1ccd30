"""The methods' names, defaults and costs. Nothing here imports PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tmask_cache.errors import UserError

RANDOM = "random"


@dataclass(frozen=True)
class Defaults:
    """A method's recipe on one family of backbones. SGD has a momentum of 0.9."""

    lr: float
    weight_decay: float
    optimiser: Literal["adamw", "sgd"] = "adamw"
    lr_batch: int | None = None
    """The batch size that `lr` is for, where the rate grows in proportion to the batch."""
    batch_size: int = 32

    def rate(self, batch_size: int) -> float:
        return self.lr * batch_size / self.lr_batch if self.lr_batch else self.lr


@dataclass(frozen=True)
class Method:
    title: str
    """As in Table V."""
    code: str
    """The module in this package, and the class."""
    backbones: tuple[str, ...]
    """The first is the default. A method with a frozen backbone takes others of these families too."""
    weights: tuple[str, ...]
    """The published weights by name, the default first. With none, a file is needed."""
    defaults: Mapping[str, Defaults]
    """By the backbone's family."""
    frozen: bool = False
    """Whether the backbone stays as it is."""
    text: bool = False
    """Whether it reads the class names."""
    version: int = 1
    """Of its arithmetic. Raising it starts new runs."""


@dataclass(frozen=True)
class Vit:
    family: str
    dim: int
    blocks: int
    patch_size: int
    registers: int = 0

    def tokens(self, image_size: int) -> int:
        return 1 + self.registers + (image_size // self.patch_size) ** 2


VITS = {"clip-vit-b16": Vit("clip", 768, 12, 16)} | {
    f"dinov2-{size}{suffix}": Vit("dinov2", dim, blocks, 14, registers)
    for suffix, registers in (("", 0), ("-reg", 4))
    for size, dim, blocks in (("small", 384, 12), ("base", 768, 12), ("large", 1024, 24))
}
SWINS = {"swin-b": (128, (2, 2, 18, 2)), "swin-s": (96, (2, 2, 18, 2)), "swin-t": (96, (2, 2, 6, 2))}
"""The first stage's width, and each stage's blocks."""
SWIN_PATCH, SWIN_WINDOW = (2, 4, 4), (8, 7, 7)

_ADAPTERS = Defaults(1e-3, 0.01, lr_batch=256)
METHODS = {
    "st-adapter": Method(
        "ST-Adapter",
        "st_adapter:StAdapter",
        tuple(VITS),
        ("published",),
        {"clip": _ADAPTERS, "dinov2": Defaults(1e-3, 0.01, batch_size=8)},
        frozen=True,
    ),
    "aim": Method(
        "AIM",
        "aim:Aim",
        tuple(VITS),
        ("published",),
        {"clip": Defaults(3e-4, 0.05), "dinov2": Defaults(1e-3, 0.05, batch_size=8)},
        frozen=True,
    ),
    "vita-clip": Method(
        "Vita-CLIP",
        "vita_clip:VitaClip",
        ("clip-vit-b16",),
        ("published",),
        {"clip": Defaults(4e-4, 0.05)},
        frozen=True,
        text=True,
    ),
    "m2-clip": Method(
        "M2-CLIP", "m2_clip:M2Clip", ("clip-vit-b16",), ("published",), {"clip": _ADAPTERS}, frozen=True, text=True
    ),
    "video-swin": Method(
        "Video Swin", "video_swin:VideoSwin", tuple(SWINS), ("kinetics", "imagenet"), {"swin": Defaults(3e-4, 0.05)}
    ),
    "tsm": Method("TSM", "tsm:Tsm", ("resnet50",), ("imagenet",), {"resnet50": Defaults(0.02, 1e-4, "sgd", 128)}),
    "i3d": Method("I3D", "i3d:I3d", ("inception",), (), {"inception": Defaults(1e-4, 0.05)}),
}


def method_named(name: str) -> Method:
    if name not in METHODS:
        raise UserError(f"There is no method {name!r}. Give one of {', '.join(METHODS)}.")
    return METHODS[name]


def swin_grid(stage: int, frames: int, image_size: int) -> tuple[int, int, int]:
    side = -(-image_size // (SWIN_PATCH[1] * 2**stage))
    return -(-frames // SWIN_PATCH[0]), side, side


def swin_stages(backbone: str, frames: int, image_size: int) -> list[tuple[int, int, int, int, int]]:
    """Each stage's blocks, width and tokens, its tokens once padded to whole windows, and a window's tokens."""
    (dim, depths), stages = SWINS[backbone], []
    for stage, blocks in enumerate(depths):
        tokens = padded = window = 1
        for length, most in zip(swin_grid(stage, frames, image_size), SWIN_WINDOW, strict=True):
            span = min(length, most)
            tokens, padded, window = tokens * length, padded * -(-length // span) * span, window * span
        stages.append((blocks, dim * 2**stage, tokens, padded, window))
    return stages


def forward_flops(method: str, backbone: str, frames: int, image_size: int) -> float | None:
    """Of one clip, at two for each multiply-add. None for a backbone that is not listed here."""
    if method == "video-swin":
        stages = swin_stages(backbone, frames, image_size)
        blocks = sum(n * dim * (16 * dim * t + (8 * dim + 4 * window) * p) for n, dim, t, p, window in stages)
        return blocks + sum(4 * dim**2 * tokens for _, dim, tokens, _, _ in stages[1:])
    if method in ("tsm", "i3d"):
        return {"tsm": 162_900, "i3d": 69_400}[method] * frames * image_size**2
    if backbone not in VITS:
        return None
    vit = VITS[backbone]
    dim, tokens = vit.dim, vit.tokens(image_size)
    # Each token's products in a block, in units of dim squared, and the keys that it attends to.
    products = {"st-adapter": 13, "aim": 17.5, "vita-clip": 12, "m2-clip": 14}[method]
    keys = tokens + {"aim": frames, "vita-clip": frames + 9}.get(method, 0)
    # The last block's output is needed for the CLS token alone.
    last = 6.5 if method == "aim" else 2
    each = (vit.blocks - 1) * (products * dim + 2 * keys) + last * dim + 3 * vit.patch_size**2
    return 2 * frames * tokens * dim * each


def training_flops(method: str, backbone: str, frames: int, image_size: int) -> float | None:
    """Forward and backward, without checkpointing, which adds one forward pass."""
    forward = forward_flops(method, backbone, frames, image_size)
    return forward and forward * (2.1 if METHODS[method].frozen else 3)
