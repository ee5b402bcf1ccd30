"""Bring a dataset into a workspace."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.assembly import Dataset, ImportOptions, assemble, missing_note
from tmask_cache.manifest.background import chosen_background, with_background
from tmask_cache.manifest.checks import check_splits, lacking_classes_note
from tmask_cache.manifest.clips import Manifest, distinct
from tmask_cache.manifest.columns import Columns, column_pairs
from tmask_cache.manifest.draft import finished
from tmask_cache.manifest.importers import driveact
from tmask_cache.manifest.importers.folder import POSES_FILE, read_folder
from tmask_cache.manifest.importers.formats import dataset_files, part_files, read_files, video_annotations
from tmask_cache.manifest.importers.in_memory import read_in_memory
from tmask_cache.manifest.reimport import in_earlier_order
from tmask_cache.manifest.sources import SourceFile
from tmask_cache.manifest.store import earlier_manifest, save_manifest
from tmask_cache.manifest.videos import is_text, locate, visible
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


def import_driveact(
    root: PathLike, workspace: PathLike | None = None, *, replace: bool = False, background: str | None = None
) -> Imported:
    """Import every view, level and split of Drive&Act that is below `root`. The annotations alone are enough."""
    return _import_tree(_scan(root), workspace, replace, background)


def import_csv(
    file: PathLike | Sequence[PathLike],
    workspace: PathLike | None = None,
    *,
    replace: bool = False,
    seed: int | None = None,
    folds: int | None = None,
    root: PathLike | None = None,
    poses: PathLike | None = None,
    columns: Columns | None = None,
    video_fps: float | None = None,
    background: str | None = None,
) -> Imported:
    """Import a table, a list or a known tool's annotations; or several, or a folder of them.

    Video paths are relative to `root`, by default the folder of the first file. `columns` maps our names to the
    file's headers, as in `{"end_seconds": "Stop (s)", "ignore": ["Length"]}`. `background` names a class to make
    from the gaps between spans.
    """
    given = [_given(path) for path in ([file] if isinstance(file, str | os.PathLike) else file)]
    if not given:
        raise UserError("No file was given. Name a CSV with the columns video and label.")
    source, columns = given[0], columns or {}
    whole_folder = len(given) == 1 and source.is_dir()
    files, home = (part_files(source), source) if whole_folder else (given, source.parent)
    options = ImportOptions(seed, folds, _poses_file(poses, home), video_fps, replace, background)
    common = Path(os.path.commonpath([path.parent for path in files]))
    dataset = read_files(source, files, home if root is None else _folder(root), columns, video_fps)
    if root is None and dataset.name_key and not whole_folder and common != home:
        # These videos are looked for by name, and may lie beside any of the files.
        dataset = read_files(source, files, common, columns, video_fps)
    command: list[str | Path] = ["csv", *given, *(() if root is None else ("--root", dataset.root))]
    command += [word for name, header in column_pairs(columns) for word in ("--column", f"{name}={header}")]
    return _import(dataset, options, workspace, files, command)


def import_folder(
    root: PathLike,
    workspace: PathLike | None = None,
    *,
    replace: bool = False,
    seed: int | None = None,
    folds: int | None = None,
    poses: PathLike | None = None,
    video_fps: float | None = None,
) -> Imported:
    """Import a folder per class, optionally inside train, val and test folders."""
    folder = _folder(root)
    options = ImportOptions(seed, folds, _poses_file(poses, folder), video_fps, replace)
    return _import(Dataset("folder", folder, folder, *read_folder(folder)), options, workspace, [], ["folder", folder])


def import_auto(
    path: PathLike,
    workspace: PathLike | None = None,
    *,
    replace: bool = False,
    seed: int | None = None,
    folds: int | None = None,
    root: PathLike | None = None,
    columns: Columns | None = None,
    video_fps: float | None = None,
    background: str | None = None,
) -> Imported:
    """Import a file as `import_csv` does, and a folder by a known dataset's files if it has any, else by class."""
    if not user_path(path).exists():
        raise UserError(f"{user_path(path)} does not exist. Give Drive&Act's folder, a CSV or a folder per class.")
    options: dict[str, Any] = {"replace": replace, "seed": seed, "folds": folds, "video_fps": video_fps}
    if user_path(path).is_dir():
        tree = _scan(path)
        if tree.annotations or tree.unsplit or tree.recordings:
            if root or columns or (seed, folds, video_fps) != (None, None, None):
                raise UserError(
                    f"{tree.root} is Drive&Act, which takes only --background and --replace. Leave out the rest."
                )
            return _import_tree(tree, workspace, replace, background)
        # Beside folders of classes, such files are more likely subtitles or notes.
        flat = not any(entry.is_dir() for entry in visible(tree.root)) and video_annotations(tree.root)
        if not (root or columns or flat or dataset_files(tree.root)):
            if background is not None:
                raise UserError(f"{tree.root} has a folder per class, so no spans with gaps. Leave out --background.")
            return import_folder(path, workspace, **options)
    return import_csv(path, workspace, root=root, columns=columns, background=background, **options)


