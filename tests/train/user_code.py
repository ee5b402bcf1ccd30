"""Probes and masks as a user would write them."""

from dataclasses import replace

import torch
from torch import nn

import tmask_cache as tc


def largest(tokens, distances, k=2):
    """Only the first frame's `k` largest tokens, and the last frame."""
    keep = torch.zeros(tokens.shape[:3], dtype=torch.bool, device=tokens.device)
    keep[:, 0].scatter_(1, tokens[:, 0].norm(dim=-1).topk(k).indices, True)
    keep[:, -1] = True
    tokens.zero_(), distances.zero_()
    return keep


def like_tmask(tokens, distances, tau):
    return tc.temporal_mask(distances, tau)


def faulty(tokens, distances, fault):
    keep = torch.ones(tokens.shape[:3], dtype=torch.bool)
    return {
        "shape": keep[:, 1:],
        "type": keep.float(),
        "none": None,
        "empty": keep.index_fill(0, torch.tensor(0), False),
    }[fault]


class Plain(nn.Module):
    def __init__(self, shape, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(shape.dim, width), nn.Dropout(), nn.Linear(width, shape.classes))

    def forward(self, tokens, keep):
        return self.layers(tokens.mul_(keep[..., None]).mean((1, 2)))


class Embedding(tc.Probe):
    def __init__(self, shape, width=7):
        super().__init__()
        self.project, self.classifier = nn.Linear(shape.dim, width), nn.Linear(width, shape.classes)
        self.project.bias.requires_grad_(False)

    def embed(self, clips):
        return self.project(clips.tokens.mean((1, 2)))


class Incomplete(tc.Probe):
    def __init__(self, shape):
        super().__init__()
        self.layer = nn.Linear(1, 1)


SUBCLASSES = {
    name: type(f"My{kind.__name__}", (kind,), {"__module__": __name__})
    for name, kind in {
        "linear": tc.LinearProbe,
        "attn": tc.AttentiveProbe,
        "self-attn": tc.SelfAttentionProbe,
        "step": tc.StepProbe,
        "tempo": tc.TempoProbe,
    }.items()
}
globals().update({kind.__name__: kind for kind in SUBCLASSES.values()})


class Halved(tc.TempoProbe):
    def forward(self, tokens, keep):
        return super().forward(tokens, keep) / 2


class HalvedLinear(tc.LinearProbe):
    learning_rate = 0.03

    def forward(self, tokens, keep):
        return super().forward(tokens, keep) / 2


class Timed:
    """A learned vector for each frame, in front of a built-in probe."""

    def __init__(self, shape):
        super().__init__(shape)
        self.time = nn.Parameter(torch.randn(shape.frames, 1, shape.dim))

    def embed(self, clips):
        return super().embed(replace(clips, tokens=3 * clips.tokens + self.time))


TIMED = {
    name: type(f"Timed{kind.__name__}", (Timed, kind), {"__module__": __name__})
    for name, kind in SUBCLASSES.items()
    if name != "linear"
}
globals().update({kind.__name__: kind for kind in TIMED.values()})


class Tied(tc.AttentiveProbe):
    """With buffers that training changes, and layers that share their weights."""

    def __init__(self, shape, fault=None):
        super().__init__(shape)
        self.mlp_norm = self.token_norm
        last = nn.LazyLinear(shape.classes) if fault == "lazy" else nn.Linear(shape.dim, shape.classes + bool(fault))
        self.classifier = nn.Sequential(nn.BatchNorm1d(shape.dim), last)
        if fault == "frozen":
            self.requires_grad_(False)


class Rectified(tc.Probe):
    def __init__(self, shape):
        super().__init__()
        self.classifier = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(shape.dim, shape.classes))

    def embed(self, clips):
        return clips.tokens.mean((1, 2))
