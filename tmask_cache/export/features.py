"""`export features`: an array for each whole video, and its annotations, as ActionFormer and OpenTAD read them."""

import io
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.choice import choose_cache
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import Video
from tmask_cache.errors import UserError, VideoError, some
from tmask_cache.export.folder import Folder
from tmask_cache.export.result import Exported
from tmask_cache.export.whole_videos import WholeVideo, pooled_features
from tmask_cache.extract.sources import identify_all
from tmask_cache.manifest.clips import Manifest, distinct
from tmask_cache.manifest.sampling import sample_clips
from tmask_cache.manifest.store import load_manifest
from tmask_cache.predict.windows import edge_seconds
from tmask_cache.settings import CacheChoice, Sampling, Task
from tmask_cache.system.files import PathLike, digest
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.progress import log
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace

FORMAT_VERSION = 1
_ANNOTATIONS, _CLASSES = "annotations.json", "category_idx.txt"
_SUBSETS = {"train": "training", "val": "validation", "test": "testing"}
# Both tools want one stride in frames for all videos, and OpenTAD rounds times down to frames. So each video is
# described as if it had this many frames for each feature, whatever its own rate.
_STRIDE = 4
_LONGEST_NAME = 180


@result
class ExportedFeatures(Exported):
    """`file` is the folder, and `rows` counts its videos."""

    dim: int
    frames_encoded: int


def export_features(
    out: PathLike,
    choice: CacheChoice | None = None,
    workspace: PathLike | None = None,
    *,
    fps: float | None = None,
    views: Sequence[str] = (),
    task: Task | None = None,
    device: str = "auto",
    exclude_missing: bool = False,
    overwrite: bool = False,
) -> ExportedFeatures:
    """Write float32 [time, dim] for each video of a task, `fps` rows a second: by default the cache's rate.

    Frames that the cache lacks are encoded, and not added to it. Finished videos are kept.
    """
    workspace, task, where = Workspace(workspace), task or Task(), choose_device(device)
    cache, manifest = choose_cache(workspace, choice or CacheChoice()).require_tokens(), load_manifest(workspace)
    usual = next((one for one in cache.layout.samplings if one.sampling == "window"), cache.layout.samplings[0])
    sampling = Sampling(frames=usual.frames, fps=usual.fps if fps is None else fps)
    chosen = manifest.resolve(task.task, task.split)
    clips = manifest.select(*chosen, manifest.view_names(views))
    videos = _extracted(clips, manifest, cache, exclude_missing)
    names = _file_names(list(videos))
    dim = cache.identity.dim * (1 if cache.identity.by_window else 2)
    # Of all views, so that a detector that is trained on one view's export can be tested on another's.
    classes = [label for label in distinct(manifest.select(*chosen)["label"]) if label != manifest.background]
    about = {"format_version": FORMAT_VERSION, "dim": dim, "feature_stride": _STRIDE, "classes": classes}
    database = _database(clips, videos, names, classes, sampling)

    files = {video: f"{name}.npy" for video, name in names.items()}
    inputs = [workspace.caches, workspace.runs, *(file.path for file in manifest.source_files)]
    folder = Folder(out, [_ANNOTATIONS, _CLASSES, *files.values()], inputs, overwrite)
    recipes = {
        name: digest([FORMAT_VERSION, cache.identity.fingerprint, video.id, sampling.model_dump()])
        for name, video in videos.items()
    }
    todo = [
        WholeVideo(name, manifest.path(name), video, cache, sampling)
        for name, video in videos.items()
        if not folder.has(files[name], recipes[name])
    ]
    with closing(pooled_features(todo, cache, workspace, where)) as made:
        for whole, features in made:
            np.save(content := io.BytesIO(), features.reshape(len(features), -1)[:, -dim:])
            folder.write(files[whole.name], content.getvalue(), recipes[whole.name])
    folder.write(_CLASSES, "".join(f"{name}\n" for name in classes).encode())
    folder.write(_ANNOTATIONS, json.dumps(about | {"database": database}, indent=1).encode())
    return ExportedFeatures(folder.path, len(videos), folder.size(), dim, sum(whole.lacking_frames for whole in todo))


