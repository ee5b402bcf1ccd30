"""Encoding planned frames in worker processes."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from tmask_cache.cache.index import Index, KeyLookup
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.videos import Videos, write_videos
from tmask_cache.cache.writer import clear_dead_claims
from tmask_cache.extract.encoder import Encoder
from tmask_cache.extract.feed import Sources
from tmask_cache.extract.loop import Work, encode_frames
from tmask_cache.parallel.worker import Worker
from tmask_cache.parallel.workers import Workers, own_device
from tmask_cache.system.files import replacing
from tmask_cache.system.progress import progress
from tmask_cache.workspace import Workspace

_KEYS, _VIDEOS = "frames.npy", "videos.parquet"


class Arrivals:
    """Which of `keys` the cache has gained since `before` was read. Each shard's index is read once."""

    def __init__(self, layout: Layout, keys: np.ndarray, before: Index | None) -> None:
        self._index, self._lookup = layout.index, KeyLookup(keys)
        self._unfinished, self._shards = (set(before.claimed), before.shards) if before else (set(), 0)
        self.held = np.zeros(len(keys), bool)
        self._count = 0

    def count(self) -> int:
        shards = self._index.shards()
        self._unfinished.update(range(self._shards, shards))
        self._shards = shards
        for shard in [shard for shard in self._unfinished if self._index.file(shard).exists()]:
            self._unfinished.remove(shard)
            places = self._lookup.find(self._index.entries(shard)[:, :3])
            self.held[places[places >= 0]] = True
            self._count += int((places >= 0).sum())
        return self._count


def encode_on_workers(
    workers: Workers,
    workspace: Workspace,
    layout: Layout,
    keys: np.ndarray,
    sources: Sources,
    backbone: str,
    before: Index | None,
) -> Work:
    """As `encode_frames`. `before` is the index that lacked `keys`, if the cache existed."""
    folder, arrivals = workers.job_folder(workspace, "extract"), Arrivals(layout, keys, before)
    wanted = [sources[video] for video in np.unique(keys[:, 0]).tolist()]
    given = {"cache": str(layout.path), "backbone": backbone, "paths": {v.name: str(path) for path, v in wanted}}
    try:
        write_videos(folder / _VIDEOS, [video for _, video in wanted])
        with replacing(folder / _KEYS) as partial, partial.open("wb") as file:
            np.save(file, keys, allow_pickle=False)
        with progress("Encoding", len(keys), "frames") as advance:
            shards = math.ceil(len(keys) / layout.shard_rows)
            records = workers.run(folder, encode_share, given, shards, arrivals.count, advance)
    finally:
        for name in (_KEYS, _VIDEOS):
            (folder / name).unlink(missing_ok=True)
    with layout.lock():
        clear_dead_claims(layout)
    # A killed worker counted frames that it never wrote, and the cache may have gained another command's.
    encoded = min(arrivals.count(), sum(record.get("frames", 0) for record in records))
    causes = dict(failure for record in records for failure in record.get("failures", ()))
    lacking = set(keys[~arrivals.held, 0].tolist())
    return Work(encoded, {video: cause for video, cause in causes.items() if video in lacking})


class _ReportingEncoder(Encoder):
    """Keeps its count of frames on disk, where it survives the worker."""

    worker: Worker
    frames = 0

    def start(self, pixels: Tensor) -> Callable[[], dict[str, np.ndarray]]:
        rows = super().start(pixels)
        self.frames += len(pixels)
        self.worker.report(frames=self.frames)
        return rows


def encode_share(worker: Worker, cache: str, backbone: str, paths: dict[str, str]) -> dict[str, Any]:
    keys = np.load(worker.folder / _KEYS, allow_pickle=False)
    sources = {video.id: (Path(paths[name]), video) for name, video in Videos(worker.folder / _VIDEOS).items()}
    encoder = _ReportingEncoder.matching(Layout.read(Path(cache)).identity, own_device(worker), backbone)
    assert isinstance(encoder, _ReportingEncoder)
    encoder.worker = worker
    with progress("Encoding", len(keys), "frames") as advance:
        work = encode_frames(Path(cache), keys, sources, encoder, advance)
    return {"frames": work.frames_encoded, "failures": list(work.failures.items())}
