"""Long recordings as windows. The run finds the activities on its own camera, so that no window straddles two."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from tmask_cache.adapt.footage import timed
from tmask_cache.cache.videos import Video
from tmask_cache.data.clips import CachedClips
from tmask_cache.manifest.clips import codes, flags
from tmask_cache.manifest.sampling import ranges
from tmask_cache.predict.earlier_runs import completed
from tmask_cache.predict.labeller import Labeller
from tmask_cache.predict.model import Predictor
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.predict.source import open_source
from tmask_cache.runs.record import Run

# An event may be one activity that is done more slowly than any training clip's.
_LONGER_THAN_TRAINED = 1.5
_LEAST_SHOWN = 0.5

Search = Callable[[dict], np.ndarray]
"""From a row to the edges of its activities, in the video's seconds."""


def cut(rows: pa.Table, videos: Mapping[str, Video], longest: float, search: Search) -> pa.Table:
    """A row for each window and camera. Rows with the same `window` show the same moments.

    `longest` is the length of a long training clip in seconds.
    """
    event, start, end = codes(rows["event"]), rows["start_seconds"].to_numpy(), rows["end_seconds"].to_numpy()
    own = flags(rows["own"])
    leaders = np.flatnonzero(own)[np.unique(event[own], return_index=True)[1]]
    edges = [np.array([0, np.inf])] * len(leaders)
    for number in np.flatnonzero((end - start)[leaders] > _LONGER_THAN_TRAINED * longest):
        found = search(rows.slice(leaders[number], 1).to_pylist()[0]) - start[leaders[number]]
        # One activity may last far longer than a training clip.
        pieces = np.maximum(1, np.round(np.diff(found) / longest)).astype(np.int64)
        edges[number] = np.interp(np.arange(pieces.sum() + 1), np.append(0, np.cumsum(pieces)), found)

    counts = np.array([len(some) - 1 for some in edges])
    window = ranges((np.cumsum(counts) - counts)[event], counts[event])
    row = np.repeat(np.arange(len(rows)), counts[event])
    lows, highs = (np.concatenate([some[side] for some in edges])[window] for side in (slice(-1), slice(1, None)))
    starts, ends = start[row] + lows, np.minimum(start[row] + highs, end[row])
    # A camera that stopped a moment early may lack a last window.
    shown = ends - starts > _LEAST_SHOWN * np.minimum(highs - lows, (end - start)[row])
    windows = rows.take(row).append_column("window", pa.array(window))
    return timed(windows.filter(shown), starts[shown], ends[shown], videos)


def search_with(run: Run, data: CachedClips, device: torch.device) -> Search:
    """That of `predict`, with its defaults. The model is loaded only if some recording is long."""
    labeller = cache(lambda: Labeller(completed(Predictor.of(run), run, data), device, data.cache))

    # Opening reads the whole video, which may hold many events.
    @cache
    def opened(name: str, view: str, fps: float | None) -> tuple[Path, Video, PredictSettings]:
        path, settings = data.manifest.path(name), PredictSettings(view=view, video_fps=fps)
        return path, open_source(path, labeller().card, settings, data.workspace), settings

    def search(row: dict) -> np.ndarray:
        source = opened(row["video"], row["view"], row["outside_fps"])
        segments = labeller().label(*source, frames=range(row["start_frame"], row["end_frame"])).segments
        return np.array([row["start_seconds"], *(segment.start for segment in segments[1:]), row["end_seconds"]])

    return search
