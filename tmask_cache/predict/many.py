"""`predict` on several videos: each device loads the model once, and a video that fails stops no other."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from tmask_cache.errors import UserError, VideoError
from tmask_cache.parallel.worker import Worker
from tmask_cache.parallel.workers import Workers, open_device
from tmask_cache.predict.job import Origins, Session
from tmask_cache.predict.listing import named_videos
from tmask_cache.predict.opening import open_to_label
from tmask_cache.predict.outputs import FORMATS, Outputs, imported_files, table_name
from tmask_cache.predict.segments import Segment
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.predict.windows import window_stride
from tmask_cache.settings import Compute
from tmask_cache.system.destinations import Protected
from tmask_cache.system.files import PathLike, user_path, write_json
from tmask_cache.system.progress import log, progress
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace

Report = dict[str, Any]
"""Of one video: `frames_encoded`, or an `error`."""


@result
class VideoResult:
    video: Path
    status: Literal["labelled", "skipped", "failed"]
    segments: list[Segment]
    out: Path | None = None
    frames_encoded: int = 0
    error: str | None = None


@result
class PredictedVideos:
    videos: list[VideoResult]
    failed: list[Path]
    out: Path


def predict_videos(
    run: PathLike,
    videos: PathLike | Sequence[PathLike],
    settings: PredictSettings | None = None,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    out: PathLike,
    format: str | None = None,
    overwrite: bool = False,
) -> PredictedVideos:
    """Label videos, and all that are in folders, into the folder `out`.

    A video is skipped if that has its outputs from the same model and settings, unless `overwrite` is given.
    """
    settings, folder, format = settings or PredictSettings(), user_path(out), format or "csv"
    opened, workers = open_to_label(run, workspace, settings), Workers(compute or Compute())
    window_stride(opened.predictor.card.sampling, settings)
    endings = {ending for ending, _ in FORMATS.values()}
    if folder.is_file() or (not folder.exists() and folder.suffix.lower() in endings):
        raise UserError(f"With several videos --out is a folder, unlike {folder}. --format chooses the kind of file.")
    named = named_videos([videos] if isinstance(videos, str | os.PathLike) else videos)
    planned = {path: Outputs(folder / table_name(str(name), format), format, overwrite) for path, name in named.items()}
    origins, imported = Origins(opened, settings), imported_files(opened.workspace)
    results: dict[Path, VideoResult] = {}
    pending: dict[Path, str] = {}
    for path, outputs in planned.items():
        try:
            origin = origins.of(path)
            if not overwrite and (segments := outputs.finished(origin)):
                results[path] = VideoResult(path, "skipped", segments, outputs.table)
            else:
                Outputs.checked(outputs.table, format, (path, *opened.inputs), imported, overwrite)
                pending[path] = origin
        except (VideoError, Protected) as error:
            results[path] = VideoResult(path, "failed", [], error=str(error))
    log.info(f"{len(pending):,} of {len(planned):,} videos are to label.")

    if not pending:
        reports = []
    elif workers.in_this_process:
        session = Session(opened, settings, workers.planning_device)
        reports = [_attempt(session, path, planned[path]) for path in pending]
    else:
        given = {"run": str(opened.path), "workspace": str(opened.workspace.root), "settings": settings.given()}
        tasks = [(str(path), str(planned[path].table)) for path in pending]
        reports = _on_workers(workers, folder, given | {"tasks": tasks, "format": format, "overwrite": overwrite})
    for (path, origin), report in zip(pending.items(), reports, strict=True):
        if "error" not in report and (segments := planned[path].finished(origin)):
            results[path] = VideoResult(path, "labelled", segments, planned[path].table, **report)
        else:
            results[path] = VideoResult(path, "failed", [], error=report.get("error", f"{path} changed meanwhile."))
    ordered = [results[path] for path in planned]
    return PredictedVideos(ordered, [one.video for one in ordered if one.error], folder)


def _attempt(session: Session, path: Path, outputs: Outputs) -> Report:
    """A fault of the model would fail every video, so it stops the job."""
    try:
        return {"frames_encoded": session.predict(path, outputs).frames_encoded}
    except (VideoError, Protected) as error:
        log.info(str(error))
        return {"error": str(error)}


def _on_workers(workers: Workers, out: Path, given: dict[str, Any]) -> list[Report]:
    # Beside the outputs, since there may be no workspace.
    folder = out / f".{workers.job_folder(Workspace(), 'predict').name}"
    count = len(given["tasks"])
    with progress("Labelling", count, "videos") as advance:
        workers.run(folder, label_share, given, count, lambda: len(list(folder.glob("video-*.json"))), advance)
    reports = [json.loads((folder / f"video-{number}.json").read_bytes()) for number in range(count)]
    shutil.rmtree(folder, ignore_errors=True)
    return reports


def label_share(
    worker: Worker, run: str, workspace: str, settings: dict, tasks: list[list[str]], format: str, overwrite: bool
) -> dict[str, Any]:
    """First the videos that no other worker has, and then it waits for the rest, in case their workers die."""
    asked = PredictSettings(**settings)
    session = Session(open_to_label(run, workspace, asked), asked, open_device(worker))
    for waiting in (False, True):
        for number, (video, table) in enumerate(tasks):
            report = worker.folder / f"video-{number}.json"
            try:
                with FileLock(report.with_suffix(".lock"), blocking=waiting):
                    if not report.exists():
                        write_json(report, _attempt(session, Path(video), Outputs(Path(table), format, overwrite)))
            except Timeout:
                continue
    return {}
