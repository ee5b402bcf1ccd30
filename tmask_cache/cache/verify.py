"""Finding every damaged file of a cache, and dropping what was in it so that `extract` encodes it again."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tmask_cache.cache.layout import DESCRIPTIONS, Layout
from tmask_cache.cache.shards import Damage
from tmask_cache.cache.videos import Videos, write_videos
from tmask_cache.cache.writer import clear_dead_claims, discard_shard
from tmask_cache.errors import CacheError, some
from tmask_cache.system.progress import progress
from tmask_cache.system.resources import cores


def verify_cache(path: Path, repair: bool = False) -> tuple[int, list[str]]:
    """Read every byte. Returns the number of sound frames and the faults; with `repair`, these have been cleared."""
    layout, faults = _sound_description(path)
    with layout.lock() if repair else contextlib.nullcontext():
        if repair and faults:
            layout.write()
        shards = _shard_count(layout, faults, repair)
        try:
            videos = Videos(layout.videos)
        except CacheError:
            videos = None
            faults.append(f"{layout.videos} is missing or damaged")
            if repair:
                # Tokens are filed by content, so `extract` finds them again when it lists the videos anew.
                layout.write()
                write_videos(layout.videos, [])
        claimed = layout.claimed()

    frames = 0
    finished = [shard for shard in range(shards) if shard not in claimed or layout.index.file(shard).exists()]
    with ThreadPoolExecutor(min(cores(), 8)) as pool, progress("Verifying", len(finished), "shards") as advance:
        for shard, (ids, damage) in zip(finished, pool.map(lambda s: _check(layout, s), finished), strict=True):
            advance(1)
            if not damage:
                frames += len(ids) * layout.identity.tubelet
                continue
            names = videos.names_of(ids) if videos else []
            faults += [fault + (f" (frames of {some(names, 3)})" if names else "") for fault in damage]
            if repair:
                discard_shard(layout, shard)
    if repair:
        with layout.lock():
            clear_dead_claims(layout)
    return frames, faults


def _sound_description(path: Path) -> tuple[Layout, list[str]]:
    sound, faults = [], []
    for file in DESCRIPTIONS:
        try:
            sound.append(Layout.read(path, file))
        except CacheError:
            faults.append(f"{path / file} is missing or damaged")
    if not sound:
        raise CacheError(f"Both descriptions of the cache {path} are lost. Delete that folder and extract again.")
    return sound[0], faults


def _shard_count(layout: Layout, faults: list[str], repair: bool) -> int:
    """How many shards there are, by the files and by whichever metadata is sound."""
    # Files first, then the index, then the rest: the reverse of a writer's order, so that its work is no fault.
    arrays = [layout.index, *layout.arrays.values()]
    shards = 1 + max((int(file.name.split(".")[1]) for a in arrays for file in a.folder.glob("c.*.0")), default=-1)
    before = len(faults)
    for array in arrays:
        try:
            spanned = array.shards()
            if spanned < shards:
                raise Damage(array.folder / "zarr.json", f"covers {spanned} of {shards} shards")
            if array is layout.index:
                shards = spanned
        except Damage as damage:
            faults.append(str(damage))
    if repair and len(faults) > before:
        layout.resize(shards)
    return shards


def _check(layout: Layout, shard: int) -> tuple[list[int], list[str]]:
    """The video id of each row of a shard, and what is wrong with its files."""
    try:
        entries = layout.index.entries(shard)
    except Damage as damage:
        return [], [str(damage)]
    faults = []
    for column, array in enumerate(layout.arrays.values() if len(entries) else [], start=3):
        scratch = list(np.empty((len(entries), array.row_bytes), np.uint8))
        try:
            array.read(shard, len(entries), list(range(len(entries))), entries[:, column].tolist(), scratch)
        except Damage as damage:
            faults.append(str(damage))
    return entries[:, 0].tolist(), faults
