"""The headerless lists of Kinetics and mmaction2: `path label`, and `folder total_frames label`."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.manifest.clips import flags, video_path
from tmask_cache.manifest.sheet import Sheet, check_rows, open_text
from tmask_cache.manifest.videos import VIDEO_SUFFIXES

_SUFFIX = "(?i:" + "|".join(map(re.escape, VIDEO_SUFFIXES)) + ")"
# Paths may hold spaces (`playing guitar/x.mp4 7`), so the suffix or the trailing numbers mark where they end.
_FORMS = {
    "path label": rf'^"?(?P<video>[^"]+?{_SUFFIX})"?[\s,;]+"?(?P<label>[^",;\t]+)"?[\s,;]*$',
    "folder total_frames label": r"^(?P<video>.+?)\s+(?P<end_frame>[0-9]+)\s+(?P<label>[0-9]+)$",
    "path label_number": r"^(?P<video>[^\s,;]+)[\s,;]+(?P<label>[0-9]+)$",
}


def read_list(path: Path, root: Path) -> Sheet | None:
    """The list as a sheet, or None where its first lines have none of the forms."""
    with open_text(path) as file:
        lines = pc.split_pattern(file.read().replace("\r\n", "\n").replace("\r", "\n"), "\n").values
    lines = pc.utf8_trim_whitespace(lines)
    rows = np.flatnonzero(flags(pc.and_not(pc.not_equal(lines, ""), pc.starts_with(lines, "# "))))
    check_rows(path, len(rows))
    lines = lines.take(rows)
    matches = {form: flags(pc.match_substring_regex(lines[:20], pattern)).sum() for form, pattern in _FORMS.items()}
    form = max(matches, key=lambda form: matches[form])
    if not matches[form]:
        return None

    whole = Sheet(path, rows + 1, {"line": lines}, {"line": form})
    fields = pc.extract_regex(lines, _FORMS[form])
    whole.refuse("line", fields.is_null(), f"`{form}` as in the other rows, or a header row with video and label")
    columns: dict[str, pa.Array] = {
        field.name: pc.utf8_trim_whitespace(fields.field(field.name)) for field in fields.type
    }
    several = flags(pc.match_substring_regex(columns["label"], r"^[0-9]+\s+[0-9]+(\s|$)"))
    if "end_frame" in columns:
        # In `clip 12 300 5`, 12 belongs to the folder's name only if that folder exists.
        several = flags(pc.match_substring_regex(columns["video"], r"\s[0-9]+$")).copy()
        several[several] = [
            not video_path(root, video).is_dir() for video in columns["video"].filter(several).to_pylist()
        ]
    whole.refuse("line", several, "one label for each clip; for offsets, use a CSV with start_frame and end_frame")
    return Sheet(path, rows + 1, columns, {name: name for name in columns})
