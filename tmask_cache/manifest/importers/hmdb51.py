"""HMDB51 (Kuehne et al., ICCV 2011): a list for each class and split, whose numbers are parts."""

import re
from pathlib import Path

import pyarrow.compute as pc

from tmask_cache.manifest.clips import flags
from tmask_cache.manifest.importers.table import Annotations
from tmask_cache.manifest.sheet import Sheet
from tmask_cache.manifest.table_files import read_lines

FILE_NAME = re.compile(r"(?P<label>.+)_test_split(?P<split>[0-9])\.txt", re.IGNORECASE)
CLIP_NAME = re.compile(r"[^/]+_(cm|nm)_np[0-9]+_[a-z]+_(goo|med|bad)_[0-9]+\.avi")
_PARTS = {"1": "train", "2": "test", "0": None}


def read(path: Path) -> Annotations | None:
    if not (named := FILE_NAME.fullmatch(path.name)):
        return None
    lines = read_lines(path)
    fields = pc.extract_regex(lines.columns["line"], r"^(?P<video>[^/]+?)\s+(?P<code>[012])$")
    if fields.null_count > len(fields) / 2:  # A list of classes that is merely named alike.
        return None
    lines.refuse("line", fields.is_null(), "a video's name, then 1 (train), 2 (test) or 0 (unused)")
    count = len(fields)
    columns = {
        "video": pc.binary_join_element_wise(named["label"], fields.field("video"), "/"),
        "label": [named["label"]] * count,
        "part": [_PARTS[code] for code in fields.field("code").to_pylist()],
        "split": [named["split"]] * count,
    }
    used = flags(pc.not_equal(fields.field("code"), "0"))
    form = "an HMDB51 list, in which 1 is train, 2 is test and 0 is unused"
    return Annotations(Sheet.of(path, columns, lines.rows).take(used), form, name_key=str, official=True)