def _extracted(clips: pa.Table, manifest: Manifest, cache: TokenCache, exclude_missing: bool) -> dict[str, Video]:
    """As the cache read them, since it has settled each one's rate, grey range and region."""
    wanted = distinct(clips["video"])
    paths = {name: manifest.path(name) for name in wanted if name in cache.videos}
    now, failures = identify_all(paths, cache.videos, manifest.video_fps)
    if failures:
        raise VideoError(some(failures.values(), 3, "\n"))
    videos = {name: video for name, video in now.items() if video.id == cache.videos[name].id}
    if missing := [name for name in wanted if name not in videos]:
        found = f"{len(missing):,} of {len(wanted):,} videos are not in the cache, or have changed: {some(missing, 3)}."
        if not (exclude_missing and videos):
            raise UserError(f"{found} Run `tmask-cache extract` first, or give --view or --exclude-missing.")
        log.info(f"{found} They are left out.")
    return videos


def _file_names(videos: Sequence[str]) -> dict[str, str]:
    """Each path as one name without its suffix. Those that a file system could confuse get a digest."""
    stems = (re.sub(r"\.[A-Za-z][A-Za-z0-9]{1,4}$", "", video).strip("/.") for video in videos)
    plain = [re.sub(r"[^\w.-]", "_", stem.replace("/", "__")).encode()[-_LONGEST_NAME:] for stem in stems]
    names = [name.decode(errors="ignore") for name in plain]
    counts = Counter(name.casefold() for name in names)
    return {
        video: name if name and counts[name.casefold()] == 1 else f"{name}-{digest(video)[:8]}"
        for video, name in zip(videos, names, strict=True)
    }


def _database(
    clips: pa.Table, videos: dict[str, Video], names: dict[str, str], classes: list[str], sampling: Sampling
) -> dict[str, Any]:
    clips = clips.filter(pc.is_in(clips["video"], pa.array(videos)))
    spans, _ = sample_clips(clips, {name: video.microseconds for name, video in videos.items()}, Sampling(frames=2))
    if spans.faults:
        raise UserError(f"{some(spans.faults.values(), 3, '; ')}. Correct these clips, and import again.")
    labels, numbers = clips["label"].to_pylist(), {name: number for number, name in enumerate(classes)}
    numbered = clips.select(["video", "part"]).append_column("row", [np.arange(len(clips))])
    database, mixed = {}, []
    for group in numbered.group_by("video").aggregate([("row", "list"), ("part", "distinct")]).to_pylist():
        video, parts = group["video"], group["part_distinct"]
        seconds = edge_seconds(videos[video].microseconds).tolist()
        mixed += [video] * (len(parts) > 1)
        frames = math.ceil(round(seconds[-1] * sampling.fps * _STRIDE, 1)) or 1
        database[names[video]] = {
            "video": video,
            "subset": _SUBSETS[parts[0]] if len(parts) == 1 else "mixed",
            "duration": seconds[-1],
            "fps": sampling.fps * _STRIDE,
            "frame": frames,
            "annotations": [
                {"segment": [seconds[start], seconds[end]], "label": label, "label_id": numbers[label]}
                for start, end, label in sorted(
                    (spans.starts[row], spans.ends[row], labels[row]) for row in group["row_list"]
                )
                if label in numbers
            ],
        }
    if mixed:
        log.warning(
            f"{len(mixed):,} videos have clips in several parts: {some(mixed, 3)}. A detector reads a video whole, so "
            "their subset is `mixed`, which is neither trained nor tested on. Split by subject or by video to use them."
        )
    return dict(sorted(database.items()))
