"""Encoding planned frames in worker processes."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tmask_cache.cache.index import Index, KeyLookup
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.videos import Videos, write_videos
from tmask_cache.cache.writer import clear_dead_claims
from tmask_cache.extract.feed import Sources
from tmask_cache.extract.loop import Work, encode_frames, make_encoders
from tmask_cache.extract.passes import Pass
from tmask_cache.parallel.worker import Worker
from tmask_cache.parallel.workers import Workers, open_device
from tmask_cache.system.files import replacing
from tmask_cache.system.progress import progress
from tmask_cache.workspace import Workspace

_KEYS, _VIDEOS = "frames.npz", "videos.parquet"


class Arrivals:
    """Which of `keys` the cache has gained since `before` was read. Each shard's index is read once."""

    def __init__(self, layout: Layout, keys: np.ndarray, before: Index | None) -> None:
        self._index, self._lookup = layout.index, KeyLookup(keys)
        self._unfinished, self._shards = (set(before.claimed), before.shards) if before else (set(), 0)
        self.held = np.zeros(len(keys), bool)

    def update(self) -> np.ndarray:
        shards = self._index.shards()
        self._unfinished.update(range(self._shards, shards))
        self._shards = shards
        for shard in [shard for shard in self._unfinished if self._index.file(shard).exists()]:
            self._unfinished.remove(shard)
            places = self._lookup.find(self._index.entries(shard)[:, :3])
            self.held[places[places >= 0]] = True
        return self.held


def encode_on_workers(
    workers: Workers, workspace: Workspace, todo: Pass, sources: Sources, pixel_caches: Sequence[Path]
) -> Work:
    """As `encode_frames`."""
    targets, keys, wanted = todo.targets, todo.keys, todo.lacking
    before = [cache.index if cache else None for cache in todo.caches]
    folder = workers.job_folder(workspace, "extract")
    arrivals = [Arrivals(target.layout, keys, index) for target, index in zip(targets, before, strict=True)]

    def lacking() -> np.ndarray:
        return np.asarray((wanted & ~np.stack([cache.update() for cache in arrivals])).any(0))

    def finished() -> int:
        return len(keys) - int(lacking().sum())

    needed = [sources[video] for video in np.unique(keys[:, 0]).tolist()]
    given = {
        "caches": [(str(target.layout.path), target.backbone) for target in targets],
        "paths": {video.name: str(path) for path, video in needed},
        "pixel_caches": list(map(str, pixel_caches)),
    }
    try:
        write_videos(folder / _VIDEOS, [video for _, video in needed])
        with replacing(folder / _KEYS) as partial, partial.open("wb") as file:
            windows: dict[str, Any] = {} if todo.windows is None else {"windows": todo.windows}
            np.savez(file, keys=keys, wanted=wanted, **windows)
        with progress("Encoding", todo.frames, "frames") as advance:
            pieces = math.ceil(len(keys) / min(target.layout.shard_rows for target in targets))
            records = workers.run(
                folder, encode_share, given, pieces, lambda: finished() * todo.frames_per_row, advance
            )
    finally:
        for name in (_KEYS, _VIDEOS):
            (folder / name).unlink(missing_ok=True)
    for target in targets:
        with target.layout.lock():
            clear_dead_claims(target.layout)
    # A killed worker counted frames that it never wrote, and a cache may have gained another command's.
    encoded = min(finished(), sum(record.get("frames", 0) for record in records))
    causes = dict(failure for record in records for failure in record.get("failures", ()))
    unfinished = set(keys[lacking(), 0].tolist())
    return Work(encoded, {video: cause for video, cause in causes.items() if video in unfinished})


def encode_share(
    worker: Worker, caches: list[tuple[str, str]], paths: dict[str, str], pixel_caches: list[str]
) -> dict[str, Any]:
    """`caches` has each cache's path, with the name that loads its backbone."""
    with np.load(worker.folder / _KEYS, allow_pickle=False) as planned:
        keys, wanted, windows = planned["keys"], planned["wanted"], planned.get("windows")
    sources = {video.id: (Path(paths[name]), video) for name, video in Videos(worker.folder / _VIDEOS).items()}
    device = open_device(worker)
    encoders = make_encoders(((name, Layout.read(Path(cache)).identity) for cache, name in caches), device, {})
    with progress("Encoding", len(keys), "frames") as advance:
        work = encode_frames(
            [Path(cache) for cache, _ in caches],
            keys,
            sources,
            encoders,
            advance,
            wanted=wanted,
            windows=windows,
            pixel_caches=list(map(Path, pixel_caches)),
            memory_gb=worker.memory_gb,
            # On disk, the count survives the worker.
            record=lambda frames: worker.report(frames=frames),
        )
    return {"frames": work.frames_encoded, "failures": list(work.failures.items())}
