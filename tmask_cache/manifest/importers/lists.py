"""The headerless lists of Kinetics and mmaction2: `path label`, and `folder total_frames label`."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import distinct, flags, video_path
from tmask_cache.manifest.columns import Columns
from tmask_cache.manifest.draft import PART_NAMES
from tmask_cache.manifest.importers.hmdb51 import CLIP_NAME
from tmask_cache.manifest.importers.table import Annotations
from tmask_cache.manifest.sheet import Sheet
from tmask_cache.manifest.table_files import open_text, read_lines
from tmask_cache.manifest.videos import IMAGE_SUFFIXES, VIDEO_SUFFIXES, visible

_SUFFIX = "(?i:" + "|".join(map(re.escape, VIDEO_SUFFIXES)) + ")"
# Paths may hold spaces (`playing guitar/x.mp4 7`), so the suffix or the trailing numbers mark where they end.
_FORMS = {
    "path label": rf'^"?(?P<video>[^"]+?{_SUFFIX})"?[\s,;]+"?(?P<label>[^",;\t]+)"?[\s,;]*$',
    "folder total_frames label": r"^(?P<video>.+?)\s+(?P<end_frame>[0-9]+)\s+(?P<label>[0-9]+)$",
    "path label_number": r"^(?P<video>[^\s,;]+)[\s,;]+(?P<label>[0-9]+)$",
}
_NUMBER = "[0-9][0-9.:]*"
_SHORTEST_LENGTH = 10


def read_list(path: Path, root: Path, columns: Columns, trained_on: bool) -> Annotations | None:
    """None where the file starts with none of the forms. Only a list that is `trained_on` shows all its classes."""
    with open_text(path) as file:
        if not file.read(2**16).strip():
            return None
    whole = read_lines(path)
    lines = whole.columns["line"]
    matches = {form: flags(pc.match_substring_regex(lines[:20], pattern)) for form, pattern in _FORMS.items()}
    form = max(matches, key=lambda form: matches[form].sum())
    if not matches[form][0]:
        return None

    fields = pc.extract_regex(lines, _FORMS[form])
    whole.refuse("line", fields.is_null(), f"`{form}` as in the other rows, or a header row with video and label")
    found = {field.name: pc.utf8_trim_whitespace(fields.field(field.name)) for field in fields.type}
    several = flags(pc.match_substring_regex(found["label"], rf"(^|\s){_NUMBER}\s+{_NUMBER}(\s|$)"))
    if "end_frame" in found:
        # In `clip 12 300 5`, 12 belongs to the folder's name only if that folder exists.
        several = flags(pc.match_substring_regex(found["video"], r"\s[0-9]+$")).copy()
        several[several] = [
            not video_path(root, video).is_dir() for video in found["video"].filter(several).to_pylist()
        ]
    expected = "one label for each clip, not several at once; for spans, use a CSV with start_frame and end_frame"
    whole.refuse("line", several, expected)

    # The fields are headed by their positions, which is how --column names them.
    headers = {name: str(place) for place, name in enumerate(found, 1)}
    sheet = replace(whole, columns={headers[name]: cells for name, cells in found.items()})
    if "label" not in columns and (what := _not_classes(replace(whole, columns=found), root, trained_on)):
        raise UserError(
            f"{path} has no header, and its last field ({some(distinct(found['label']), 5)}) looks like {what}, not "
            f"like classes. Write a table with the columns video and label; or, if these are the classes, give "
            f"--column label={headers['label']}."
        )
    return Annotations(sheet, f"a list of `{form}`", headers)


def _not_classes(sheet: Sheet, root: Path, trained_on: bool) -> str | None:
    videos, labels = sheet.columns["video"], sheet.columns["label"]
    counted = pc.value_counts(labels)
    classes, counts = counted.field("values"), counted.field("counts").to_numpy()
    first = list(zip(videos[:3].to_pylist(), labels[:3].to_pylist(), strict=True))
    last_words = {label.split()[-1].lower() for label in classes.to_pylist() if label}
    if len(last_words) > 1 and last_words <= PART_NAMES.keys():
        return "parts"
    if set(classes[:4].to_pylist()) <= set("012") and all(CLIP_NAME.fullmatch(video) for video, _ in first):
        return "the part codes of an HMDB51 list, which is read under its own name, CLASS_test_split1.txt"
    if pc.any(pc.match_substring_regex(classes, r"^[0-9]+(\.[0-9]*[1-9]|:[0-9]|-[0-9]+\s)")).as_py():
        return "times"
    numbers = pc.extract_regex(classes, r"(?:^|\s)(?P<number>[0-9]{1,9})(?:\s|$)")
    if numbers.null_count or (lengths := numbers.field("number").cast(pa.int64()).to_numpy()).min() < _SHORTEST_LENGTH:
        return None
    # Classes are numbered without gaps or have several clips each. Lengths do neither.
    scattered = np.ptp(lengths) >= len(lengths) and (counts == 1).mean() >= 1 / 4
    counts_images = all(label == str(_images(video_path(root, video))) for video, label in first)
    return "lengths" if (trained_on and scattered) or counts_images else None


def _images(folder: Path) -> int:
    return sum(entry.name.lower().endswith(IMAGE_SUFFIXES) for entry in visible(folder)) if folder.is_dir() else 0
