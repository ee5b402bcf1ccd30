"""A folder per class, optionally inside train, val and test folders."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.draft import PART_NAMES, draft
from tmask_cache.manifest.sheet import check_rows
from tmask_cache.manifest.videos import IMAGE_SUFFIXES, VIDEO_SUFFIXES, composed, is_text, visible
from tmask_cache.system.command_line import command_line
from tmask_cache.workspace import Workspace

POSES_FILE = "poses.csv"


def read_folder(root: Path) -> tuple[pa.Table, list[str]]:
    """Every video below each class folder, and notes on what was skipped."""
    skipped: list[str] = []

    def subfolders(folder: Path) -> list[Path]:
        entries = [entry for entry in visible(folder) if not os.access(Workspace(entry).manifest, os.F_OK)]
        skipped.extend(entry.path for entry in entries if not entry.is_dir() and Path(entry) != root / POSES_FILE)
        return [Path(entry) for entry in entries if entry.is_dir()]

    top = subfolders(root)
    tables = [path for path in skipped if path.lower().endswith(".csv")]
    stems = {folder: re.sub("[-_ ]?(set|data|split|videos)$", "", folder.name.lower()) for folder in top}
    parts = {folder: PART_NAMES[stem] for folder, stem in stems.items() if stem in PART_NAMES}
    others = [folder for folder in top if folder not in parts]
    if len(parts) == len(others) == 1 and stems[others[0]] in ("eval", "evaluation", "holdout"):
        raise UserError(f"{others[0]} may hold validation or test clips. Rename it to val or test.")
    classes: list[tuple[Path, str | None]]
    # A lone `train` beside `bus` and `car` is a class.
    if len(parts) > 1 or not others:
        classes = [(folder, part) for parent, part in parts.items() for folder in subfolders(parent)]
        skipped += [f"{folder}/" for folder in others]
    else:
        classes = [(folder, None) for folder in top]

    columns: dict[str, list] = {"video": [], "label": [], "part": []}
    empty = []
    prefix = len(str(root).rstrip("/")) + 1
    for folder, part in classes:
        videos = [path[prefix:] for path in _videos(folder, skipped, ())]
        if unreadable := [ascii(video) for video in videos if not is_text(video)]:
            raise UserError(f"These names in {root} are not UTF-8 text: {some(unreadable, 3)}. Rename them.")
        columns["video"] += videos
        columns["label"] += [folder.name] * len(videos)
        columns["part"] += [part] * len(videos)
        check_rows(root, len(columns["video"]))
        if not videos:
            empty.append(str(folder)[prefix:])

    labels = sorted(set(columns["label"]))
    if len(labels) < 2:
        advice = (
            f"import its table: `{command_line('import csv', tables[0])}`" if tables else "list the clips in a CSV."
        )
        found = f"videos in one class folder only, {labels[0]!r}" if labels else "no videos in class folders"
        raise UserError(
            f"{root} has {found}; expected two or more classes, as CLASS/VIDEO or train/CLASS/VIDEO. "
            f"Arrange it so, or {advice}"
        )
    notes = []
    if skipped:
        names = some((path[prefix:] if is_text(path) else ascii(path[prefix:]) for path in skipped), 5)
        notes.append(f"Skipped {len(skipped):,} entries that are not videos in a class folder: {names}.")
    if empty:
        notes.append(f"These class folders hold no videos: {some(empty)}.")
    labelled = composed(pa.array(columns["label"]))
    return draft(root, video=columns["video"], label=labelled, part=columns["part"]), notes


def _videos(folder: Path, skipped: list[str], above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # A link back to a folder that holds it.
        skipped.append(f"{folder}/")
        return
    entries = visible(folder)
    names = [entry.name.lower() for entry in entries]
    frames = sum(name.endswith(IMAGE_SUFFIXES) and bool(re.search("[0-9]", name.rpartition(".")[0])) for name in names)
    # Images beside videos are thumbnails, and images straight in a class folder are not one clip.
    if above and frames > 1 and not any(name.endswith(VIDEO_SUFFIXES) for name in names):
        skipped.extend(f"{entry.path}/" for entry in entries if entry.is_dir())
        yield str(folder)
        return
    for entry, name in zip(entries, names, strict=True):
        if entry.is_dir():
            yield from _videos(Path(entry), skipped, (*above, real))
        elif name.endswith(VIDEO_SUFFIXES) or (name.endswith((".tif", ".tiff")) and _is_stack(entry.path)):
            yield entry.path
        else:
            skipped.append(entry.path)


def _is_stack(path: str) -> bool:
    """A TIFF file of several pages is a video."""
    from PIL import Image

    try:
        with Image.open(path, formats=["TIFF"]) as image:
            return bool(getattr(image, "is_animated", False))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False  # It is reported as skipped.
