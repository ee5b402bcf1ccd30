"""Probes and batches to compare a fast form with the textbook on."""

import torch

from tmask_cache.probes.base import Shape
from tmask_cache.probes.catalogue import build_probe

SHAPE = Shape(frames=4, patches=9, dim=128, classes=5)


def trained_looking(name, seed=0, device="cpu", shape=SHAPE):
    """Fresh biases are 0 and fresh scales 1, which would hide a mistake in folding them."""
    probe = build_probe(name, shape, seed)
    random = torch.Generator().manual_seed(seed)
    for parameter in probe.parameters():
        parameter.data += (0.3 if parameter.ndim == 1 else 0.03) * torch.randn(parameter.shape, generator=random)
    return probe.to(device)


def batch(masked, device="cpu", shape=SHAPE):
    """Four clips with 0%, 30%, 70% and all of their later tokens masked."""
    random = torch.Generator().manual_seed(1)
    tokens = 0.5 + torch.randn(4, shape.frames, shape.patches, shape.dim, generator=random)
    keep = torch.rand(tokens.shape[:3], generator=random) >= torch.tensor([0, 0.3, 0.7, 1])[:, None, None]
    keep[:, 0] = True
    return tokens.to(device), keep.to(device) if masked else None


def logits_and_gradients(probe, logits):
    loss = torch.nn.functional.cross_entropy(logits.float(), torch.arange(len(logits), device=logits.device))
    return logits, *torch.autograd.grad(loss, list(probe.parameters()))
