"""Reading from the cache."""

import os
from collections.abc import Callable, Iterator

import numpy as np
import torch
import zarr

from tmask_cache.bench.timing import Rig, Row
from tmask_cache.data.clips import Data
from tmask_cache.data.store import RowStore


def reading_rows(data: Data, rig: Rig) -> Iterator[Row]:
    cache, clips = data.cache, data.train.clips
    windows = [clips.rows[0, start : start + clips.pools.window] for start in clips.pools.test_windows().ravel()]
    group = zarr.open_group(cache.path, mode="r")
    arrays = {name: zarr.open_array(group.store, path=name, mode="r") for name in ("tokens", "scale")}

    def ours() -> None:
        for rows in windows:
            for name in arrays:
                cache.read(name, rows)

    def plain() -> None:
        for rows in windows:
            for array in arrays.values():
                array[rows[0] : rows[-1] + 1]

    ours()
    rates = rig.in_turn([rig.rate(len(windows), work) for work in (ours, plain)])
    yield Row("read a clip, warm, checksums on", "clips/s", rates[0], rates[1], "zarr-python, one slice")

    if not hasattr(os, "posix_fadvise"):
        return
    files = list(cache.layout.arrays["tokens"].folder.glob("c.*"))
    store = RowStore(cache, ["tokens"], clips.rows, torch.device("cpu"), None)
    shuffled = np.random.default_rng(0).permutation(np.stack(windows[::3]))

    def cold(size: int, work: Callable[[], object]) -> float:
        for path in files:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return size / 1e6 / rig.seconds(work)

    def whole_files() -> None:
        buffer = bytearray(2**23)
        for path in files:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    streamed, on_disk = shuffled.size * cache.layout.arrays["tokens"].row_bytes, sum(f.stat().st_size for f in files)
    rates = rig.in_turn([lambda: cold(streamed, lambda: store.fetch(shuffled)), lambda: cold(on_disk, whole_files)])
    yield Row("stream shuffled clips, cold", "MB/s", rates[0], rates[1], "reading the files front to back")
