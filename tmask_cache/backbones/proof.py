"""What a model must show before any cache is made for it. Only its first block runs, which keeps this quick."""

import torch

from tmask_cache.backbones.backbone import Backbone, grid_side
from tmask_cache.errors import UserError

REQUIREMENT = (
    "A backbone must be a plain vision transformer for single images, such as dinov2-base, V-JEPA 2 or VideoMAE."
)


@torch.no_grad()
def prove(backbone: Backbone, image_size: int) -> None:
    if fault := _fault(backbone, image_size):
        raise UserError(f"{backbone.name} {fault}. {REQUIREMENT}")


def _fault(backbone: Backbone, image_size: int) -> str | None:
    patch, random = backbone.patch_size, torch.Generator().manual_seed(0)
    side = grid_side(backbone.name, patch, image_size)
    steps, frames = (2, [2 * backbone.tubelet]) if backbone.tubelet else (1, [])
    patches = steps * side * side
    image, noise = torch.randn(2, *frames, 3, image_size, image_size, generator=random)
    # A scattered half of the patches changes, so that no other order of the tokens gives the same pattern.
    changed = torch.randperm(patches, generator=random) % 2 == 0
    pixels = changed.view(steps, 1, side, side).repeat_interleave(patch, -2).repeat_interleave(patch, -1)
    pixels = pixels.repeat_interleave(backbone.tubelet, 0) if backbone.tubelet else pixels[0]
    pair = torch.stack([image, torch.where(pixels, noise, image)])

    tokens = backbone.input_of(backbone.layers[0], pair)
    extra = tokens.shape[1] - patches
    if (
        tokens.ndim != 3
        or len(tokens) != 2
        or extra < 0
        or (backbone.tubelet and extra)
        or tokens.shape[2] != backbone.dim
    ):
        return f"gives tokens of shape {tuple(tokens.shape[1:])} for {patches} patches of width {backbone.dim}"
    (first,), (again,) = backbone.run(pair, [1]), backbone.run(torch.stack([image, image]), [1])
    if not torch.allclose(first[0], again[0], atol=1e-4, equal_nan=True):
        return "gives the same image other tokens the second time"
    moved = (tokens[0] - tokens[1]).norm(dim=-1)[-patches:]
    if (moved[~changed] >= moved[changed].min()).any():
        return "does not end its tokens with the patches, row by row"
    if backbone.tubelet and not _grid_fits(backbone, side):
        return f"places its patches on another grid than that of {image_size} pixels"
    return None


def _grid_fits(backbone: Backbone, side: int) -> bool:
    """A model with rotary positions keeps the side of its grid in each block, and takes any number of tokens."""
    return all(getattr(part, "grid_size", side) == side for part in backbone.layers.modules())
