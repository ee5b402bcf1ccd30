"""Which frames the chosen clips need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.index import KeyLookup, make_keys
from tmask_cache.cache.videos import Video
from tmask_cache.manifest.sampling import sample_clips, variant_numbers
from tmask_cache.settings import Sampling


@dataclass(frozen=True)
class FramePlan:
    keys: np.ndarray
    """Each wanted frame once: video by video, in the order in which a decoder meets them."""
    trimmed_clips: int
    faults: list[str]


def plan_frames(
    clips: pa.Table, videos: Mapping[str, Video], sampling: Sampling, augment: int = 0, flip: bool = False
) -> FramePlan:
    """Clips whose video is not in `videos` are passed over: the caller reports those videos."""
    place = pc.index_in(clips["video"], pa.array(list(videos), pa.string()))
    clips, place = clips.filter(place.is_valid()), place.drop_null().to_numpy()
    spans, pools = sample_clips(clips, {name: video.microseconds for name, video in videos.items()}, sampling)
    all_ids = np.array([video.id for video in videos.values()], np.int64)
    ids = all_ids[place]
    sound = np.ones(len(clips), bool)
    sound[list(spans.faults)] = False
    training = pc.equal(clips["part"], "train").to_numpy() & sound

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


def joined(lists: Sequence[np.ndarray], videos: Mapping[str, Video]) -> np.ndarray:
    """Several plans' keys as one plan's."""
    if len(lists) == 1:
        return lists[0]
    keys = np.concatenate(lists)
    order = KeyLookup(make_keys(np.array([video.id for video in videos.values()], np.int64), 0, np.zeros(1, np.int64)))
    keys = keys[np.lexsort((keys[:, 2], order.find(keys * (1, 0, 0))))]
    return keys[KeyLookup(keys).distinct()]
