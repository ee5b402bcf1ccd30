"""Bring a dataset into a workspace."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.checks import check_splits, repeated_clips
from tmask_cache.manifest.clips import Manifest, distinct
from tmask_cache.manifest.draft import finished, where
from tmask_cache.manifest.importers import driveact
from tmask_cache.manifest.importers.folder import POSES_FILE, read_folder
from tmask_cache.manifest.importers.table import part_files, part_in_name, read_clips, read_poses
from tmask_cache.manifest.sheet import check_rows
from tmask_cache.manifest.splitting import assign_parts
from tmask_cache.manifest.store import save_manifest
from tmask_cache.manifest.videos import is_text, locate
from tmask_cache.settings import PARTS
from tmask_cache.system.files import PathLike, user_path
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace


@dataclass(frozen=True)
class Imported:
    """`clips`, `classes`, `parts` (view, then part) and `splits` describe the default task and its first split."""

    clips: int
    classes: int
    views: list[str]
    parts: dict[str, dict[str, int]]
    tasks: list[str]
    splits: list[int]
    missing_videos: list[str]
    notes: list[str]


def import_driveact(root: PathLike, workspace: PathLike | None = None, *, replace: bool = False) -> Imported:
    """Import every view, level and split of Drive&Act that is below `root`. The annotations alone are enough."""
    return _import_tree(_scan(root), workspace, replace)


def import_csv(
    file: PathLike | Sequence[PathLike],
    workspace: PathLike | None = None,
    *,
    replace: bool = False,
    seed: int = 0,
    folds: int | None = None,
    root: PathLike | None = None,
    poses: PathLike | None = None,
) -> Imported:
    """Import a table or a `path label` list; or several, or a folder of them, named for train, val and test.

    Video paths are relative to `root`, by default the folder of the first file.
    """
    given = [_given(path) for path in ([file] if isinstance(file, str | os.PathLike) else file)]
    if not given:
        raise UserError("No file was given. Name a CSV with the columns video and label.")
    source = given[0]
    files = part_files(source) if len(given) == 1 and source.is_dir() else given
    videos = files[0].parent if root is None else _folder(root)
    tables, notes = [], []
    for path in files:
        table, said = read_clips(path, videos, part_in_name(path) if len(files) > 1 else None)
        tables.append(table)
        notes += said
    clips = pa.concat_tables(tables)
    check_rows(source, len(clips))
    manifest, missing = _own_dataset(
        "csv", source, videos, clips, notes, seed, folds, _poses_file(poses, files[0].parent)
    )
    return _store(manifest, missing, workspace, replace)


def import_folder(
    root: PathLike,
    workspace: PathLike | None = None,
    *,
    replace: bool = False,
    seed: int = 0,
    folds: int | None = None,
    poses: PathLike | None = None,
) -> Imported:
    """Import a folder per class, optionally inside train, val and test folders."""
    folder = _folder(root)
    clips, notes = read_folder(folder)
    manifest, missing = _own_dataset("folder", folder, folder, clips, notes, seed, folds, _poses_file(poses, folder))
    return _store(manifest, missing, workspace, replace)


def import_auto(path: PathLike, workspace: PathLike | None = None, *, replace: bool = False) -> Imported:
    """Import a file as a table, and a folder as Drive&Act if it has any of that dataset's files, else by class."""
    if not user_path(path).exists():
        raise UserError(f"{user_path(path)} does not exist. Give Drive&Act's folder, a CSV or a folder per class.")
    if not user_path(path).is_dir():
        return import_csv(path, workspace, replace=replace)
    tree = _scan(path)
    if tree.annotations or tree.unsplit or tree.recordings:
        return _import_tree(tree, workspace, replace)
    return import_folder(path, workspace, replace=replace)


def _given(path: PathLike) -> Path:
    """A path that can be stored: with `..` in it, it would depend on the folder that the command ran in."""
    full = user_path(path)
    if not is_text(str(full)):
        raise UserError(f"The path {str(full)!a} is not UTF-8 text. Rename it.")
    return Path(os.path.normpath(full.parent.resolve() / full.name)) if ".." in full.parts else full


def _folder(path: PathLike) -> Path:
    folder = _given(path)
    if not folder.is_dir():
        found = "is a file" if folder.exists() else "does not exist"
        raise UserError(f"{folder} {found}; expected the dataset's folder. Check the path, and unpack archives first.")
    return folder


