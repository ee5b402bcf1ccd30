"""A user's own tables: clips and camera poses."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import ALL_VIEWS, DEFAULT, distinct, flags
from tmask_cache.manifest.draft import PART_NAMES, draft
from tmask_cache.manifest.importers.lists import read_list
from tmask_cache.manifest.poses import Pose, mean_pose
from tmask_cache.manifest.sheet import NoHeader, Sheet, header_key, read_sheet
from tmask_cache.manifest.videos import composed, visible

COLUMNS = {
    "video": ("video_path", "path", "file_path", "file", "file_name", "video_file", "video_name"),
    "label": ("class", "class_name", "action", "activity"),
    "view": ("camera", "cam", "view_id", "camera_id"),
    "subject": ("subject_id", "person", "person_id", "participant", "participant_id"),
    "event": ("event_id",),
    "part": ("subset", "partition", "set"),
    "split": ("fold",),
    "start_frame": ("frame_start",),
    "end_frame": ("frame_end", "stop_frame"),
    "start_seconds": ("start_s", "start_sec", "start_secs"),
    "end_seconds": ("end_s", "end_sec", "end_secs"),
}
_POSE_COLUMNS = ("x", "y", "z", "qw", "qx", "qy", "qz")
_BOUND = re.compile(
    r"(time|timestamp)?(start|end|begin|stop|onset|offset)(time|timestamp|ms|idx|index)?|(first|last)frame"
)


def read_clips(path: Path, root: Path, part: str | None = None) -> tuple[pa.Table, list[str]]:
    """The clips of a table or a `path label` list, and notes. `part` serves where the file has no such column."""
    try:
        sheet = read_sheet(path, COLUMNS, ("video", "label"))
    except NoHeader as error:
        listed = None if error.partly else read_list(path, root)
        if listed is None:
            raise
        sheet = listed

    notes = [
        f"{path.name}: read the column {header!r} as {name}."
        for name, header in sheet.headers.items()
        if header_key(header) != header_key(name)
    ]
    if sheet.ignored:
        notes.append(f"{path.name}: ignored the columns {some(map(repr, sheet.ignored))}.")
    names = {"label": composed(sheet.text("label", required=True))}
    names |= {name: composed(sheet.text(name)) for name in ("view", "subject", "event")}
    if names["view"].null_count < len(sheet.rows):
        sheet.refuse("view", names["view"].is_null(), "a view in every row, or in none")
        sheet.refuse("view", pc.equal(names["view"], ALL_VIEWS), "another name, as `all` stands for every view")
    names["view"] = names["view"].fill_null(DEFAULT)
    notes += [note for name in ("label", "view", "subject") for note in _near_twins(name, names[name])]
    parts, splits = _parts_and_splits(sheet)
    clips = draft(
        path,
        row=sheet.rows,
        video=pc.replace_substring(sheet.text("video", required=True), "\\", "/"),
        part=part if parts is None else parts,
        split=splits,
        **names,
        **_spans(sheet, notes),
    )
    return clips, notes


def _near_twins(name: str, values: pa.Array) -> list[str]:
    spellings = defaultdict(list)
    for value in distinct(values):
        spellings[re.sub(r"[\s_]+|\.$", "", unicodedata.normalize("NFKC", value).casefold())].append(repr(value))
    twins = [" and ".join(alike) for alike in spellings.values() if len(alike) > 1]
    return [f"These {name}s look alike, and are kept apart: {some(twins, 4, '; ')}."] if twins else []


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


def _spans(sheet: Sheet, notes: list[str]) -> dict[str, pa.Array]:
    bounds = [name for name in sheet.columns if name.startswith(("start_", "end_"))]
    unclear = [header for header in sheet.ignored if _BOUND.fullmatch(header_key(header))]
    if unclear and len(bounds) < 2:
        raise UserError(
            f"{sheet.path}, column {unclear[0]!r}: its unit is unclear. Rename it to start_frame or end_frame (from 0, "
            "end exclusive) or to start_seconds or end_seconds; or remove it to use whole videos."
        )
    spans = {name: sheet.integers(name) for name in ("start_frame", "end_frame")}
    spans["start_seconds"], spans["end_seconds"] = sheet.decimals("start_seconds", "end_seconds")
    sheet.refuse("start_seconds", pc.less(spans["start_seconds"], 0), "0 or more")
    in_frames = flags(pc.or_(spans["start_frame"].is_valid(), spans["end_frame"].is_valid()))
    twice = np.zeros_like(in_frames)
    for bound in ("start", "end"):
        seconds, frame = spans[f"{bound}_seconds"], spans[f"{bound}_frame"]
        both_units = in_frames & flags(seconds.is_valid())
        sheet.refuse(
            f"{bound}_seconds", both_units & flags(frame.is_null()), "a span in frames or in seconds, not a mix"
        )
        spans[f"{bound}_seconds"] = pc.if_else(both_units, None, seconds)
        twice |= both_units
    if twice.any():
        notes.append(f"{sheet.path.name}: {twice.sum():,} rows give both frames and seconds; the frames are used.")
    for unit in ("frame", "seconds"):
        empty = pc.less_equal(spans[f"end_{unit}"], spans[f"start_{unit}"].fill_null(0))
        sheet.refuse(f"end_{unit}", empty, "more than the start (the end is exclusive)")
    return spans


def part_in_name(path: Path) -> str | None:
    """`kinetics400_val_list.txt` and `trainlist01.txt` name their part."""
    words = (word.removesuffix("list") for word in re.findall("[a-z]+", path.stem.lower()))
    parts = {PART_NAMES[word] for word in words if word in PART_NAMES}
    return parts.pop() if len(parts) == 1 else None


def part_files(folder: Path) -> list[Path]:
    """A folder's one list for each part."""
    tables = [
        Path(entry) for entry in visible(folder) if entry.name.lower().endswith((".csv", ".tsv", ".txt", ".list"))
    ]
    named = [path for path in tables if part_in_name(path)]
    if not named or len({part_in_name(path) for path in named}) < len(named):
        raise UserError(
            f"{folder} is a folder with {some(path.name for path in tables) or 'no tables'}; expected one list each "
            "with train, val or test in its name. Name the file to import, "
            "or use `import folder` for a folder per class."
        )
    return named


def read_poses(path: Path, views: Sequence[str]) -> tuple[dict[str, Pose], list[str]]:
    """The mean of each view's rows in a `view,x,y,z,qw,qx,qy,qz` table, and notes."""
    sheet = read_sheet(path, {"view": COLUMNS["view"], **dict.fromkeys(_POSE_COLUMNS, ())}, ("view", *_POSE_COLUMNS))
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
