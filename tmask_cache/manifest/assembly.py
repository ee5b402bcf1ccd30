"""From a user's clips to a manifest: their videos found, their parts drawn where needed, and all of it checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.background import chosen_background, with_background
from tmask_cache.manifest.checks import check_splits, overlapping_labels, repeated_clips
from tmask_cache.manifest.clips import DEFAULT, Draw, Kind, Manifest, distinct
from tmask_cache.manifest.draft import finished, where, with_column
from tmask_cache.manifest.importers.table import Unlabelled, read_poses
from tmask_cache.manifest.importers.ucf101 import source_groups
from tmask_cache.manifest.reimport import share_clips
from tmask_cache.manifest.splitting import assign_parts
from tmask_cache.manifest.video_names import by_name, with_suffixes
from tmask_cache.manifest.videos import Located, locate


@dataclass(frozen=True)
class Dataset:
    """Clips as they were read. The last four fields are those of `Annotations`."""

    kind: Kind
    source: Path | None
    root: Path
    clips: pa.Table
    notes: list[str]
    stated_fps: float | None = None
    name_key: Callable[[str], str] | None = None
    default_task: str | None = None
    official: bool = False
    unlabelled: Sequence[Unlabelled] = ()


@dataclass(frozen=True)
class ImportOptions:
    seed: int | None
    folds: int | None
    poses: Path | None
    video_fps: float | None
    replace: bool
    background: str | None = None

    def __post_init__(self) -> None:
        if self.video_fps is not None and not 0 < self.video_fps <= 100_000:
            raise UserError(f"--video-fps is {self.video_fps}. Give the frames per second, above 0 and up to 100,000.")


def assemble(dataset: Dataset, options: ImportOptions, earlier: Manifest | None) -> tuple[Manifest, list[str]]:
    """The manifest and its missing videos. What the options leave open stays as in an `earlier` one of these clips."""
    notes = list(dataset.notes)
    clips, located, renamed = _find_videos(dataset, notes)
    files = located.files
    notes += repeated_clips(clips, files) or (overlapping_labels(clips, files) if dataset.name_key else [])
    same_source = earlier and earlier.source and dataset.source and earlier.source.resolve() == dataset.source.resolve()
    if earlier and not same_source and not share_clips(earlier.table, clips):
        earlier = None

    draw = _draw(dataset, options, earlier, notes)
    kept = earlier.table if draw and earlier and earlier.draw == draw else None
    if draw:
        if clips["subject"].null_count == len(clips) and (groups := source_groups(clips["video"])):
            clips = with_column(clips, "subject", groups)
            notes.append("The videos are named as UCF101's are, so the group gNN is the subject.")
        clips, said = assign_parts(clips, files, draw, kept)
        files = np.tile(files, draw.folds or 1)
        notes += said
    if background := chosen_background(options.background, None if options.replace else earlier, notes):
        unlabelled = [span._replace(video=renamed.get(span.video, span.video)) for span in dataset.unlabelled]
        clips, files, said = with_background(clips, files, background, draw is not None, unlabelled)
        notes += said
    try:
        notes += check_splits(clips, files, dataset.official and not draw)
    except UserError as error:
        if draw and kept is not None:
            raise UserError(
                f"{error} The earlier import's parts were kept; --seed {draw.seed + 1} draws new ones."
            ) from None
        raise

    views, tasks = distinct(clips["view"]), distinct(clips["task"])
    poses, said = read_poses(options.poses, views) if options.poses else ({}, [])
    notes += said
    if located.missing:
        advice = "Check the links." if dataset.kind == "folder" else "Check the paths, or give --root."
        notes.append(missing_note(clips, dataset.root, located.missing, advice))
    default_task = next(task for task in (dataset.default_task, DEFAULT, tasks[0]) if task in tasks) or DEFAULT
    if len(tasks) > 1:
        notes.append(f"The tasks are {some(tasks)}. Without --task, {default_task} is meant.")
    manifest = Manifest(finished(clips), dataset.kind, dataset.root, default_task, tuple(views), tuple(notes))
    earlier_fps = earlier.video_fps if earlier and not options.replace else None
    video_fps = options.video_fps or dataset.stated_fps or earlier_fps
    manifest = replace(manifest, poses=poses, source=dataset.source, video_fps=video_fps)
    return replace(manifest, draw=draw, background=background), located.missing


def missing_note(clips: pa.Table, root: Path, missing: list[str], advice: str) -> str:
    total = pc.count_distinct(clips["video"]).as_py()
    return f"{len(missing):,} of {total:,} videos were not found from {root}: {some(missing, 3)}. {advice}"


def _find_videos(dataset: Dataset, notes: list[str]) -> tuple[pa.Table, Located, dict[str, str]]:
    """The clips under their files' names, where those are, and the names that changed."""
    clips, root = dataset.clips, dataset.root
    located = locate(root, clips["video"])
    found = with_suffixes(root, located.missing)
    if dataset.name_key and (missing := [video for video in located.missing if video not in found]):
        present = {*distinct(clips["video"]), *found.values()}.difference(missing)
        found |= by_name(root, missing, present, dataset.name_key)
    if not found:
        return clips, located, found
    written, file = next(iter(found.items()))
    notes.append(f"Found {len(found):,} videos by their names, such as {file} for {written}.")
    renamed = pa.array(found.values()).take(pc.index_in(clips["video"], pa.array(found.keys())))
    clips = with_column(clips, "video", pc.coalesce(renamed, clips["video"]))
    return clips, locate(root, clips["video"]), found


def _draw(dataset: Dataset, options: ImportOptions, earlier: Manifest | None, notes: list[str]) -> Draw | None:
    """None where the given parts stand."""
    clips, folds = dataset.clips, options.folds
    partless = clips["part"].null_count
    if folds is not None and len(distinct(clips["split"])) > 1:
        raise UserError(
            f"{dataset.source or 'The table'} has numbered splits of its own. Leave out --folds, or keep the rows of "
            "one split."
        )
    if folds is None and partless < len(clips):
        if partless:
            raise UserError(
                f"{where(clips, pc.index(clips['part'].is_null(), True).as_py())} has no part, and other files give "
                "one. Put train, val or test in this file's name, or give it a part column."
            )
        return None
    if partless < len(clips):
        notes.append("--folds overrides the parts that were given.")
    before = (earlier and earlier.draw) or Draw(0, None)
    if folds is None and before.folds and not options.replace:
        folds = before.folds
        notes.append(f"The earlier import had --folds {folds}, which is kept. For a single split, add --replace.")
    if options.seed is None:
        return before if folds == before.folds else Draw(0, folds)
    return Draw(options.seed, folds)
