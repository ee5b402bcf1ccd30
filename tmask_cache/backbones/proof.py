"""What a model must show before any cache is made for it. Only its first block runs, which keeps this quick."""

import torch

from tmask_cache.backbones.backbone import Backbone, grid_side
from tmask_cache.errors import UserError

REQUIREMENT = "A backbone must be a plain vision transformer for single images, such as dinov2-base."


@torch.no_grad()
def prove(backbone: Backbone, image_size: int) -> None:
    if fault := _fault(backbone, image_size):
        raise UserError(f"{backbone.name} {fault}. {REQUIREMENT}")


def _fault(backbone: Backbone, image_size: int) -> str | None:
    patch, random = backbone.patch_size, torch.Generator().manual_seed(0)
    side = grid_side(backbone.name, patch, image_size)
    image, noise = torch.randn(2, 3, image_size, image_size, generator=random)
    # A scattered half of the patches changes, so that no other order of the tokens gives the same pattern.
    changed = torch.randperm(side * side, generator=random) % 2 == 0
    pixels = changed.view(side, side).repeat_interleave(patch, 0).repeat_interleave(patch, 1)
    pair = torch.stack([image, torch.where(pixels, noise, image)])

    tokens = backbone.input_of(backbone.layers[0], pair)
    if tokens.ndim != 3 or len(tokens) != 2 or tokens.shape[1] < side * side or tokens.shape[2] != backbone.dim:
        return f"gives tokens of shape {tuple(tokens.shape[1:])} for {side * side} patches of width {backbone.dim}"
    (first,), (again,) = backbone.run(pair, [1]), backbone.run(torch.stack([image, image]), [1])
    if not torch.allclose(first[0], again[0], atol=1e-4, equal_nan=True):
        return "gives the same image other tokens the second time"
    moved = (tokens[0] - tokens[1]).norm(dim=-1)[-side * side :]
    if (moved[~changed] >= moved[changed].min()).any():
        return "does not end its tokens with the patches, row by row"
    return None
