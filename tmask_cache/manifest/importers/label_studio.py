"""Label Studio's JSON and JSON-MIN exports of a project with TimelineLabels."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from pydantic import BaseModel, PositiveInt, TypeAdapter

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import UNKNOWN
from tmask_cache.manifest.importers.table import Annotations, Unlabelled
from tmask_cache.manifest.sheet import Sheet
from tmask_cache.manifest.videos import VIDEO_SUFFIXES

PREDICTED_BY = "predicted_by"
"""A key of the tasks that `predict` writes. It comes back in the export, and gives `unknown` its meaning."""


class _Range(BaseModel, defer_build=True):
    """Frames count from 1, and the end is inclusive."""

    start: PositiveInt
    end: PositiveInt


class _Region(BaseModel, defer_build=True):
    ranges: list[_Range] = []
    timelinelabels: list[str] = []


class _Result(BaseModel, defer_build=True):
    type: str = ""
    from_name: str = ""
    value: _Region = _Region.model_construct()


class _Annotation(BaseModel, defer_build=True):
    result: list[_Result] = []
    was_cancelled: bool = False
    ground_truth: bool = False


class _Task(BaseModel, defer_build=True):
    id: Any = "without an id"
    data: dict[str, Any]
    annotations: list[_Annotation] = []


def read(path: Path, content: Any, video_fps: float | None) -> Annotations | None:
    records = content if isinstance(content, list) else [content]
    if not all(isinstance(record, dict) for record in records):
        return None
    tasks = TypeAdapter(list[_Task]).validate_python([_in_full(record) for record in records])
    kinds = {result.type for task in tasks for one in task.annotations for result in one.result}
    if "timelinelabels" not in kinds:
        if kinds:
            raise UserError(
                f"{path} is a Label Studio export with results of the type {some(sorted(kinds))}. Only timelinelabels "
                "give clips: label spans with the TimelineLabels tag, or export a CSV with a label for each video."
            )
        return None
    rows = [row for task in tasks for row in _rows(f"{path}, task {task.id}", task, video_fps)]
    notes = ["its labels are a model's predictions, as they were written."] * any(map(_only_predicted, records))
    unsure = [row for row in rows if PREDICTED_BY in row and row["label"] == UNKNOWN]
    if unsure:
        rows = [row for row in rows if PREDICTED_BY not in row or row["label"] != UNKNOWN]
        notes.append(f"{len(unsure):,} regions are still {UNKNOWN}, and give no clips.")
    if points := sum(row.pop("one frame") for row in rows):
        notes.append(f"{points:,} regions are point events, and give clips of one frame.")
    if unlabelled := len({_video(str(path), task) for task in tasks} - {row["video"] for row in rows}):
        notes.append(f"{unlabelled:,} videos have no timeline labels, and give no clips.")
    headers = list(dict.fromkeys(header for row in rows for header in row))
    several = len({row["from_name"] for row in rows}) > 1
    return Annotations(
        Sheet.of_rows(path, headers, [[row.get(header) for header in headers] for row in rows]),
        "a Label Studio export",
        {name: name for name in ("video", "label", "start_seconds", "end_seconds")}
        | ({"task": "from_name"} if several else {}),
        unused=["from_name", PREDICTED_BY],
        notes=notes,
        # An upload gets eight hexadecimal digits before its name, and underscores for spaces.
        name_key=lambda stem: re.sub("^[0-9a-f]{8}-", "", stem).replace(" ", "_"),
        unlabelled=[Unlabelled(row["video"], row["start_seconds"], row["end_seconds"]) for row in unsure],
    )


def _only_predicted(record: dict[str, Any]) -> bool:
    """A task as it goes into Label Studio. In an export, one without annotations is not labelled yet."""
    return isinstance(record.get("data"), dict) and "predictions" in record and "annotations" not in record


def _in_full(record: dict[str, Any]) -> dict[str, Any]:
    """JSON-MIN puts each control's regions beside the task's data."""
    if isinstance(record.get("data"), dict) and "annotations" in record:
        return record
    if _only_predicted(record):
        return record | {"annotations": record["predictions"]}
    results = [
        {"type": "timelinelabels", "from_name": name, "value": region}
        for name, regions in record.items()
        for region in (regions if isinstance(regions, list) else ())
        if isinstance(region, dict) and "ranges" in region
    ]
    bookkeeping = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time")
    data = {name: value for name, value in record.items() if name not in bookkeeping}
    return {"id": record.get("id", "without an id"), "data": data, "annotations": [{"result": results}]}


def _video(place: str, task: _Task) -> str:
    def local(address: str) -> str:
        parts = urlsplit(address)
        return parse_qs(parts.query).get("d", [unquote(parts.path)])[0]

    texts = {name: value for name, value in task.data.items() if isinstance(value, str) and "." in value}
    videos = [local(value) for value in texts.values() if any(suffix in value.lower() for suffix in VIDEO_SUFFIXES)]
    if "video" in texts or len(videos) == 1:
        return local(texts["video"]) if "video" in texts else videos[0]
    raise UserError(f"{place}: its data ({some(task.data)}) names {len(videos)} videos. Call the labelled one `video`.")


def _rows(place: str, task: _Task, video_fps: float | None) -> Iterator[dict[str, Any]]:
    done = [one for one in task.annotations if one.result and not one.was_cancelled]
    done = [one for one in done if one.ground_truth] or done
    if len(done) > 1:
        raise UserError(f"{place} has {len(done)} annotations. Mark one as the ground truth, or delete the others.")
    data = {name: value for name, value in task.data.items() if isinstance(value, str | int | float)}
    for result in (result for one in done for result in one.result if result.type == "timelinelabels"):
        # The player counts frames at the project's rate, whatever the video's is, and the export leaves that out.
        rate = video_fps or data.get("fps")
        if not re.fullmatch(r"(?=.*[1-9])[0-9]+(\.[0-9]+)?", str(rate)):
            raise UserError(
                f"{place}: Label Studio counts frames at the project's own rate, which the export does not state. Give "
                "--video-fps the frameRate of the project's Video tag; it is 24 where the tag has none."
            )
        labels = result.value.timelinelabels
        if len(labels) != 1:
            found = f"several labels at once ({some(labels)})" if labels else "no label"
            raise UserError(f"{place}: a region has {found}. Give each region one label.")
        for span in result.value.ranges:
            yield data | {
                "video": _video(place, task),
                "label": labels[0],
                "from_name": result.from_name,
                "start_seconds": (span.start - 1) / float(str(rate)),
                "end_seconds": span.end / float(str(rate)),
                "one frame": span.start == span.end,
            }
