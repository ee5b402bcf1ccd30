"""Reading from the cache."""

import os
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
import zarr

from tmask_cache.bench.timing import Rate, Rig, Row
from tmask_cache.cache.reader import TokenCache
from tmask_cache.data.clips import CachedClips
from tmask_cache.data.store import RowStore


def reading_rows(data: CachedClips, rig: Rig) -> Iterator[Row]:
    clips = data.train.clips
    windows = clips.rows[0, clips.pools.test_windows()[:, :, None] + np.arange(clips.pools.window)]
    if not rig.quick:
        yield _warm_row(data.cache, np.concatenate(windows), rig)
    if hasattr(os, "posix_fadvise"):
        yield from _cold_rows(data.cache, np.random.default_rng(0).permutation(windows[:, 0]), rig)


def _warm_row(cache: TokenCache, windows: np.ndarray, rig: Rig) -> Row:
    arrays = {name: zarr.open_array(cache.path, path=name, mode="r") for name in ("tokens", "scale")}

    def ours() -> None:
        for rows in windows:
            for name in arrays:
                cache.read(name, rows)

    def plain() -> None:
        for rows in windows:
            for array in arrays.values():
                array[int(rows[0]) : int(rows[-1]) + 1]

    ours()
    rates = rig.in_turn([rig.rate(len(windows), work) for work in (ours, plain)])
    return Row("read a clip, warm, checksums on", "clips/s", rates[0], rates[1], "zarr-python, one slice")


def _cold_rows(cache: TokenCache, windows: np.ndarray, rig: Rig) -> Iterator[Row]:
    tokens = cache.layout.arrays["tokens"]
    files = list(tokens.folder.glob("c.*"))
    direct, cached = (RowStore(cache, ["tokens"], windows, torch.device("cpu"), None) for _ in range(2))
    direct.direct = {"tokens"}  # As for tokens that far exceed the RAM, which would take too long to make.

    def cold(size: int, work: Callable[[], object]) -> Rate:
        def rate() -> float:
            for path in files:
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return size / 1e6 / rig.seconds(work)

        return rate

    def whole_files() -> None:
        buffer = bytearray(2**23)
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    streamed, on_disk = windows.size * tokens.row_bytes, sum(file.stat().st_size for file in files)
    disk = cold(on_disk, whole_files)
    disk()  # The first read of a file that was just written is slower, whoever makes it.
    ours = [cold(streamed, partial(store.fetch, windows)) for store in (direct, cached)]
    baseline, *rates = rig.in_turn([disk, *ours])
    for how, rate in zip(("", ", through the file cache"), rates, strict=True):
        yield Row(f"stream shuffled clips, cold{how}", "MB/s", rate, baseline, "reading the files front to back")
