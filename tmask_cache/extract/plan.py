"""Which frames the chosen clips need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.index import KeyLookup, make_keys, window_keys
from tmask_cache.cache.videos import Video
from tmask_cache.manifest.sampling import Pools, Spans, sample_clips, variant_numbers
from tmask_cache.settings import Sampling


@dataclass(frozen=True)
class FramePlan:
    keys: np.ndarray
    """Each wanted frame once: video by video, in the order in which a decoder meets them."""
    trimmed_clips: int
    faults: list[str]
    windows: np.ndarray | None = None
    """For a video backbone: the keys of each window's frames [windows, frames, 3]. `keys` are then its time steps."""


def _sampled(
    clips: pa.Table, videos: Mapping[str, Video], sampling: Sampling
) -> tuple[np.ndarray, Spans, Pools, np.ndarray, np.ndarray]:
    """For each clip whose video is in `videos`: its place there, its span and pool, and if it is sound and trains."""
    place = pc.index_in(clips["video"], pa.array(list(videos), pa.string()))
    clips, place = clips.filter(place.is_valid()), place.drop_null().to_numpy()
    spans, pools = sample_clips(clips, {name: video.microseconds for name, video in videos.items()}, sampling)
    sound = np.ones(len(clips), bool)
    sound[list(spans.faults)] = False
    return place, spans, pools, sound, pc.equal(clips["part"], "train").to_numpy() & sound


def plan_frames(
    clips: pa.Table, videos: Mapping[str, Video], sampling: Sampling, augment: int = 0, flip: bool = False
) -> FramePlan:
    """Clips whose video is not in `videos` are passed over: the caller reports those videos."""
    place, spans, pools, sound, training = _sampled(clips, videos, sampling)
    all_ids = np.array([video.id for video in videos.values()], np.int64)
    ids = all_ids[place]

    # Frames are marked on one axis that runs through all videos, which orders them and drops repeats without a sort.
    lengths = np.array([len(video.microseconds) for video in videos.values()], np.int64)
    firsts = np.cumsum(lengths) - lengths
    wanted = np.zeros(lengths.sum(), bool)
    wanted[
        (np.repeat(firsts[place], pools.sizes) + pools.frames)[pools.needed(training) & sound.repeat(pools.sizes)]
    ] = 1
    marked = np.flatnonzero(wanted)
    owner = np.searchsorted(firsts, marked, side="right") - 1
    keys = make_keys(all_ids[owner], 0, marked - firsts[owner])

    if augment:
        trained = pools.take(np.flatnonzero(training))
        for number in range(1, augment + 1):
            variants = variant_numbers(ids[training], spans.starts[training], spans.ends[training], number, flip)
            keys = np.concatenate(
                [keys, make_keys(ids[training].repeat(trained.sizes), variants.repeat(trained.sizes), trained.frames)]
            )
        keys = keys[np.lexsort((keys[:, 2], keys[:, 0]))]
    if augment or len(set(all_ids.tolist())) < len(all_ids):
        keys = keys[KeyLookup(keys).distinct()]
    return FramePlan(keys, int(spans.trimmed.sum()), list(dict.fromkeys(spans.faults.values())))


def plan_windows(
    clips: pa.Table, videos: Mapping[str, Video], sampling: Sampling, tubelet: int, augment: int, flip: bool
) -> FramePlan:
    """As `plan_frames`, for a video backbone."""
    place, spans, pools, sound, training = _sampled(clips, videos, sampling)
    ids, pools = np.array([video.id for video in videos.values()], np.int64)[place], pools.by_window(tubelet)
    clip = np.arange(len(ids)).repeat(pools.sizes // pools.window)
    frames = pools.sources.reshape(-1, sampling.frames)
    owners, windows = [], []
    for number in range(augment + 1):
        variants = variant_numbers(ids, spans.starts, spans.ends, number, flip) if number else np.zeros_like(ids)
        chosen = training[clip] if number else pools.needed(training)[:: pools.window] & sound[clip]
        owners.append(place[clip[chosen]])
        windows.append(make_keys(ids[clip[chosen], None], variants[clip[chosen], None], frames[chosen]))
    every = np.concatenate(windows)
    every = every[np.lexsort((every[:, 0, 2], np.concatenate(owners)))]
    keys = window_keys(every, tubelet)
    distinct = KeyLookup(keys[:, 0]).distinct()
    faults = list(dict.fromkeys(spans.faults.values()))
    return FramePlan(keys[distinct].reshape(-1, 3), int(spans.trimmed.sum()), faults, every[distinct])


def joined(lists: Sequence[np.ndarray], videos: Mapping[str, Video]) -> np.ndarray:
    """Several plans' keys as one plan's."""
    if len(lists) == 1:
        return lists[0]
    keys = np.concatenate(lists)
    order = KeyLookup(make_keys(np.array([video.id for video in videos.values()], np.int64), 0, np.zeros(1, np.int64)))
    keys = keys[np.lexsort((keys[:, 2], order.find(keys * (1, 0, 0))))]
    return keys[KeyLookup(keys).distinct()]
