"""Drive&Act (Martin et al., ICCV 2019): its cameras, its annotation files and its folder layout."""

import os
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import SCHEMA, EmptyRows, Manifest, distinct
from tmask_cache.manifest.draft import draft
from tmask_cache.manifest.poses import Pose, mean_pose, read_calibration
from tmask_cache.manifest.table_files import read_sheet
from tmask_cache.manifest.videos import is_text, visible
from tmask_cache.settings import PARTS


class Camera(NamedTuple):
    view: str
    folder: str
    suffix: str


CAMERAS = (
    Camera("nir_front_top", "inner_mirror", "ids_1"),
    Camera("nir_right_top", "a_column_co_driver", "ids_2"),
    Camera("nir_back", "ceiling", "ids_3"),
    Camera("nir_face", "steering_wheel", "ids_4"),
    Camera("nir_left_top", "a_column_driver", "ids_5"),
    Camera("kinect_ir", "kinect_ir", "kinect_ir"),
    Camera("kinect_color", "kinect_color", "kinect_color"),
    Camera("kinect_depth", "kinect_depth", "kinect_depth"),
)
NIR_VIEWS = tuple(camera.view for camera in CAMERAS[:6])
# For each level, its tasks and the column that labels each.
LEVELS = {
    "midlevel": {"midlevel": "activity"},
    "tasklevel": {"tasklevel": "activity"},
    "objectlevel": {"objectlevel": "activity", "objectlevel-object": "object", "objectlevel-location": "location"},
}
TASKS = tuple(task for tasks in LEVELS.values() for task in tasks)
_COLUMNS = ("participant_id", "file_id", "annotation_id", "frame_start", "frame_end", "chunk_id")
_BY_SUFFIX = {camera.suffix: camera for camera in CAMERAS}
_ANNOTATIONS = re.compile(rf"({'|'.join(LEVELS)})\.chunks_90(?:\.split_([0-9])\.({'|'.join(PARTS)}))?\.csv")
_RECORDING = re.compile(rf".+\.({'|'.join(_BY_SUFFIX)})\.(mp4|calibration\.json)")
_DEPTH = 5


@dataclass
class Tree:
    """The Drive&Act files below a folder, however its archives were unpacked."""

    root: Path
    annotations: list[tuple[str, int, str, Path]] = field(default_factory=list)
    """Level, split, part and path."""
    unsplit: list[Path] = field(default_factory=list)
    recordings: dict[str, str] = field(default_factory=dict)
    """From `vp1/run.ids_1.mp4` to its path below the root; calibration files too."""


def with_particulars(manifest: Manifest) -> Manifest:
    """Add what is known of the cameras. The papers' training view is also the default in a user's own table."""
    home, official = CAMERAS[0].view, manifest.kind == "driveact"
    return replace(
        manifest,
        default_train_view=home if home in manifest.views else None,
        absent_views=tuple(camera.view for camera in CAMERAS if official and camera.view not in manifest.views),
        separate_downloads=official,
    )


def scan(root: Path) -> Tree:
    tree = Tree(root)
    seen = set()
    # Breadth first, so that of two copies the less nested one is used.
    queue = deque([(root, 0)])
    while queue:
        folder, depth = queue.popleft()
        real = os.path.realpath(folder)
        if real in seen or (depth and not os.access(folder, os.R_OK | os.X_OK)):
            continue
        seen.add(real)
        of_participant = re.fullmatch("vp[0-9]+", folder.name)
        for entry in visible(folder):
            if entry.is_dir():
                if depth < _DEPTH and not of_participant and is_text(entry.name):
                    queue.append((Path(entry), depth + 1))
            elif name := _ANNOTATIONS.fullmatch(entry.name):
                if name[2]:
                    tree.annotations.append((name[1], int(name[2]), name[3], Path(entry)))
                else:
                    tree.unsplit.append(Path(entry))
            elif of_participant and _RECORDING.fullmatch(entry.name):
                tree.recordings.setdefault(f"{folder.name}/{entry.name}", Path(entry).relative_to(root).as_posix())
    return tree


