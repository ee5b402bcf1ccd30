"""`export tokens` and `export pooled`: cached frames to HDF5."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np

from tmask_cache.cache.choice import choose_cache
from tmask_cache.cache.reader import TokenCache
from tmask_cache.data.clip_set import locate_clips
from tmask_cache.errors import UserError, some
from tmask_cache.export.result import Exported
from tmask_cache.export.tables import FORMAT_VERSION, HDF5, is_our_hdf5
from tmask_cache.manifest.store import load_manifest
from tmask_cache.settings import PARTS, CacheChoice, Task
from tmask_cache.system.destinations import destination
from tmask_cache.system.files import PathLike
from tmask_cache.system.hdf5 import writing_hdf5
from tmask_cache.system.progress import log, progress
from tmask_cache.workspace import Workspace

_DTYPES = ("float32", "float16")
_VALUES_AT_ONCE = 2**23


def export_tokens(
    out: PathLike,
    choice: CacheChoice | None = None,
    workspace: PathLike | None = None,
    *,
    pooled: bool = False,
    dtype: str = "float32",
    videos: Sequence[str] = (),
    views: Sequence[str] = (),
    parts: Sequence[str] = (),
    task: Task | None = None,
    overwrite: bool = False,
) -> Exported:
    """Write each cached frame's patch tokens, or with `pooled` its CLS token and mean patch token.

    A video backbone has a row for each time step of each window. `views`, `parts` and `task` keep the frames that
    lie in those clips of the manifest.
    """
    if dtype not in _DTYPES:
        raise UserError(f"The type is {dtype!r}. Give one of: {', '.join(_DTYPES)}.")
    workspace, task = Workspace(workspace), task or Task()
    cache = choose_cache(workspace, choice or CacheChoice()).require_tokens()
    path = destination(out, HDF5, [cache.path], is_our_hdf5, overwrite)
    chosen = {name: cache.plain_rows(name) for name in videos or cache.videos}
    if views or parts or task.given():
        chosen = _inside_clips(chosen, cache, workspace, task, views, parts)
    if not (rows := sum(map(len, chosen.values()))):
        raise UserError(
            f"The cache {cache.path.name} holds none of these frames. `tmask-cache info` shows what it has."
        )

    patches, dim = cache.identity.patches, cache.identity.dim
    shapes = {"cls": (dim,), "mean_patch": (dim,)} if pooled else {"tokens": (patches, dim)}
    values = sum(map(math.prod, shapes.values()))
    at_once, done = max(1, _VALUES_AT_ONCE // values), 0
    about = {
        "format_version": FORMAT_VERSION,
        "content": "pooled" if pooled else "tokens",
        "cache_identity": json.dumps(asdict(cache.identity)),
    }
    with writing_hdf5(path, about) as file, progress("Exporting", rows, "frames") as advance:
        file.check_room(rows * values * np.dtype(dtype).itemsize)
        for name, shape in shapes.items():
            file.hdf5.create_dataset(name, (rows, *shape), dtype)
        for name, held in chosen.items():
            for start in range(0, len(held), at_once):
                piece = held[start : start + at_once]
                features = cache.read("pooled", piece).swapaxes(0, 1) if pooled else [cache.tokens_in(piece)]
                frames = cache.index.entries[piece, 2]
                places = {
                    "video": np.full(len(piece), name, object),
                    "frame": frames,
                    "seconds": cache.seconds(name, frames),
                }
                places |= {"step": cache.steps(piece)} if cache.identity.by_window else {}
                file.put(rows, done, dict(zip(shapes, features, strict=True)) | places)
                done += len(piece)
                advance(len(piece))
    return Exported(path, rows, path.stat().st_size)


def _inside_clips(
    rows: dict[str, np.ndarray],
    cache: TokenCache,
    workspace: Workspace,
    task: Task,
    views: Sequence[str],
    parts: Sequence[str],
) -> dict[str, np.ndarray]:
    if unknown := set(parts) - set(PARTS):
        raise UserError(f"There is no part {some(unknown)}. Give one of: {', '.join(PARTS)}.")
    manifest = load_manifest(workspace)
    table = manifest.select(*manifest.resolve(task.task, task.split), manifest.view_names(views), parts)
    clips, faults = locate_clips(table, cache, cache.layout.samplings[0])
    if absent := len(table) - len(clips) + len(faults):
        log.info(f"{absent:,} of the {len(table):,} chosen clips are not in the cache.")
    if cache.identity.by_window:
        wanted = np.zeros(len(cache.index.entries) + 1, bool)
        for sampling in cache.layout.samplings:
            wanted[locate_clips(table, cache, sampling)[0].rows] = True
        return {name: held[wanted[held]] for name, held in rows.items()}
    frames = {name: cache.index.entries[held, 2] for name, held in rows.items()}
    inside = {name: np.zeros(len(numbers), bool) for name, numbers in frames.items()}
    for clip, (name, *span) in enumerate(zip(clips.table["video"].to_pylist(), clips.starts, clips.ends, strict=True)):
        if name in frames and clip not in faults:
            inside[name][slice(*np.searchsorted(frames[name], span))] = True
    return {name: held[inside[name]] for name, held in rows.items()}
