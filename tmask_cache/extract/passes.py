"""The passes over the videos that fill some caches, and what each cache lacks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tmask_cache.cache.index import KeyLookup
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import Video
from tmask_cache.extract.plan import FramePlan, joined, plan_frames, plan_windows
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.extract.target import Target


@dataclass(frozen=True)
class Pass:
    """Image backbones and pixels share one. Video backbones share one where their windows are the same."""

    targets: list[Target]
    caches: list[TokenCache | None]
    keys: np.ndarray
    wanted: np.ndarray
    """[caches, keys]."""
    lacking: np.ndarray
    """Likewise."""
    plan: FramePlan
    """Of the first cache."""
    windows: np.ndarray | None
    """As a plan's."""

    @property
    def frames_per_row(self) -> int:
        return self.targets[0].layout.identity.tubelet

    @property
    def frames(self) -> int:
        return len(self.keys) * self.frames_per_row

    @property
    def frame_keys(self) -> np.ndarray:
        return self.keys if self.windows is None else self.windows.reshape(-1, 3)

    @property
    def bytes(self) -> int:
        return int(self.wanted.sum(1) @ [target.layout.frame_bytes for target in self.targets])

    def remaining(self) -> "Pass":
        """What is still to do. A cache that lacks nothing must not make its backbone run, or run deeper."""
        needed, unfilled = np.asarray(self.lacking.any(0)), np.flatnonzero(self.lacking.any(1)).tolist()
        lacking, windows = self.lacking[unfilled][:, needed], self.windows
        if windows is not None:
            windows = windows[needed[:: windows.shape[1] // self.frames_per_row]]
        targets, caches = [self.targets[place] for place in unfilled], [self.caches[place] for place in unfilled]
        return Pass(targets, caches, self.keys[needed], lacking, lacking, self.plan, windows)


def plan_passes(
    targets: Sequence[Target],
    caches: Sequence[TokenCache | None],
    clips: pa.Table,
    videos: Mapping[str, Video],
    settings: ExtractSettings,
) -> list[Pass]:
    groups: dict[object, list[int]] = {}
    for place, target in enumerate(targets):
        identity = target.layout.identity
        groups.setdefault(identity.by_window and (identity.tubelet, target.sampling), []).append(place)
    return [
        _pass([targets[place] for place in group], [caches[place] for place in group], clips, videos, settings)
        for group in groups.values()
    ]


def _pass(
    targets: list[Target],
    caches: list[TokenCache | None],
    clips: pa.Table,
    videos: Mapping[str, Video],
    settings: ExtractSettings,
) -> Pass:
    identity = targets[0].layout.identity
    plans = {
        sampling: plan_windows(clips, videos, sampling, identity.tubelet, settings.augment, settings.flip)
        if identity.by_window
        else plan_frames(clips, videos, sampling, settings.augment, settings.flip)
        for sampling in dict.fromkeys(target.sampling for target in targets)
    }
    keys = joined([plan.keys for plan in plans.values()], videos)
    planned = {sampling: _among(keys, plan.keys) for sampling, plan in plans.items()}
    wanted = np.stack([planned[target.sampling] for target in targets])
    lacking = np.stack([_lacking(cache, keys, row) for cache, row in zip(caches, wanted, strict=True)])
    plan = plans[targets[0].sampling]
    return Pass(targets, caches, keys, wanted, lacking, plan, plan.windows)


def _among(keys: np.ndarray, subset: np.ndarray) -> np.ndarray:
    return np.ones(len(keys), bool) if len(subset) == len(keys) else KeyLookup(subset).find(keys) >= 0


def _lacking(cache: TokenCache | None, keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Which of the wanted keys a cache lacks. A shard that is visibly damaged must not pass for reused."""
    if cache is None:
        return wanted
    cache.index.refuse_damage("Nothing can be added to this cache")
    rows = cache.index.rows(keys)
    cache.check_shards(rows[wanted & (rows >= 0)])
    return wanted & (rows < 0)
