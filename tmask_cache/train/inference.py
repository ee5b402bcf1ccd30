"""Trained models on clips. A clip's embedding is the mean of its windows', and its logits follow from that."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tmask_cache.data.windows import Batch, Source
from tmask_cache.train.memory import Pace
from tmask_cache.train.model import Group, Masks, Model


@dataclass(frozen=True)
class Outputs:
    """One row per clip."""

    logits: np.ndarray
    embeddings: np.ndarray
    masked: np.ndarray
    """[clips, patches]: the share of frames in which each patch was masked. One column of zeros without a mask."""


@torch.no_grad()
def embed_batch(group: Group, batch: Batch, masks: Masks) -> tuple[Tensor, Tensor]:
    """Embeddings [clips, models, width], and how often each patch was masked: [clips, models, patches]."""
    keep = group.keep(batch, masks)
    embeddings = torch.cat([piece for _, piece in group.passes(batch, keep, training=False)], dim=1)
    masked = embeddings.new_zeros(1, embeddings.shape[1], 1) if keep is None else (~keep).float().mean(2)
    return embeddings.transpose(0, 1), masked.expand(len(embeddings), -1, -1).transpose(0, 1)


def infer(
    groups: Sequence[Group],
    source: Source,
    pace: Pace,
    *,
    middle_only: bool = False,
    variant: int = 0,
    advance: Callable[[int], None] = lambda count: None,
) -> dict[Model, Outputs]:
    """Each model's outputs for all clips of `source`, of which there is at least one."""
    windows, of_clip = source.scored(groups[0].models[0].seed, middle_only, variant)
    found: list[list[tuple[Tensor, ...]]] = []
    windows_done = clips_done = 0
    for model in (model for group in groups for model in group.models):
        model.probe.eval()

    def embed_the_rest() -> None:
        nonlocal windows_done, clips_done
        requests = windows[windows_done:].split(pace.clips_at_once)
        with closing(source.load(requests)) as batches:
            for batch, some in zip(batches, requests, strict=True):
                masks: Masks = {}
                found.append([tuple(part.cpu() for part in embed_batch(group, batch, masks)) for group in groups])
                advance(int(some.clips[-1]) + 1 - clips_done)
                windows_done, clips_done = windows_done + len(some), int(some.clips[-1]) + 1

    pace.persist(embed_the_rest)
    outputs = {}
    for group, pieces in zip(groups, zip(*found, strict=True), strict=True):
        for number, model in enumerate(group.models):
            rows = (torch.cat([piece[part][:, number] for piece in pieces]) for part in (0, 1))
            embeddings, masked = (F.embedding_bag(torch.from_numpy(of_clip), table, mode="mean") for table in rows)
            outputs[model] = Outputs(model.logits(embeddings).numpy(), embeddings.numpy(), masked.numpy())
    return outputs