def read_annotations(tree: Tree) -> tuple[pa.Table, tuple[EmptyRows, ...], list[str]]:
    """Every clip of every split file, the rows without frames, and notes."""
    if not tree.annotations:
        found = "Drive&Act videos but no annotations" if tree.recordings else "no Drive&Act annotations"
        found = f"only unsplit Drive&Act annotations ({tree.unsplit[0].name})" if tree.unsplit else found
        raise UserError(
            f"{tree.root} holds {found}; expected files such as "
            "activities_3s/inner_mirror/midlevel.chunks_90.split_0.train.csv. Unpack the dataset's activity "
            "annotations beside the view folders, and give the folder that holds both."
        )
    pieces: dict[tuple[str, int, str, str], pa.Table] = {}
    for level, split, part, path in tree.annotations:
        for task, view, clips in _read_file(tree, level, split, part, path):
            earlier = pieces.setdefault((task, split, view, part), clips)
            if not earlier.select(SCHEMA.names).equals(clips.select(SCHEMA.names)):
                raise UserError(
                    f"{earlier['file'][0].as_py()} and {path} give different clips for the view {view}. "
                    f"Move one of them out of {tree.root}."
                )
    views = [camera.view for camera in CAMERAS]
    kept, left_out = [], []
    for key in sorted(pieces, key=lambda key: (TASKS.index(key[0]), key[1], views.index(key[2]), PARTS.index(key[3]))):
        kept.append(pieces[key].filter(pc.greater(pieces[key]["end_frame"], pieces[key]["start_frame"])))
        if count := len(pieces[key]) - len(kept[-1]):
            left_out.append(EmptyRows(*key, count))
    clips = pa.concat_tables(kept)
    if not len(clips):
        raise UserError(f"No annotation in {tree.root} has frame_end above frame_start. Unpack the annotations again.")
    return clips, tuple(left_out), [*_left_out_notes(left_out), *_absent_notes(tree, set(pieces))]


def _read_file(tree: Tree, level: str, split: int, part: str, path: Path) -> Iterator[tuple[str, str, pa.Table]]:
    names = (*_COLUMNS, *LEVELS[level].values())
    sheet = read_sheet(path, dict.fromkeys(names, ()), names)
    file_ids = pc.replace_substring(sheet.text("file_id", required=True), "\\", "/")
    # The suffix names the camera, so the annotations need no view folder.
    named = pc.extract_regex(file_ids, rf"^(?P<run>vp[0-9]+/[^/]+)\.(?P<suffix>{'|'.join(_BY_SUFFIX)})$")
    sheet.refuse("file_id", named.is_null(), f"vp<N>/<run>.<suffix>, with one of the suffixes {some(_BY_SUFFIX)}")
    encoded = file_ids.dictionary_encode()
    videos = [
        tree.recordings.get(f"{name}.mp4", f"{_BY_SUFFIX[name.rpartition('.')[2]].folder}/{name}.mp4")
        for name in encoded.dictionary.to_pylist()
    ]
    subject, annotation, chunk = (
        sheet.integers(name, required=True).cast(pa.string())
        for name in ("participant_id", "annotation_id", "chunk_id")
    )
    columns = {
        "row": sheet.rows,
        "video": pa.array(videos).take(encoded.indices),
        "subject": subject,
        "event": pc.binary_join_element_wise(named.field("run"), annotation, chunk, "/"),
        "start_frame": sheet.integers("frame_start", required=True),
        "end_frame": sheet.integers("frame_end", required=True),
    }
    for task, column in LEVELS[level].items():
        labels = sheet.text(column, required=column == "activity").fill_null(f"no_{column}")
        for suffix in distinct(named.field("suffix")):
            view = _BY_SUFFIX[suffix].view
            clips = draft(path, label=labels, view=view, task=task, split=split, part=part, **columns)
            yield task, view, clips.filter(pc.equal(named.field("suffix"), suffix))


def _left_out_notes(left_out: list[EmptyRows]) -> Iterator[str]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for entry in left_out:
        if entry.task in LEVELS:
            counts[entry.view][f"{entry.task} split {entry.split}"] += entry.rows
    for view, per_split in counts.items():
        listed = some((f"{count:,} in {name}" for name, count in per_split.items()), 9)
        yield f"Left out zero-length rows of {view}, which hold no frames: {listed}."


def _absent_notes(tree: Tree, present: set[tuple[str, int, str, str]]) -> Iterator[str]:
    absent = [
        f"{view} {task} split {split} {part}"
        for task, split, view in sorted({key[:3] for key in present if key[0] in LEVELS})
        for part in PARTS
        if (task, split, view, part) not in present
    ]
    if absent:
        yield f"There is no annotation file for {some(absent)}."
    filmed = {_camera(name).view for name in tree.recordings if name.endswith(".mp4")}
    if unlabelled := sorted(filmed - {key[2] for key in present}):
        yield f"These views have videos but no annotations, and were not imported: {some(unlabelled)}."


def _camera(recording: str) -> Camera:
    return _BY_SUFFIX[recording.removesuffix(".mp4").removesuffix(".calibration.json").rpartition(".")[2]]


def read_camera_poses(tree: Tree, views: list[str]) -> tuple[dict[str, Pose], list[str]]:
    """Each view's mean pose over its runs. Poses only serve the report, so a bad file is stated, not refused."""
    found, problems = defaultdict(list), []
    for name, path in sorted(tree.recordings.items()):
        if name.endswith(".json") and _camera(name).view in views:
            try:
                pose = read_calibration(tree.root / path)
            except UserError as error:
                problems.append(error)
            else:
                found[_camera(name).view].append(pose)
    notes = [f"Left {len(problems)} calibration file(s) out of the poses. The first: {problems[0]}"] if problems else []
    return {view: mean_pose(found[view]) for view in views if view in found}, notes
