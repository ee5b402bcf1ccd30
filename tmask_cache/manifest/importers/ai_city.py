"""The driver tables of the AI City Challenge's track 3 (SynDD): one for each driver, with three cameras in turn."""

import re
from collections import Counter
from itertools import compress

import numpy as np
import pyarrow.compute as pc

from tmask_cache.errors import some
from tmask_cache.manifest.clips import flags
from tmask_cache.manifest.importers.table import Annotations, Unlabelled
from tmask_cache.manifest.sheet import Sheet, header_key

FILE_NAME = re.compile(r"user_id_[0-9]+\.csv")
_HEADERS = {
    "video": ("Filename",),
    "view": ("Camera View",),
    "label": ("Label (Primary)", "Label/Class ID"),
    "start_seconds": ("Start Time",),
    "end_seconds": ("End Time",),
}
# The tables spell each camera in several ways.
_VIEWS = {"dash": "Dashboard", "rear": "Rear_view", "righ": "Right_side_window"}
_RECORDING = re.compile(r"user_?id_?([0-9]+)[^0-9]+([0-9]+)", re.IGNORECASE)


def read(sheet: Sheet) -> Annotations | None:
    columns = {name: header for name, typed in _HEADERS.items() if (header := sheet.find(*typed))}
    if len(columns) < len(_HEADERS) or not sheet.looks_like(columns["start_seconds"], ":"):
        return None
    # A blank cell repeats the one above.
    blanks = filter(None, (columns["video"], columns["view"], sheet.find("User ID")))
    sheet = sheet.with_columns({header: pc.fill_null_forward(sheet.columns[header]) for header in blanks})
    starts, ends = (sheet.clock_times(columns[edge]) for edge in ("start_seconds", "end_seconds"))
    unlabelled = np.array([header_key(label) == "na" for label in sheet.cells(columns["label"])])
    for edge, times in (("start_seconds", starts), ("end_seconds", ends)):
        sheet.refuse(columns[edge], flags(times.is_null()) & ~unlabelled, "a time such as 0:01:23")
    faulty = unlabelled | flags(pc.less_equal(ends, starts))
    notes = [f"left out {faulty.sum():,} rows without a class or a length: {some(sheet.rows[faulty].tolist(), 5)}."]
    timed = zip(sheet.cells(columns["video"]), starts.to_pylist(), ends.fill_null(0).to_pylist(), strict=True)
    # Where the end is mistyped, the start still shows which gap is not empty.
    left_out = [Unlabelled(v, s, max(e, s + 0.001)) for v, s, e in compress(timed, faulty) if s is not None]
    sheet = sheet.take(~faulty)

    labels = [re.sub(r"(?i)^class\s*", "Class ", label) for label in sheet.cells(columns["label"])]
    # Where the camera's cell is wrong or left blank, the file's name still tells.
    cameras = zip(sheet.cells(columns["video"]), sheet.cells(columns["view"]), strict=True)
    views = [_VIEWS.get(video[:4].lower()) or _VIEWS.get(view[:4].lower(), view) for video, view in cameras]
    subjects, events = [], []
    seen: Counter[tuple[str, str]] = Counter()
    rows = zip(sheet.cells(columns["video"]), labels, sheet.cells("User ID"), starts.filter(~faulty), strict=True)
    for video, label, user, start in rows:
        recording = _RECORDING.search(video)
        seen[video, label] += 1
        subjects.append(recording[1] if recording else user)
        # The cameras' times can differ by a second, so within a known recording actions are paired by their order.
        moment = f"{recording[2]}/{label}/{seen[video, label]}" if recording else f"{label}/{start.as_py():g}"
        events.append(f"{subjects[-1] or sheet.path.stem}/{moment}")
    made = {columns["label"]: labels, columns["view"]: views}
    made |= {name: values for name, values in (("subject", subjects), ("event", events)) if not sheet.find(name)}
    return Annotations(
        sheet.with_columns(made),
        "an AI City track 3 table",
        columns,
        unused=[header for name in ("User ID", "Activity Type", "Appearance Block") if (header := sheet.find(name))],
        notes=notes * bool(faulty.any()),
        # The tables leave NoAudio out of the files' names, and differ from them in case and underscores.
        name_key=lambda stem: header_key(stem).replace("noaudio", ""),
        unlabelled=left_out,
    )
