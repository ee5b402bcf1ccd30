"""A user's own tables: clips and camera poses. Every other format becomes such a table, and gets the same checks."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import ALL_VIEWS, DEFAULT, distinct, flags
from tmask_cache.manifest.columns import (
    ALIASES,
    IGNORE,
    Columns,
    column_option,
    column_pairs,
    refuse_misspelt,
    refuse_unread_groups,
)
from tmask_cache.manifest.draft import PART_NAMES, draft
from tmask_cache.manifest.poses import Pose, mean_pose
from tmask_cache.manifest.sheet import Sheet, header_key
from tmask_cache.manifest.spans import SPAN_NAMES, Bound, bound_of, plain_bounds, read_spans, settle_bounds
from tmask_cache.manifest.table_files import lacks_columns, read_sheet
from tmask_cache.manifest.videos import composed

REQUIRED = ("video", "label")
COLUMN_NAMES = (*ALIASES, "task", *SPAN_NAMES, IGNORE)
_RATE_HEADERS = ("fps", "frame_rate", "FPS (frame/s)")
_POSE_COLUMNS = ("x", "y", "z", "qw", "qx", "qy", "qz")


class Unlabelled(NamedTuple):
    """A span in which something happens that nobody named. It is no clip, and no background either."""

    video: str
    start_seconds: float
    end_seconds: float


@dataclass(frozen=True)
class Annotations:
    """What an importer made of one file."""

    sheet: Sheet
    form: str = ""
    """What the file was taken for, unless it is a plain table."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The format's headers by our names. `--column` overrides them."""
    unused: Sequence[str] = ()
    """Headers that the format is known not to need."""
    notes: Sequence[str] = ()
    name_key: Callable[[str], str] | None = None
    """For formats that name videos loosely or by another machine's paths: what a name shares with its file's stem."""
    default_task: str | None = None
    official: bool = False
    """Whether these are a public dataset's parts, which its users cannot mend."""
    unlabelled: Sequence[Unlabelled] = ()


def read_clips(read: Annotations, columns: Columns, part: str | None = None) -> tuple[pa.Table, list[str]]:
    """The clips, and notes. `part` serves where the table has no such column."""
    notes = [f"read as {read.form}."] * bool(read.form) + list(read.notes)
    headers, bounds = _choose_columns(read, columns, notes)
    sheet = read.sheet.named(headers)
    names = {"label": composed(sheet.text("label", required=True))}
    _refuse_several_labels(sheet, names["label"])
    names |= {name: composed(sheet.text(name)) for name in ("view", "subject", "event", "task")}
    sheet.refuse("view", pc.equal(names["view"], ALL_VIEWS), "another name, as `all` stands for every view")
    for name in ("view", "task"):
        if names[name].null_count < len(sheet.rows):
            sheet.refuse(name, names[name].is_null(), f"a {name} in every row, or in none")
        names[name] = names[name].fill_null(DEFAULT)
    parts, splits = _parts_and_splits(sheet)
    clips = draft(
        sheet.path,
        row=sheet.rows if sheet.row_word == "row" else None,
        video=pc.replace_substring(sheet.text("video", required=True), "\\", "/"),
        part=part if parts is None else parts,
        split=splits,
        **names,
        **read_spans(read.sheet, bounds, notes),
    )
    return clips, notes + [note for name in ("label", "view", "subject") for note in _near_twins(name, names[name])]


