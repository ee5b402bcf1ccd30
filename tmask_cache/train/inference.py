"""Trained probes on clips: logits and embeddings, averaged over the first, middle and last windows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from tmask_cache.data.batches import Batch, Batches, Windows, window_seeds
from tmask_cache.data.clip_set import ClipSet
from tmask_cache.runs.predictions import CLIP_COLUMNS, vector_column
from tmask_cache.train.heads import TOKENS_PER_PASS, Head, masks_of, passes


@dataclass(frozen=True)
class Outputs:
    """One row per clip or window."""

    logits: np.ndarray
    embeddings: np.ndarray
    masked: np.ndarray
    """[rows, patches]: the share of frames in which each patch was masked. One column of zeros without a mask."""

    def table(self, clips: ClipSet) -> pa.Table:
        added = {
            "short": pa.array(clips.pools.short),
            "masked_share": pa.array(self.masked.mean(1)),
            "logits": vector_column(self.logits),
            "embedding": vector_column(self.embeddings),
        }
        return pa.table({name: clips.table[name] for name in CLIP_COLUMNS} | added)


def _embed(heads: Sequence[Head], batch: Batch, masks: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
    """In smaller passes where the device runs out of memory, so that what could be trained can be scored."""
    tokens_per_pass = TOKENS_PER_PASS[next(heads[0].probe.parameters()).device.type]
    while True:
        pieces: list[list[torch.Tensor]] = [[] for _ in heads]
        try:
            for results in passes(heads, batch, masks, tokens_per_pass):
                for number, _, embeddings in results:
                    pieces[number].append(embeddings)
            return [torch.cat(own) for own in pieces]
        except torch.OutOfMemoryError:
            if tokens_per_pass < 2:
                raise
            tokens_per_pass //= 2


@torch.no_grad()
def infer_batch(heads: Sequence[Head], batch: Batch) -> list[Outputs]:
    for head in heads:
        head.probe.eval()
    masks = masks_of(heads, batch)
    outputs = []
    for head, embeddings, keep in zip(heads, _embed(heads, batch, masks), masks, strict=True):
        masked = torch.zeros(len(embeddings), 1) if keep is None else (~keep).float().mean(1)
        outputs.append(
            Outputs(*(value.cpu().numpy() for value in (head.probe.classifier(embeddings), embeddings, masked)))
        )
    return outputs


def infer(
    heads: Sequence[Head],
    batches: Batches,
    seed: int,
    clips_at_once: int,
    *,
    middle_only: bool = False,
    variant: int = 0,
    advance: Callable[[int], None] = lambda count: None,
) -> list[Outputs]:
    """Each head's outputs for all clips of `batches`, of which there is at least one."""
    clips = batches.clips
    starts = clips.pools.test_windows()[:, 1:2] if middle_only else clips.pools.test_windows()
    # A short clip's three windows are the same one, which is run once.
    distinct, first, window_of = np.unique(starts, return_index=True, return_inverse=True)
    owners = first // starts.shape[1]
    seeds = window_seeds(seed, clips.videos[owners], clips.pools.frames[distinct])
    windows = Windows(owners, distinct + variant * len(clips.pools.frames), seeds)
    found, done = [], 0
    for some, batch in batches.load(windows.split(clips_at_once)):
        found.append(infer_batch(heads, batch))
        advance(int(some.clips[-1]) + 1 - done)
        done = int(some.clips[-1]) + 1

    def per_clip(number: int, field: str) -> np.ndarray:
        return np.concatenate([getattr(outputs[number], field) for outputs in found])[
            window_of.reshape(starts.shape)
        ].mean(1)

    return [Outputs(*(per_clip(n, field) for field in ("logits", "embeddings", "masked"))) for n in range(len(heads))]
