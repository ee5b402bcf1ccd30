"""`evaluate --predictions`: another model's logits, scored like a probe's and saved as a run."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tmask_cache.data.file_clips import FileClips
from tmask_cache.data.logits_file import read_logits
from tmask_cache.data.selection import CLIP_COLUMNS, Selection
from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import distinct
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.predictions import vector_column
from tmask_cache.runs.record import Run
from tmask_cache.runs.scores import Tested, record_scores
from tmask_cache.system.files import PathLike, digest, user_path
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace


def score_predictions(
    file: PathLike,
    workspace: PathLike | None = None,
    *,
    name: str | None = None,
    task: str | None = None,
    split: int | None = None,
    train_view: Sequence[str] = (),
    views: Sequence[str] = (),
    exclude_missing: bool = False,
) -> Run:
    """Score the test clips in `file`. Labels come from the manifest; neither videos nor a cache are needed."""
    path, workspace = user_path(file), Workspace(workspace)
    selection = Selection(load_manifest(workspace), task, split, train_view)
    counts = Counter(selection.clips(selection.train_views, ["train"])["label"].to_pylist())
    classes = sorted(counts)
    clips = selection.clips(selection.scored_views(views) if views else (), ["test"])
    joined = FileClips(selection, read_logits(path, classes), clips)
    if not joined.test_views:
        raise UserError(
            f"No row of {path} is a test clip of task {selection.task}, split {selection.split}. Its first video is "
            f"{joined.file.videos[0]!r}, and the first test clips are: "
            f"{joined.named(np.arange(len(clips))[:2]) or 'none'}. "
            "Name the clips as the manifest does, or give the model's --task and --split."
        )
    # A view that was asked for by name is not skipped quietly.
    scored, left_out = joined.part("test", distinct(clips["view"]) if views else joined.test_views, exclude_missing)
    if unused := joined.unused_rows(scored):
        log.info(f"{unused:,} rows of {path.name} are not test clips of these views, and are not used.")

    logits = joined.file.embeddings[joined.rows[scored]]
    identity = RunIdentity.of_other_model(name or path.stem, selection)
    content = digest([hashlib.sha256(logits.tobytes()).hexdigest(), scored.tolist()])
    run = Run(
        folder=workspace.runs / identity.external_name(content),
        kind="external",
        settings=identity.recorded(),
        classes=classes,
        class_counts=[counts[label] for label in classes],
        manifest={},
    )
    tested = Tested(content, selection.annotations(joined.test_views), left_out, joined.skipped_views)
    return record_scores(
        run, tested, clips.take(scored).select(CLIP_COLUMNS).append_column("logits", vector_column(logits))
    )
