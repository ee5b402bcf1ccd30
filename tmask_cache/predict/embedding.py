"""Overlapping windows through a model. What they have in common is computed once."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tmask_cache.cache.quantise import dequantise
from tmask_cache.cache.settings import PIXELS
from tmask_cache.data.batches import MEASURED_AT_ONCE, Rows, window_means
from tmask_cache.data.windows import Batch
from tmask_cache.predict.frames import Frames
from tmask_cache.probes.base import Clips, inverse_norm
from tmask_cache.probes.motion import describe_overlapping
from tmask_cache.probes.tempo import TempoProbe
from tmask_cache.system.hardware import DTYPES, to_device
from tmask_cache.tmask.distance import token_distances
from tmask_cache.train.inference import embed_batch
from tmask_cache.train.model import Masks, Model, Single, needs_of

WINDOWS_AT_ONCE = {"cpu": 2, "mps": 4, "cuda": 16}
# Where a window needs no copy of its tokens, this many times as many.
_WITHOUT_COPIES = 16
_TOKENS_PER_QUERY, _FEWEST_QUERIES = 8, 128
# These rules mask a frame by nothing but the frame before it.
_PAIRWISE = ("tmask", "topk")

Embedded = Iterator[tuple[slice, Tensor, Tensor | None]]
"""Some of the windows, their embeddings, and the tokens that were kept."""


@torch.no_grad()
def embed_windows(
    model: Model, frames: Frames, held: Rows, places: np.ndarray, seeds: np.ndarray, rough: bool = False
) -> Embedded:
    """`places` is [windows, frames]: rows of `held`. If `rough` will do, only some tokens serve as queries."""
    if PIXELS not in held:
        yield from _from_tokens(model, held, places, seeds, frames.device, rough)
        return
    for some in _slices(len(places), WINDOWS_AT_ONCE[frames.device.type]):
        pixels = held[PIXELS][to_device(places[some], frames.device)]
        if frames.by_window:
            frames.prepare(WINDOWS_AT_ONCE[frames.device.type] * places.shape[1])
            rows = frames.encode(pixels)
            steps = np.arange(len(rows["tokens"])).reshape(len(pixels), -1)
            ((_, embeddings, keep),) = _from_tokens(model, rows, steps, seeds[some], frames.device)
            yield some, embeddings, keep
        else:
            yield some, *_embed(model, Batch(seeds[some], pixels))


def describe_windows(held: Rows, places: np.ndarray) -> Tensor:
    """`describe_motion` of each window."""
    held, places = _only_used(held, places)
    exact = dequantise(held["tokens"], held.get("scale"))
    pieces = to_device(places, exact.device).split(WINDOWS_AT_ONCE[exact.device.type] * _WITHOUT_COPIES)
    return torch.cat([describe_overlapping(exact, some) for some in pieces])


def _from_tokens(
    model: Model, held: Rows, places: np.ndarray, seeds: np.ndarray, device: torch.device, rough: bool = False
) -> Embedded:
    held, places = _only_used(held, places)
    needs, at_once, on_device = needs_of([model]), WINDOWS_AT_ONCE[device.type], to_device(places, device)
    if not needs.patches:
        yield slice(0, len(places)), *_embed(model, Batch(seeds, window_means(held["pooled"], on_device)))
        return
    exact = dequantise(held["tokens"], held.get("scale"))
    tokens, norms = exact.to(DTYPES[model.precision]), inverse_norm(exact) if needs.inverse_norm else None
    # A frame with the one before it in its window, or with -1 where it is the first.
    codes = (np.pad(places[:, :-1], ((0, 0), (1, 0)), constant_values=-1) + 1) * len(exact) + places
    distinct, inverse = np.unique(codes, return_inverse=True)
    pairs = to_device(np.stack([distinct // len(exact) - 1, distinct % len(exact)], axis=1), device)
    pair_of = to_device(inverse.reshape(places.shape), device)
    distances = None
    if needs.distances:
        pieces = pairs.clamp(min=0).split(max(1, MEASURED_AT_ONCE[exact.is_cpu] // (2 * exact[0].numel())))
        distances = torch.cat([token_distances(_gather(exact, piece)) for piece in pieces])

    if model.built_in and isinstance(model.probe, TempoProbe) and (not model.mask or model.mask.rule in _PAIRWISE):
        keep = None
        if model.mask and distances is not None:
            keep = model.mask.keep(tokens, distances, seeds)[:, 1] | (pairs[:, :1] < 0)
        pooling = model.probe.pool_frames(tokens, pairs[:, 1], keep)
        for some in _slices(len(places), at_once * _WITHOUT_COPIES):
            pooled = (one[pair_of[some]] for one in pooling)
            embeddings = model.probe.embed_pooled(exact if needs.motion else tokens, on_device[some], *pooled)
            yield some, embeddings, None if keep is None else keep[pair_of[some]]
        return
    sampled = rough and model.built_in and model.probe.attends_between_tokens
    queries = _some_queries(places.shape[1] * tokens.shape[1], device) if sampled else None
    for some in _slices(len(places), at_once):
        measures = (
            None if distances is None else distances[pair_of[some, 1:], 0],
            None if norms is None else norms[on_device[some]],
        )
        yield some, *_embed(model, Batch(seeds[some], _gather(tokens, on_device[some]), *measures), queries)


def _only_used(held: Rows, places: np.ndarray) -> tuple[Rows, np.ndarray]:
    """A long clip's frames are all held, and a window has few of them."""
    used, renumbered = np.unique(places, return_inverse=True)
    return {name: rows[to_device(used, rows.device)] for name, rows in held.items()}, renumbered.reshape(places.shape)


def _some_queries(tokens: int, device: torch.device) -> Tensor | None:
    """One of every few tokens, at an offset that moves on, so that every frame and every patch has its share."""
    if (every := min(_TOKENS_PER_QUERY, tokens // _FEWEST_QUERIES)) < 2:
        return None
    numbers = torch.arange(tokens // every, device=device)
    return numbers * every + (numbers + numbers // every) % every


def _embed(model: Model, batch: Batch, queries: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    masks = Masks()
    if queries is not None:
        keep, queries = model.keep(batch, masks), queries.expand(len(batch.seeds), -1)
        return model.probe.embed(Clips(batch.tokens, keep, queries, inverse_norm=batch.inverse_norm)).float(), keep
    return embed_batch(Single(model), batch, masks)[0][:, 0], model.keep(batch, masks)


def _gather(rows: Tensor, places: Tensor) -> Tensor:
    return rows.index_select(0, places.flatten()).unflatten(0, places.shape)


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
