"""`export`: tokens and clip embeddings to HDF5, predictions to Parquet. docs/using.md has the layouts."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import softmax

from tmask_cache.cache.choice import cache_paths, choose_cache
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import Video
from tmask_cache.data.clip_set import locate_clips
from tmask_cache.data.selection import CLIP_COLUMNS
from tmask_cache.errors import CacheError, UserError, some
from tmask_cache.manifest.store import load_manifest
from tmask_cache.predict.model import load_model
from tmask_cache.predict.windows import edge_seconds
from tmask_cache.runs.current import Present
from tmask_cache.runs.predictions import vectors
from tmask_cache.runs.record import PREDICTIONS, load_run, run_workspace
from tmask_cache.settings import PARTS, CacheChoice, Compute, Task
from tmask_cache.system.destinations import destination
from tmask_cache.system.files import PathLike, replacing
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.hdf5 import writing_hdf5
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log, progress
from tmask_cache.system.records import result
from tmask_cache.train.scoring import apply_models
from tmask_cache.workspace import Workspace

FORMAT_VERSION = 1
_HDF5 = (".h5", ".hdf5")
_DATASETS = {
    *("tokens", "cls", "mean_patch", "frame", "seconds"),
    *("embeddings", "logits", "classes", "start_seconds", "end_seconds", *CLIP_COLUMNS),
}
_DTYPES = ("float32", "float16")
_VALUES_AT_ONCE = 2**23
_CLIPS_AT_ONCE = 4096


@result
class Exported:
    file: Path
    rows: int
    """Frames or clips."""
    bytes: int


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

    `views`, `parts` and `task` keep the frames that lie in those clips of the manifest.
    """
    if dtype not in _DTYPES:
        raise UserError(f"The type is {dtype!r}. Give one of: {', '.join(_DTYPES)}.")
    workspace, task = Workspace(workspace), task or Task()
    cache = choose_cache(workspace, choice or CacheChoice())
    path = destination(out, _HDF5, [cache.path], _is_our_hdf5, overwrite)
    frames = {name: cache.frames(name) for name in videos or cache.videos}
    if views or parts or task.given():
        frames = _inside_clips(frames, cache, workspace, task, views, parts)
    if not (rows := sum(map(len, frames.values()))):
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
        for name, numbers in frames.items():
            for start in range(0, len(numbers), at_once):
                piece = numbers[start : start + at_once]
                features = cache.pooled(name, piece).swapaxes(0, 1) if pooled else [cache.tokens(name, piece)]
                places = {
                    "video": np.full(len(piece), name, object),
                    "frame": piece,
                    "seconds": cache.seconds(name, piece),
                }
                file.put(rows, done, dict(zip(shapes, features, strict=True)) | places)
                done += len(piece)
                advance(len(piece))
    return Exported(path, rows, path.stat().st_size)


