"""A user's masking rule."""

import torch


def top_row(tokens, distances):
    """Of every frame, the first too."""
    return (torch.arange(tokens.shape[2]) < 4).expand(tokens.shape[:3])
