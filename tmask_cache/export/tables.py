"""What the HDF5 and Parquet exports share. docs/export.md has their layouts."""

from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa

from tmask_cache.cache.videos import Video
from tmask_cache.data.selection import CLIP_COLUMNS
from tmask_cache.predict.windows import edge_seconds

FORMAT_VERSION = 1
HDF5 = (".h5", ".hdf5")
_DATASETS = {
    *("tokens", "cls", "mean_patch", "frame", "seconds"),
    *("embeddings", "logits", "classes", "start_seconds", "end_seconds", *CLIP_COLUMNS),
}


def is_our_hdf5(path: Path) -> bool:
    """A dataset that was added makes it the user's."""
    with h5py.File(path, locking=False) as file:
        described = {"cache_identity", "settings"} & set(file.attrs) and file.attrs["format_version"] == FORMAT_VERSION
        return bool(described) and set(file) <= _DATASETS


def with_seconds(clips: pa.Table, videos: Mapping[str, Video]) -> pa.Table:
    """Add when each clip starts and ends: null where its video, or that frame of it, is not known."""
    frames = np.stack([clips[f"{edge}_frame"].fill_null(-1).to_numpy() for edge in ("start", "end")])
    seconds = np.full(frames.shape, np.nan)
    numbered = pa.table({"video": clips["video"], "row": np.arange(len(clips))})
    for group in numbered.group_by("video").aggregate([("row", "list")]).to_pylist():
        if group["video"] in videos:
            edges = np.append(edge_seconds(videos[group["video"]].microseconds), np.nan)
            seconds[:, group["row_list"]] = edges[frames[:, group["row_list"]].clip(max=len(edges) - 1)]
    for name, values in zip(("start_seconds", "end_seconds"), seconds, strict=True):
        clips = clips.append_column(name, pa.array(values, mask=np.isnan(values)))
    return clips
