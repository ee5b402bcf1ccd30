"""The OpenLABEL files of the Driver Monitoring Dataset (Ortega et al., 2020): one recording on three cameras each."""

import re
from pathlib import Path
from typing import Any

from pydantic import AliasPath, BaseModel, Field

from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import DEFAULT
from tmask_cache.manifest.importers.table import Annotations
from tmask_cache.manifest.sheet import Sheet

FILE_NAME = re.compile(r"g[A-Z]_[0-9]+_s[0-9]+_.*_ann(_\w+)?\.json")
_HEADERS = ("video", "label", "level", "view", "subject", "event", "start_frame", "end_frame")


class _Interval(BaseModel, defer_build=True):
    frame_start: int
    frame_end: int
    """Inclusive."""


class _Action(BaseModel, defer_build=True):
    type: str
    """`level/label`."""
    frame_intervals: list[_Interval] = []


class _Stream(BaseModel, defer_build=True):
    uri: str
    frames: int = Field(0, validation_alias=AliasPath("stream_properties", "total_frames"))
    """0 where the annotation tool did not know them."""
    shift: int = Field(0, validation_alias=AliasPath("stream_properties", "sync", "frame_shift"))


class _Recording(BaseModel, defer_build=True):
    streams: dict[str, _Stream] = {}
    actions: dict[str, _Action] = {}


def read(path: Path, content: Any) -> Annotations | None:
    """Each annotation level is a task. Frames are counted from the start of the camera that started first."""
    if not isinstance(content, dict) or "openlabel" not in content:
        return None
    recording = _Recording.model_validate(content["openlabel"])
    if not recording.streams or not recording.actions:
        raise UserError(
            f"{path} is OpenLABEL without {'actions' if recording.streams else 'streams'}. Expected `streams` that "
            "name the videos and `actions` with frame intervals, as in DMD. Objects and boxes are not imported."
        )
    earliest = min(stream.shift for stream in recording.streams.values())
    name = Path(min(stream.uri for stream in recording.streams.values())).stem
    driver = re.match("g[A-Z]_[0-9]+(?=_)", name)
    rows, cut, lost = [], 0, 0
    for camera, stream in recording.streams.items():
        for action in recording.actions.values():
            level, _, label = action.type.rpartition("/")
            for interval in action.frame_intervals:
                start, end = (
                    frame - stream.shift + earliest for frame in (interval.frame_start, interval.frame_end + 1)
                )
                filmed = max(start, 0), min(end, stream.frames or end)
                if filmed[0] >= filmed[1]:
                    lost += 1
                    continue
                cut += filmed != (start, end)
                event = f"{name}/{action.type}/{interval.frame_start}"
                view = camera.removesuffix("_camera")
                rows.append((stream.uri, label, level or DEFAULT, view, driver and driver[0], event, *filmed))
    notes = [f"where a camera was not running, {cut:,} clips were shortened and {lost:,} left out."] * bool(cut or lost)
    sheet = Sheet.of_rows(path, _HEADERS, rows)
    return Annotations(
        sheet, "DMD's OpenLABEL", {"task": "level"}, notes=notes, name_key=str, default_task="driver_actions"
    )
