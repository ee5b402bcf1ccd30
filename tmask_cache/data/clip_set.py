"""Clips resolved against a cache: their frames, and the rows that hold them."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.index import make_keys, window_keys
from tmask_cache.cache.reader import TokenCache
from tmask_cache.manifest.clips import codes
from tmask_cache.manifest.sampling import Pools, ranges, sample_clips, variant_numbers
from tmask_cache.settings import Sampling
from tmask_cache.system.files import digest


@dataclass(frozen=True)
class ClipSet:
    table: pa.Table
    """Manifest rows, with `start_frame` and `end_frame` resolved."""
    videos: np.ndarray
    pools: Pools
    rows: np.ndarray
    """[variants, positions]: where the cache holds each entry of the pools, or -1. Variant 0 is the plain video."""
    trimmed: np.ndarray
    uncropped: np.ndarray
    """As `videos`, without their regions. Cropping a camera leaves its clips the same clips."""

    def __len__(self) -> int:
        return len(self.table)

    @property
    def starts(self) -> np.ndarray:
        return self.table["start_frame"].to_numpy()

    @property
    def ends(self) -> np.ndarray:
        return self.table["end_frame"].to_numpy()

    @cached_property
    def labels(self) -> list[str]:
        return self.table["label"].to_pylist()

    @cached_property
    def digest(self) -> str:
        """Of the content, so that it survives a move or a renaming."""
        return digest([self.uncropped.tolist(), self.starts.tolist(), self.ends.tolist(), self.labels])

    def take(self, clips: np.ndarray) -> "ClipSet":
        positions = ranges(self.pools.firsts[clips], self.pools.sizes[clips])
        table, pools = self.table.take(clips), self.pools.take(clips)
        return ClipSet(
            table, self.videos[clips], pools, self.rows[:, positions], self.trimmed[clips], self.uncropped[clips]
        )

    def draw(self, shots: int, seed: int) -> np.ndarray:
        """Up to `shots` clips of each class. A clip's frames and the seed decide its turn, so draws are nested."""
        spans = np.stack([self.uncropped, self.starts, self.ends, np.full(len(self), seed)], axis=1).astype("<i8")
        classes = codes(self.table["label"])
        order = np.lexsort((np.array([hashlib.sha256(span).hexdigest() for span in spans]), classes))
        turns = np.arange(len(self)) - np.searchsorted(classes[order], classes[order])
        return np.sort(order[turns < shots])

    def cached_frames(self, training: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Per clip: how many frames it needs, and how many of them the cache holds."""
        needed = self.pools.needed(training)
        clip = np.repeat(np.arange(len(self)), self.pools.sizes)[needed]
        held = (self.rows[:, needed] >= 0).all(0)
        return np.bincount(clip, minlength=len(self)), np.bincount(clip[held], minlength=len(self))

    def with_variants(self, cache: TokenCache, count: int, flip: bool) -> "ClipSet":
        rows = [self.rows[0]]
        for number in range(1, count + 1):
            variants = variant_numbers(self.videos, self.starts, self.ends, number, flip)
            rows.append(_rows(cache, self.pools, self.videos, variants))
        return replace(self, rows=np.stack(rows))


def locate_clips(clips: pa.Table, cache: TokenCache, sampling: Sampling) -> tuple[ClipSet, dict[int, str]]:
    """Resolve those manifest rows whose videos the cache knows. Also returns which lie outside their video, and why."""
    clips = clips.filter(pc.is_in(clips["video"], pa.array(list(cache.videos), pa.string())))
    known = {name: cache.videos[name] for name in clips["video"].unique().to_pylist()}
    if regions := cache.identity.encoding.regions:
        # A video that has moved to another view since was cropped for the old one.
        pairs = zip(clips["video"].to_pylist(), clips["view"].to_pylist(), strict=True)
        clips = clips.filter(
            np.array([not view or known[name].region == regions.get(view) for name, view in pairs], bool)
        )
    names = clips["video"].to_pylist()
    spans, pools = sample_clips(clips, {name: video.microseconds for name, video in known.items()}, sampling)
    videos = np.array([known[name].id for name in names], np.int64)
    for column, values in (("start_frame", spans.starts), ("end_frame", spans.ends)):
        clips = clips.set_column(clips.schema.get_field_index(column), column, pa.array(values))
    pools = pools.by_window(cache.identity.tubelet) if cache.identity.by_window else pools
    rows = _rows(cache, pools, videos, np.zeros_like(videos))
    plain = {name: video.uncropped_id for name, video in known.items()}
    uncropped = np.array([plain[name] for name in names], np.int64)
    return ClipSet(clips, videos, pools, rows[None], spans.trimmed, uncropped), spans.faults


def _rows(cache: TokenCache, pools: Pools, videos: np.ndarray, variants: np.ndarray) -> np.ndarray:
    """The row of each position of the pools, given each clip's video and variant."""
    keys = make_keys(videos.repeat(pools.sizes)[:, None], variants.repeat(pools.sizes)[:, None], pools.sources)
    if cache.identity.by_window:
        keys = window_keys(keys.reshape(-1, pools.window * cache.identity.tubelet, 3), cache.identity.tubelet)
    return cache.index.rows(keys.reshape(-1, 3))