def store_manifest(
    table: Any,
    workspace: PathLike | None = None,
    *,
    root: PathLike = ".",
    replace: bool = False,
    seed: int | None = None,
    folds: int | None = None,
    poses: PathLike | None = None,
    columns: Columns | None = None,
    video_fps: float | None = None,
    background: str | None = None,
) -> Imported:
    """Import clips from an Arrow table, a DataFrame, a dict of columns or a list of dicts, as if from a CSV.

    Video paths are relative to `root`. Errors count the rows from 0.
    """
    options = ImportOptions(seed, folds, None if poses is None else _given(poses), video_fps, replace, background)
    return _import(read_in_memory(table, _folder(root), columns or {}), options, workspace, [], [])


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
        return _given(given)
    return folder / POSES_FILE if (folder / POSES_FILE).is_file() else None


def _import_tree(tree: driveact.Tree, workspace: PathLike | None, replace: bool, background: str | None) -> Imported:
    clips, left_out, notes = driveact.read_annotations(tree)
    located = locate(tree.root, clips["video"])
    files, earlier = located.files, earlier_manifest(Workspace(workspace))
    if background := chosen_background(background, None if replace else earlier, notes):
        clips, files, said = with_background(clips, files, background, drawn=False)
        notes += said
    notes += check_splits(clips, files, official=True)
    views, tasks = distinct(clips["view"]), distinct(clips["task"])
    cameras = [camera for camera in driveact.CAMERAS if camera.view in views]
    views = [camera.view for camera in cameras]
    poses, pose_notes = driveact.read_camera_poses(tree, views)
    if located.missing:
        absent = distinct(clips["view"].filter(pc.is_in(clips["video"], pa.array(located.missing))))
        advice = f"They belong to {some(absent)}. Import again after unpacking them."
        notes.append(missing_note(clips, tree.root, located.missing, advice))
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
        background=background,
    )
    manifest = _made_from(manifest, [path for *_, path in tree.annotations], ["driveact", tree.root])
    return _store(manifest, located.missing, workspace, replace, earlier)


def _import(
    dataset: Dataset, options: ImportOptions, workspace: PathLike | None, files: list[Path], command: list[str | Path]
) -> Imported:
    earlier = earlier_manifest(Workspace(workspace))
    manifest, missing = assemble(dataset, options, earlier)
    if command:
        used = {
            "--seed": options.seed,
            "--folds": manifest.draw and manifest.draw.folds,
            "--video-fps": options.video_fps,
        }
        command += [word for option, value in used.items() if value is not None for word in (option, str(value))]
        if options.poses:
            files, command = [*files, options.poses], [*command, "--poses", options.poses]
    return _store(_made_from(manifest, files, command), missing, workspace, options.replace, earlier)


def _made_from(manifest: Manifest, files: Sequence[Path], command: Sequence[str | Path]) -> Manifest:
    command = [*command, "--background", manifest.background] if command and manifest.background else command
    return dataclasses.replace(manifest, source_files=tuple(map(SourceFile.of, files)), command=tuple(command))


def _store(
    manifest: Manifest, missing: list[str], workspace: PathLike | None, replace: bool, earlier: Manifest | None
) -> Imported:
    if earlier:
        manifest = dataclasses.replace(manifest, table=in_earlier_order(manifest.table, earlier.table))
    lacking = filter(None, (lacking_classes_note(manifest, task) for task in manifest.tasks))
    notes = [*manifest.notes, *lacking, *save_manifest(Workspace(workspace), manifest, replace)]
    for note in notes:
        log.info(note)
    task, split = manifest.resolve(None, None)
    clips = manifest.select(task, split)
    parts: dict[str, dict[str, int]] = {view: dict.fromkeys(PARTS, 0) for view in manifest.views}
    for row in clips.group_by(["view", "part"]).aggregate([([], "count_all")]).to_pylist():
        parts[row["view"]][row["part"]] = row["count_all"]
    classes = pc.count_distinct(clips["label"]).as_py()
    return Imported(len(clips), classes, manifest.views, parts, manifest.tasks, manifest.splits(task), missing, notes)
