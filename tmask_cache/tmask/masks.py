"""Which tokens a probe may attend to. A mask is boolean [..., frames, patches], and True means kept."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tmask_cache.errors import UserError
from tmask_cache.tmask.noise import seeded_noise


def temporal_mask(distances: Tensor, tau: float | Tensor) -> Tensor:
    """Remove the later token of each pair that is closer than tau. The first frame is always kept."""
    return _with_first_frame(distances >= tau)


def random_mask(distances: Tensor, tau: float, seeds: Tensor) -> Tensor:
    """Remove as many tokens from each clip as T-Mask would, at places drawn from the clip's int64 seed."""
    removed = (distances < tau).flatten(-2)
    places = seeded_noise(seeds, removed.shape[-1]).argsort(-1)
    return _with_first_frame(~removed.gather(-1, places).view_as(distances))


def topk(tokens: Tensor, distances: Tensor, k: int = 16) -> Tensor:
    """Keep the first frame, and of each later one the `k` patches that changed most. Ties go to the earlier patch."""
    if type(k) is not int or k < 1:
        raise UserError(f"The mask topk has k={k!r}. Give a whole number of patches from 1, as in --mask-option k=4.")
    places = distances.argsort(dim=-1, descending=True, stable=True)[..., :k]
    return _with_first_frame(torch.zeros_like(distances, dtype=torch.bool).scatter_(-1, places, True))


def masked_share(keep: Tensor) -> Tensor:
    """Per clip, over all its tokens."""
    return 1 - keep.float().mean((-2, -1))


def _with_first_frame(keep: Tensor) -> Tensor:
    return F.pad(keep, (0, 0, 1, 0), value=True)