def stated_rate(sheet: Sheet) -> float | None:
    """The frame rate, if a column gives the same one in every row."""
    typed = {rate.replace(",", ".") for rate in set(sheet.cells(*_RATE_HEADERS))}
    rates = {float(rate) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", rate) else 0 for rate in typed}
    return (rates.pop() or None) if len(rates) == 1 else None


def _choose_columns(read: Annotations, columns: Columns, notes: list[str]) -> tuple[dict[str, str], dict[str, Bound]]:
    """The header of each named column, and the columns of the spans. The user's choice comes first."""
    sheet = read.sheet
    headers: dict[str, str] = {}
    taken = set()
    for name, typed in column_pairs(columns):
        if name not in COLUMN_NAMES or name in headers:
            problem = "is given twice" if name in headers else f"is none of {', '.join(COLUMN_NAMES)}"
            raise UserError(f"In {column_option(name, typed)}, {name} {problem}. Write --column NAME=HEADER.")
        if not (header := typed if typed in sheet.columns else sheet.find(typed)):
            problem = lacks_columns(sheet.header_row, sheet.columns, [typed])
            raise UserError(f"{problem} Correct {column_option(name, typed)}.")
        taken.add(header)
        if name != IGNORE:
            headers[name] = header
    chosen = {name.partition("_")[0] for name in headers}
    headers |= {
        name: header
        for name, header in read.columns.items()
        if name.partition("_")[0] not in chosen and header not in taken
    }
    taken |= {*read.columns.values(), *read.unused}
    rate = sheet.find(*_RATE_HEADERS)
    open_columns = sheet.named({header: header for header in sheet.columns if header not in taken})
    guessed = {
        name: header
        for name, others in ALIASES.items()
        if name not in headers and (header := open_columns.find(name, *others, filled=True))
    }
    headers |= guessed
    if missing := [name for name in REQUIRED if name not in headers]:
        options = " ".join(f"--column {name}=HEADER" for name in missing)
        raise UserError(f"{lacks_columns(sheet.header_row, sheet.columns, missing)} Say which it is with {options}.")

    free = [header for header in open_columns.columns if header not in (*guessed.values(), rate)]
    bounds = plain_bounds(sheet, headers, free)
    free = [header for header in free if header not in bounds]
    absent = [name for name in ALIASES if name not in headers or not sheet.looks_like(headers[name], ".")]
    edges = {bound.edge for bound in bounds.values()}
    lacking = [name for name in SPAN_NAMES[:6] if name.partition("_")[0] not in edges]
    refuse_misspelt(sheet, [header for header in free if not bound_of(header)], absent + lacking)
    bounds = settle_bounds(sheet, bounds, free, headers["video"])
    free = [header for header in free if header not in bounds]
    refuse_unread_groups(sheet, free, absent)

    meanings = {header: name for name, header in guessed.items()}
    meanings |= {header: f"{edge}_{unit}" for header, (edge, unit) in bounds.items() if header not in taken}
    if renamed := [
        f"{header!r} as {name}" for header, name in meanings.items() if header_key(header) != header_key(name)
    ]:
        notes.append(f"read the column {some(renamed, 12)}.")
    if free:
        notes.append(f"ignored the columns {some(map(repr, free))}.")
    return {name: header for name, header in headers.items() if name not in SPAN_NAMES}, bounds


def _refuse_several_labels(sheet: Sheet, labels: pa.Array) -> None:
    """`drink;talk` is two labels if each is a class by itself, and so is a list as Python prints it."""
    classes = pc.unique(labels)
    joined = classes.filter(pc.match_substring_regex(classes, "[;,|]")).to_pylist()
    known = set(classes.to_pylist()) if joined else set()
    several = [
        label
        for label in joined
        if re.fullmatch(r"\[.*,.*\]", label) or known.issuperset(re.split(r"\s*[;,|]\s*", label))
    ]
    if several:
        expected = "one label, not several at once. Keep one, or join them with + to make a class of their own"
        sheet.refuse("label", flags(pc.is_in(labels, pa.array(several))), expected)


def _near_twins(name: str, values: pa.Array) -> list[str]:
    spellings = defaultdict(list)
    for value in distinct(values):
        spellings[re.sub(r"[\s_]+|\.0*$", "", unicodedata.normalize("NFKC", value).casefold())].append(repr(value))
    twins = [" and ".join(alike) for alike in spellings.values() if len(alike) > 1]
    return [f"these {name}s look alike, and are kept apart: {some(twins, 4, '; ')}."] if twins else []


def _part_names(sheet: Sheet, column: str) -> pa.Array:
    found = pc.index_in(pc.utf8_lower(sheet.text(column)), pa.array(PART_NAMES))
    return pa.array(PART_NAMES.values()).take(found)


def _parts_and_splits(sheet: Sheet) -> tuple[pa.Array | None, pa.Array | int]:
    """People head both things `split`: train, val and test, or the number of one division into those."""
    used = [name for name in ("part", "split") if sheet.text(name).null_count < len(sheet.rows)]
    parts = {name: _part_names(sheet, name) for name in used}
    numbered = "split" in parts and parts["split"].null_count == len(sheet.rows)
    if numbered:
        del parts["split"]
        if not parts:
            expected = "train, val or test. Split numbers need a part column beside them; or rename this column"
            sheet.refuse("split", sheet.text("split").is_valid(), expected)
    for name, values in parts.items():
        sheet.refuse(name, values.is_null(), "train, val or test")
    if len(parts) == 2:
        sheet.refuse("split", pc.not_equal(*parts.values()), f"the same as in column {sheet.headers['part']!r}")
    return next(iter(parts.values()), None), sheet.integers("split", required=True) if numbered else 0


def read_poses(path: Path, views: Sequence[str]) -> tuple[dict[str, Pose], list[str]]:
    """The mean of each view's rows in a `view,x,y,z,qw,qx,qy,qz` table, and notes."""
    sheet = read_sheet(path, {"view": ALIASES["view"], **dict.fromkeys(_POSE_COLUMNS, ())}, ("view", *_POSE_COLUMNS))
    numbers = np.stack([column.to_numpy() for column in sheet.decimals(*_POSE_COLUMNS, required=True)], axis=1)
    found = defaultdict(list)
    names = composed(sheet.text("view", required=True)).to_pylist()
    for row, view, values in zip(sheet.rows, names, numbers, strict=True):
        try:
            found[view].append(Pose(values[:3], values[3:]))
        except ValueError as error:
            raise UserError(f"{path}, row {row}, columns qw to qz: {error}.") from None
    poses = {view: mean_pose(found[view]) for view in views if view in found}
    notes = [f"Read the poses of {len(poses)} of {len(views)} views from {path.name}."]
    if unknown := [view for view in found if view not in views]:
        notes.append(f"{path.name} names views without clips: {some(map(repr, unknown))}. The views are {some(views)}.")
    return poses, notes
