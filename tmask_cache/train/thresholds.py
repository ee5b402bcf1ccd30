"""Fitting tau on a few training clips."""

from collections.abc import Iterator

import numpy as np
import torch

from tmask_cache.cache.quantise import dequantise
from tmask_cache.data.clip_set import ClipSet
from tmask_cache.data.clips import CachedClips
from tmask_cache.errors import UserError
from tmask_cache.runs.thresholds import Convergence, Threshold, latest_threshold, threshold_name
from tmask_cache.settings import ThresholdSettings
from tmask_cache.system.progress import log, progress
from tmask_cache.tmask.distance import token_distances
from tmask_cache.tmask.masks import masked_share, temporal_mask
from tmask_cache.tmask.threshold import distance_mode, kl_divergence

HISTOGRAM_BINS = 100
SURVEY_SIZES = (1, 2, 5, 10, 20, 50, 100, 200, 500)
_SURVEY_DRAWS = 50


def middle_windows(data: CachedClips, clips: np.ndarray) -> Iterator[torch.Tensor]:
    """float32 tokens [frames, patches, dim] of the middle window of each of these training clips."""
    cache, train = data.cache.require_tokens(), data.train.clips
    for start in train.pools.test_windows()[clips, 1]:
        rows = train.rows[0, start : start + train.pools.window]
        stored = {name: torch.from_numpy(cache.read(name, rows)) for name in cache.layout.arrays if name != "pooled"}
        yield dequantise(stored["tokens"], stored.get("scale"))


def _candidates(clips: ClipSet) -> np.ndarray:
    """Full clips if there are any: the frames of short ones lie closer together."""
    return np.flatnonzero(~clips.pools.short | clips.pools.short.all())


def _between_different_frames(distances: np.ndarray) -> np.ndarray:
    """A repeated frame, by sampling or in the video itself, would put a spike at 0."""
    return distances[distances.any(-1)].ravel()


def choose_clips(clips: ClipSet, count: int, seed: int) -> np.ndarray:
    """At random, and no second clip of a recording before every recording has given one."""
    shuffled = np.random.default_rng(seed).permutation(_candidates(clips))
    by_video = np.argsort(clips.videos[shuffled], kind="stable")
    videos = clips.videos[shuffled][by_video]
    turn = np.empty(len(shuffled), np.int64)
    turn[by_video] = np.arange(len(videos)) - np.searchsorted(videos, videos)
    return shuffled[np.argsort(turn, kind="stable")[:count]]


def _histogram(distances: np.ndarray, bin_width: float) -> np.ndarray:
    return np.bincount(np.minimum(distances / bin_width, HISTOGRAM_BINS - 1).astype(int), minlength=HISTOGRAM_BINS)


def fit(data: CachedClips, settings: ThresholdSettings) -> Threshold:
    chosen = choose_clips(data.train.clips, settings.videos, settings.seed)
    distances = torch.stack([token_distances(tokens) for tokens in middle_windows(data, chosen)])
    values = _between_different_frames(distances.numpy())
    if not len(values):
        raise UserError(
            f"In the {len(chosen)} clips drawn, every frame equals the one before it, so no threshold can be fitted. "
            "Train with --mask none, or give --tau."
        )
    mode = distance_mode(values)
    tau = mode + settings.delta
    resolved = settings.changed(**data.settings.model_dump()).model_dump(mode="json")
    bin_width = max(float(np.quantile(values, 0.999)), 1.2 * tau) / HISTOGRAM_BINS
    return Threshold(
        name=threshold_name(data.cache.identity.fingerprint, data.threshold_digest, settings),
        cache_fingerprint=data.cache.identity.fingerprint,
        training_data=data.threshold_digest,
        settings=resolved,
        clips=len(chosen),
        mode=mode,
        delta=settings.delta,
        tau=tau,
        masked_fraction=masked_share(temporal_mask(distances, tau)).mean().item(),
        bin_width=bin_width,
        histogram=_histogram(values, bin_width).tolist(),
    )


def current_threshold(data: CachedClips, save: bool = True) -> Threshold:
    """The latest threshold that was fitted on these clips in this cache; else one is fitted now."""
    if latest := latest_threshold(data.workspace, data.cache.identity.fingerprint, data.threshold_digest):
        return latest
    log.info(f"Fitting a threshold for {', '.join(data.train_views)} in split {data.split} of {data.cache.path.name}.")
    threshold = fit(data, ThresholdSettings())
    if save:
        threshold.write(threshold.path(data.workspace))
    return threshold


def survey(data: CachedClips, threshold: Threshold) -> Threshold:
    """Add how well a few clips stand for all of them. This reads every training clip once."""
    clips = _candidates(data.train.clips)
    histograms = np.empty((len(clips), HISTOGRAM_BINS), np.int64)
    with progress("Measuring distances", len(clips), "clips") as advance:
        for row, tokens in zip(histograms, middle_windows(data, clips), strict=True):
            row[:] = _histogram(_between_different_frames(token_distances(tokens).numpy()), threshold.bin_width)
            advance(1)
    random, full, convergence = np.random.default_rng(threshold.settings["seed"]), histograms.sum(0), []
    for size in (size for size in SURVEY_SIZES if size < len(clips)):
        draws = [
            kl_divergence(full, random.choice(histograms, size, replace=False).sum(0)) for _ in range(_SURVEY_DRAWS)
        ]
        convergence.append(Convergence(clips=size, mean=float(np.mean(draws)), spread=float(np.std(draws, ddof=1))))
    return threshold.model_copy(update={"convergence": convergence})
