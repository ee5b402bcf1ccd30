"""Which importer reads a file, and which files of a folder are its annotations."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
from pydantic import ValidationError

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.assembly import Dataset
from tmask_cache.manifest.columns import ALIASES, Columns, column_pairs
from tmask_cache.manifest.draft import PART_NAMES
from tmask_cache.manifest.importers import (
    activitynet,
    ai_city,
    boris,
    dmd,
    eaf,
    elan,
    epic_kitchens,
    hmdb51,
    label_studio,
    linked,
    predicted,
    ucf101,
    webvtt,
)
from tmask_cache.manifest.importers.lists import read_list
from tmask_cache.manifest.importers.table import REQUIRED, Annotations, Unlabelled, read_clips, stated_rate
from tmask_cache.manifest.sheet import NO_CLIPS, NoClips, check_rows, header_key
from tmask_cache.manifest.spans import bound_of
from tmask_cache.manifest.table_files import (
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    NoHeader,
    names_by_key,
    open_text,
    read_table,
)
from tmask_cache.manifest.videos import files_below, visible


def read_files(source: Path, files: Sequence[Path], root: Path, columns: Columns, video_fps: float | None) -> Dataset:
    """The clips of all files. With several, each one's name may give its part."""
    alone = len(files) == 1
    tables, rates, formats = [], set(), []
    unlabelled: list[Unlabelled] = []
    said = defaultdict(list)
    for path in files:
        try:
            read = _read_file(path, root, columns, video_fps, alone)
        except NoClips:
            if alone or not _of_one_video(path):
                raise
            said["nothing is labelled yet, so there are no clips."].append(path.name)
            continue
        table, notes = read_clips(read, columns, None if alone or _of_one_video(path) else part_in_name(path))
        tables.append(table)
        check_rows(source, sum(map(len, tables)))
        rates.add(stated_rate(read.sheet))
        formats.append((read.name_key, read.default_task, read.official))
        unlabelled += read.unlabelled
        for note in notes:
            said[note].append(path.name)
    if not tables:
        raise NoClips(f"Each of {some(path.name for path in files)} {NO_CLIPS}")
    notes = [f"{some(names, 3)}: {note}" for note, names in said.items()]
    rate = rates.pop() if len(rates) == 1 else None
    return Dataset("csv", source, root, pa.concat_tables(tables), notes, rate, *formats[0], unlabelled)


def _of_one_video(path: Path) -> bool:
    """Such a file is named after its video, and `test-drive` is no part."""
    return path.suffix.lower() in linked.SUFFIXES or path.stem.endswith("-segments")


def _read_file(path: Path, root: Path, columns: Columns, video_fps: float | None, alone: bool) -> Annotations:
    """`alone` says that no other file is imported with this one."""
    if path.suffix.lower() == ".json":
        return _read_json(path, root, video_fps)
    if path.suffix.lower() in linked.SUFFIXES:
        return eaf.read(path, root, columns) if path.suffix.lower() == ".eaf" else webvtt.read(path, root)
    text = path.suffix.lower() not in WORKBOOK_SUFFIXES
    if text and (found := hmdb51.read(path) or ucf101.read(path, alone) or elan.read_headerless(path, columns)):
        return found
    names = names_by_key(ALIASES) | {header_key(header): name for name, header in column_pairs(columns)}

    def meaning(header: str) -> str | None:
        return names.get(header_key(header)) or (bound.edge if (bound := bound_of(header)) else None)

    try:
        sheet = read_table(path, meaning, REQUIRED)
    except NoHeader as error:
        if text and (found := read_list(path, root, columns, alone or part_in_name(path) in (None, "train"))):
            return found
        raise UserError(
            f"{error} Other headers can be named with --column video=HEADER --column label=HEADER."
        ) from None
    found = boris.read(sheet) or ai_city.read(sheet) or epic_kitchens.read(sheet, columns) or elan.read(sheet, columns)
    return found or predicted.read_table(sheet, root, columns) or Annotations(sheet)


def _read_json(path: Path, root: Path, video_fps: float | None) -> Annotations:
    try:
        with open_text(path) as file:
            content = json.load(file)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Export or download it again.") from None
    try:
        found = activitynet.read(path, content) or dmd.read(path, content) or predicted.read_json(path, content, root)
        found = found or label_studio.read(path, content, video_fps)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(
            f"{path}, at {'/'.join(map(str, problem['loc']))}: {problem['msg']}. Correct it, or export the file again."
        ) from None
    if found:
        return found
    first = content[0] if isinstance(content, list) and content else content
    holds = f"has the keys {some(map(repr, first))}" if isinstance(first, dict) and first else "holds no records"
    raise UserError(
        f"{path} is JSON of an unknown kind: it {holds}. Expected ActivityNet's `database`, DMD's `openlabel`, the "
        "segments of `predict`, or a Label Studio export with timeline labels. Write the clips as a CSV, or use "
        "tmask_cache.store_manifest."
    )


def dataset_files(folder: Path) -> list[Path]:
    """The annotations of a public dataset that comes as many files, wherever its archive put them."""
    files = [file for file in files_below(folder) if file.name.lower().endswith((".txt", ".csv", ".json"))]
    for importer in (ucf101, hmdb51, ai_city, dmd):
        if found := [Path(file) for file in files if importer.FILE_NAME.fullmatch(file.name)]:
            return found
    return []


def video_annotations(folder: Path) -> list[Path]:
    """A folder's files that annotate a video each: all of the first kind, and any others that `predict` named."""
    files, found = [Path(entry) for entry in files_below(folder)], list[Path]()
    for ending in (*linked.SUFFIXES, "-segments.json", "-segments.csv"):
        of_kind = [path for path in files if path.name.lower().endswith(ending)]
        found += [path for path in of_kind if not found or path.stem.endswith("-segments")]
    videos = Counter(path.parent / path.stem.removesuffix("-segments") for path in found)
    if twice := [video.name for video, count in videos.items() if count > 1]:
        raise UserError(
            f"{folder} has {some(twice, 3)} in several formats. Name the files that you corrected, as in "
            f"`tmask-cache import csv FOLDER/*{found[0].suffix}`."
        )
    return found


def part_in_name(path: Path) -> str | None:
    """`kinetics400_val_list.txt` and `trainlist01.txt` name their part."""
    words = (word.removesuffix("list") for word in re.findall("[a-z]+", path.stem.lower()))
    parts = {PART_NAMES[word] for word in words if word in PART_NAMES}
    return parts.pop() if len(parts) == 1 else None


def part_files(folder: Path) -> list[Path]:
    """A folder's one list for each part, or else a public dataset's files, or else one for each video."""
    tables = [Path(entry) for entry in visible(folder) if entry.name.lower().endswith(TABLE_SUFFIXES)]
    named = [path for path in tables if part_in_name(path) and not path.stem.endswith("-segments")]
    # A workbook beside the lists is most likely what they were saved from.
    named = [path for path in named if path.suffix.lower() not in WORKBOOK_SUFFIXES] or named
    if named and len({part_in_name(path) for path in named}) == len(named):
        return named
    if found := dataset_files(folder) or video_annotations(folder):
        return found
    raise UserError(
        f"{folder} is a folder with {some(path.name for path in tables) or 'no tables'}; expected one list each "
        "with train, val or test in its name. Name the files to import, or use `import folder` for a folder per class."
    )
