"""Equation 1: how much each patch's token changes from one sampled frame to the next."""

from torch import Tensor


def token_distances(tokens: Tensor) -> Tensor:
    """[..., frames, patches, dim] to [..., frames - 1, patches]: the L1 distance, as a mean over channels."""
    tokens = tokens.float()
    return (tokens[..., 1:, :, :] - tokens[..., :-1, :, :]).abs_().mean(-1)
