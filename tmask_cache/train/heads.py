"""Running several probes on one batch, each under its own mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tmask_cache.data.batches import Batch, Needs
from tmask_cache.probes.attentive import AttentiveProbe, embed_together
from tmask_cache.probes.base import Clips, Probe
from tmask_cache.system.hardware import to_device
from tmask_cache.tmask.masks import random_mask, temporal_mask
from tmask_cache.tmask.noise import seeded_noise

TOKENS_PER_PASS = {"cpu": 8192, "mps": 4096, "cuda": 131072}
"""For probes that attend between tokens. It bounds their activations; on a CPU small passes are also the fastest.

MPS holds the whole attention matrix for the backward pass: 0.8 GB for each clip of 4,096 tokens.
"""


@dataclass(frozen=True)
class Head:
    """A probe and the way in which it is shown a batch."""

    probe: Probe
    mask: str = "none"
    tau: float | None = None
    train_queries: int | None = None

    def keep(self, batch: Batch) -> Tensor | None:
        if self.mask == "none":
            return None
        assert batch.distances is not None and self.tau is not None
        if self.mask == "tmask":
            return temporal_mask(batch.distances, self.tau)
        return random_mask(batch.distances, self.tau, to_device(batch.seeds, batch.distances.device))

    def shown(self, batch: Batch, keep: Tensor | None) -> Clips:
        tokens = batch.tokens if self.probe.reads_patches else batch.pooled
        assert tokens is not None
        count, queries = tokens.shape[1] * tokens.shape[2] + self.probe.own_tokens, None
        if self.probe.training and self.train_queries and self.train_queries < count:
            # Inverted seeds, so that the queries are independent of a random mask.
            queries = (
                seeded_noise(~to_device(batch.seeds, tokens.device), count)
                .topk(self.train_queries, sorted=False)
                .indices
            )
        return Clips(
            tokens, keep, queries, batch.inverse_norm if self.probe.reads_patches else None, int(batch.seeds[0])
        )


def needs_of(heads: Sequence[Head]) -> Needs:
    return Needs(
        pooled=any(not head.probe.reads_patches for head in heads),
        patches=any(head.probe.reads_patches for head in heads),
        distances=any(head.mask != "none" for head in heads),
        inverse_norm=any(head.probe.uses_inverse_norm for head in heads),
    )


def masks_of(heads: Sequence[Head], batch: Batch) -> list[Tensor | None]:
    distinct = {(head.mask, head.tau): head for head in heads}
    masks = {key: head.keep(batch) for key, head in distinct.items()}
    return [masks[head.mask, head.tau] for head in heads]


def passes(
    heads: Sequence[Head], batch: Batch, masks: Sequence[Tensor | None], tokens_per_pass: int
) -> Iterator[list[tuple[int, slice, Tensor]]]:
    """Embed the batch with every head. Each pass gives (head's number, clips, embeddings) that share one graph."""
    shown = [head.shown(batch, keep) for head, keep in zip(heads, masks, strict=True)]
    stacked = {n: head.probe for n, head in enumerate(heads) if isinstance(head.probe, AttentiveProbe)}
    # A product's last bits depend on its shape. In float32 on a CPU, results are promised bit for bit.
    if stacked and shown[next(iter(stacked))].tokens.dtype == torch.float32 and shown[0].tokens.is_cpu:
        stacked = {}
    if stacked:
        embeddings = embed_together(list(stacked.values()), [shown[number] for number in stacked])
        yield [(number, slice(None), embedding) for number, embedding in zip(stacked, embeddings, strict=True)]
    for number, (head, clips) in enumerate(zip(heads, shown, strict=True)):
        if number in stacked:
            continue
        if not head.probe.attends_between_tokens:
            yield [(number, slice(None), head.probe.embed(clips))]
            continue
        at_once = max(1, tokens_per_pass // (clips.tokens.shape[1] * clips.tokens.shape[2]))
        for piece in (slice(start, start + at_once) for start in range(0, len(clips), at_once)):
            yield [(number, piece, head.probe.embed(clips[piece]))]
