"""UCF101 (Soomro et al., 2012): a training and a test list for each split. Clips of one group share a source video."""

import re
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.manifest.importers.table import Annotations
from tmask_cache.manifest.sheet import Sheet
from tmask_cache.manifest.table_files import read_lines

FILE_NAME = re.compile(r"(?P<part>train|test)list(?P<split>[0-9]{2})\.txt", re.IGNORECASE)
_CLIP = r"v_[^/]+_(?P<group>g[0-9]+)_c[0-9]+"


def read(path: Path, alone: bool) -> Annotations | None:
    """The class is the folder's name, since the test lists have no numbers. A list `alone` gets drawn parts."""
    if not (named := FILE_NAME.fullmatch(path.name)):
        return None
    lines = read_lines(path)
    slashed = pc.replace_substring(lines.columns["line"], "\\", "/")
    fields = pc.extract_regex(slashed, rf"^(?P<video>(?P<label>[^/]+)/{_CLIP}\.\w+)(?:\s+[0-9]+)?$")
    if fields.null_count > len(fields) / 2:  # Other datasets borrow the lists' names.
        return None
    lines.refuse("line", fields.is_null(), "CLASS/v_CLASS_gNN_cNN.avi as in the other rows")
    columns = {"video": fields.field("video"), "label": fields.field("label"), "subject": fields.field("group")}
    if not alone:
        columns |= {name: [named[name]] * len(fields) for name in ("part", "split")}
    form = "a UCF101 list, with the group gNN as the subject"
    return Annotations(Sheet.of(path, columns, lines.rows), form, name_key=str, official=True)


def source_groups(videos: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Each video's group, if all are named as UCF101's are."""
    if not re.search(_CLIP, videos[0].as_py()):
        return None
    groups = pc.struct_field(pc.extract_regex(videos, _CLIP), "group")
    return None if groups.null_count else groups
