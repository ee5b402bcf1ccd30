"""ActivityNet's JSON (Heilbron et al., CVPR 2015), which other datasets of untrimmed video use too."""

import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tmask_cache.errors import some
from tmask_cache.manifest.importers.table import Annotations
from tmask_cache.manifest.sheet import Sheet


class _Segment(BaseModel, defer_build=True):
    segment: tuple[float, float]
    label: str | int


class _Video(BaseModel, defer_build=True):
    subset: str | None = None
    annotations: list[_Segment] = []


class _Database(BaseModel, defer_build=True):
    database: dict[str, _Video]


def read(path: Path, content: Any) -> Annotations | None:
    if not isinstance(content, dict) or "database" not in content:
        return None
    videos = _Database.model_validate(content).database
    rows = [
        (name, one.label, video.subset, *one.segment) for name, video in videos.items() for one in video.annotations
    ]
    notes = []
    if empty := [name for name, *_, start, end in rows if end <= start]:
        notes.append(f"left out {len(empty):,} point events and other segments without a length, of {some(empty, 3)}.")
    if unlabelled := sum(not video.annotations for video in videos.values()):
        notes.append(f"{unlabelled:,} videos have no annotations, as in ActivityNet's test part, and give no clips.")
    kept = [row for row in rows if not row[4] <= row[3]]
    sheet = Sheet.of_rows(path, ("video", "label", "part", "start_seconds", "end_seconds"), kept)
    # The dataset's downloader puts v_ before each id.
    return Annotations(
        sheet, "ActivityNet's JSON", notes=notes, name_key=lambda stem: re.sub("^(v_)+", "", stem), official=True
    )