def _scan(root: PathLike) -> driveact.Tree:
    folder = _folder(root)
    tree = driveact.scan(folder)
    if tree.annotations and not tree.recordings and folder.name.endswith("activities_3s"):
        # The videos lie beside the annotations' folder. Only the annotations that the user named are read.
        return driveact.Tree(folder.parent, tree.annotations, tree.unsplit, driveact.scan(folder.parent).recordings)
    return tree


def _poses_file(given: PathLike | None, folder: Path) -> Path | None:
    if given is not None:
        return user_path(given)
    return folder / POSES_FILE if (folder / POSES_FILE).is_file() else None


def _import_tree(tree: driveact.Tree, workspace: PathLike | None, replace: bool) -> Imported:
    clips, left_out, notes = driveact.read_annotations(tree)
    located = locate(tree.root, clips["video"])
    notes += check_splits(clips, located.files, official=True)
    views, tasks = distinct(clips["view"]), distinct(clips["task"])
    cameras = [camera for camera in driveact.CAMERAS if camera.view in views]
    views = [camera.view for camera in cameras]
    poses, pose_notes = driveact.read_camera_poses(tree, views)
    if located.missing:
        absent = distinct(clips["view"].filter(pc.is_in(clips["video"], pa.array(located.missing))))
        advice = f"They belong to {some(absent)}. Import again after unpacking them."
        notes.append(_missing_note(clips, tree.root, located.missing, advice))
    manifest = Manifest(
        table=finished(clips),
        kind="driveact",
        root=tree.root,
        default_task=min(tasks, key=driveact.TASKS.index),
        default_views=tuple([view for view in views if view in driveact.NIR_VIEWS] or views),
        notes=(*notes, *pose_notes),
        left_out=left_out,
        poses=poses,
        view_aliases={camera.folder: camera.view for camera in cameras},
        source=tree.root,
    )
    return _store(manifest, located.missing, workspace, replace)


def _own_dataset(
    kind: Literal["csv", "folder"],
    source: Path,
    root: Path,
    clips: pa.Table,
    notes: list[str],
    seed: int,
    folds: int | None,
    poses_file: Path | None,
) -> tuple[Manifest, list[str]]:
    """The manifest of a user's clips, with parts drawn where needed and checked, and its missing videos."""
    located = locate(root, clips["video"])
    files, partless = located.files, clips["part"].null_count
    notes = [*notes, *repeated_clips(clips, files)]
    if folds is not None and len(distinct(clips["split"])) > 1:
        raise UserError(f"{source} has numbered splits of its own. Leave out --folds, or keep the rows of one split.")
    if folds is not None or partless == len(clips):
        if partless < len(clips):
            notes.append("--folds overrides the parts that were given.")
        clips, said = assign_parts(clips, files, seed, folds)
        files = np.tile(files, folds or 1)
        notes += said
    elif partless:
        raise UserError(
            f"{where(clips, pc.index(clips['part'].is_null(), True).as_py())} has no part, and other files give one. "
            "Put train, val or test in this file's name, or give it a part column."
        )
    notes += check_splits(clips, files, official=False)
    views = distinct(clips["view"])
    poses, said = read_poses(poses_file, views) if poses_file else ({}, [])
    notes += said
    if located.missing:
        advice = "Check the paths, or give --root." if kind == "csv" else "Check the links."
        notes.append(_missing_note(clips, root, located.missing, advice))
    manifest = Manifest(
        finished(clips), kind, root, default_views=tuple(views), notes=tuple(notes), poses=poses, source=source
    )
    return manifest, located.missing


def _missing_note(clips: pa.Table, root: Path, missing: list[str], advice: str) -> str:
    total = pc.count_distinct(clips["video"]).as_py()
    return f"{len(missing):,} of {total:,} videos were not found from {root}: {some(missing, 3)}. {advice}"


def _store(manifest: Manifest, missing: list[str], workspace: PathLike | None, replace: bool) -> Imported:
    notes = [*manifest.notes, *save_manifest(Workspace(workspace), manifest, replace)]
    for note in notes:
        log.info(note)
    task, split = manifest.resolve(None, None)
    clips = manifest.select(task, split)
    parts: dict[str, dict[str, int]] = {view: dict.fromkeys(PARTS, 0) for view in manifest.views}
    for row in clips.group_by(["view", "part"]).aggregate([([], "count_all")]).to_pylist():
        parts[row["view"]][row["part"]] = row["count_all"]
    classes = pc.count_distinct(clips["label"]).as_py()
    return Imported(len(clips), classes, manifest.views, parts, manifest.tasks, manifest.splits(task), missing, notes)