def export_embeddings(
    run: PathLike,
    out: PathLike,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    cache: str | None = None,
    exclude_missing: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write a run's embedding and logits for each of its training, validation and test clips.

    They are computed now, for the clips and labels of today's manifest.
    """
    found, compute = load_run(run, workspace), compute or Compute()
    path = destination(out, _HDF5, [], _is_our_hdf5, overwrite)
    budget = Budget.measure(choose_device(compute.device), compute.memory_gb)
    model = load_model(found, budget.device)
    data = Present(run_workspace(found, workspace)).trained_on(found, cache, exclude_missing)
    parts = [part.clips for part in (data.train, data.val, data.scored("test", found.identity.test_view))]
    rows, done = sum(map(len, parts)), 0
    about = {
        "format_version": FORMAT_VERSION,
        "content": "embeddings",
        "run": found.name,
        "settings": json.dumps(found.settings),
    }
    with writing_hdf5(path, about) as file:
        file.hdf5.create_dataset("classes", data=found.classes, dtype=h5py.string_dtype())
        for part in parts:
            for start in range(0, len(part), _CLIPS_AT_ONCE):
                clips = part.take(np.arange(start, min(start + _CLIPS_AT_ONCE, len(part))))
                (outputs,) = apply_models(found, [model], data, clips, budget)
                if not done:
                    file.check_room(rows * (outputs.embeddings[0].nbytes + outputs.logits[0].nbytes))
                table = _with_seconds(clips.table.select(CLIP_COLUMNS), data.cache.videos)
                columns = {
                    name: (column.fill_null("") if column.type == pa.string() else column).to_numpy()
                    for name, column in zip(table.column_names, table.columns, strict=True)
                }
                file.put(rows, done, columns | {"embeddings": outputs.embeddings, "logits": outputs.logits})
                done += len(clips)
    return Exported(path, rows, path.stat().st_size)


def export_predictions(
    run: PathLike, out: PathLike, workspace: PathLike | None = None, *, overwrite: bool = False
) -> Exported:
    """Write a run's saved prediction for each validation and test clip."""
    found = load_run(run, workspace)
    workspace = run_workspace(found, workspace)
    inputs = [found.folder / PREDICTIONS, workspace.manifest, workspace.caches]
    path = destination(out, (".parquet",), inputs, _is_our_parquet, overwrite)
    if not (found.validation or found.test):
        raise UserError(f"The run {found.name} has scored no clips, so it has no predictions to export.")
    if workspace.manifest.exists():
        Present(workspace).require(found)
    else:
        log.info(
            f"{workspace.root} has no manifest to check {found.name} against. Its labels are those of its scoring."
        )
    table = found.predictions()
    logits = vectors(table, "logits")
    table = table.select([name for name in table.column_names if name != "embedding"])
    table = table.append_column("predicted", pa.array(found.classes).take(logits.argmax(1)))
    table = table.append_column("confidence", pa.array(softmax(logits, axis=1).max(1)))

    videos: dict[str, Video] = {}
    for cache in cache_paths(workspace):
        with suppress(CacheError):  # The seconds are null then, and the note below says so.
            if found.cache_fingerprint in (None, (opened := TokenCache(cache)).identity.fingerprint):
                videos.update(opened.videos)
    table = _with_seconds(table, videos)
    if untimed := table["end_seconds"].null_count:
        log.info(f"The frame times of {untimed:,} clips are in no cache of {workspace.root}: their seconds are null.")
    about = {"format_version": FORMAT_VERSION, "run": found.name, "classes": found.classes, "settings": found.settings}
    about["columns"] = table.column_names
    with replacing(path) as partial, partial.open("wb") as file:
        pq.write_table(table.replace_schema_metadata({"tmask_cache": json.dumps(about)}), file)
    return Exported(path, len(table), path.stat().st_size)


def _is_our_hdf5(path: Path) -> bool:
    """A dataset that was added makes it the user's."""
    with h5py.File(path, locking=False) as file:
        described = {"cache_identity", "settings"} & set(file.attrs) and file.attrs["format_version"] == FORMAT_VERSION
        return bool(described) and set(file) <= _DATASETS


def _is_our_parquet(path: Path) -> bool:
    schema = pq.read_schema(path)
    about = json.loads(schema.metadata[b"tmask_cache"])
    return "run" in about and about.get("columns", schema.names) == schema.names


def _inside_clips(
    frames: dict[str, np.ndarray],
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
    inside = {name: np.zeros(len(numbers), bool) for name, numbers in frames.items()}
    for clip, (name, *span) in enumerate(zip(clips.table["video"].to_pylist(), clips.starts, clips.ends, strict=True)):
        if name in frames and clip not in faults:
            inside[name][slice(*np.searchsorted(frames[name], span))] = True
    return {name: numbers[inside[name]] for name, numbers in frames.items()}


def _with_seconds(clips: pa.Table, videos: Mapping[str, Video]) -> pa.Table:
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
