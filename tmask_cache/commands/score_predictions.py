"""`evaluate --predictions`: another model's logits, scored like a probe's and saved as a run."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow.compute as pc

from tmask_cache.data.clips import training_views
from tmask_cache.data.logits_file import read_logits
from tmask_cache.data.matching import describe, match_rows
from tmask_cache.errors import UserError, some
from tmask_cache.manifest.fingerprint import view_digests
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.predictions import CLIP_COLUMNS, LeftOut, summarise, vector_column
from tmask_cache.runs.record import Run
from tmask_cache.system.files import PathLike, digest, user_path
from tmask_cache.system.progress import log
from tmask_cache.train.planning import folder_word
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
    manifest, name = load_manifest(workspace), name or path.stem
    task, split = manifest.resolve(task, split)
    train_view, views = ([own] if isinstance(own, str) else own for own in (train_view, views))
    train_views = training_views(manifest, task, split, train_view)
    counts = Counter(manifest.select(task, split, train_views, ["train"])["label"].to_pylist())
    classes = sorted(counts)
    found = read_logits(path, classes)
    clips = manifest.select(task, split, manifest.view_names(views) if views else (), ["test"])
    rows = match_rows(found, clips)
    if not (rows >= 0).any():
        raise UserError(
            f"No row of {path} is a test clip of task {task}, split {split}. Its first video is {found.videos[0]!r}, "
            f"and the first test clips are: {some(map(describe, clips.slice(0, 2).to_pylist())) or 'none'}. Name the "
            "clips as the manifest does, or give the model's --task and --split."
        )

    left_out, skipped = {}, []
    for view in manifest.views:
        own = pc.equal(clips["view"], view).to_numpy()
        missing = own & (rows < 0)
        if (own & ~missing).any() or (views and own.any()):
            if missing.any() and not exclude_missing:
                raise UserError(
                    f"{missing.sum():,} of {own.sum():,} test clips of {view} are not in {path}: "
                    f"{some(map(describe, clips.filter(missing).to_pylist()), 3)}. Write a row for each, or leave them "
                    "out with --exclude-missing."
                )
            empty = manifest.left_out_count(task, split, view, "test")
            left_out[view] = LeftOut(missing=int(missing.sum()), zero_length=empty)
        if own.any() and not (own & ~missing).any() and view in manifest.view_names(views):
            skipped.append(view)
    if unused := len(found.videos) - len(np.unique(rows[rows >= 0])):
        log.info(f"{unused:,} rows of {path.name} are not test clips of these views, and are not used.")

    logits = found.embeddings[rows[rows >= 0]]
    predictions = clips.filter(rows >= 0).select(CLIP_COLUMNS).append_column("logits", vector_column(logits))
    results = summarise(predictions, classes, train_views, left_out, skipped)
    settings = {"probe": name, "mask": "none", "task": task, "split": split, "train_view": train_views, "seed": 0}
    content = digest([hashlib.sha256(logits.tobytes()).hexdigest(), np.flatnonzero(rows >= 0).tolist()])
    digests = view_digests(manifest.select(task, split))
    run = Run(
        # The content is in the name, so that a second file under one name supersedes the first and destroys nothing.
        folder=workspace.runs / f"external-{folder_word(name)}-{digest([settings, content])[:12]}",
        kind="external",
        settings=settings,
        classes=classes,
        class_counts=[counts[label] for label in classes],
        manifest={view: digests[view] for view in (*train_views, *results.views)},
        test_data=content,
        test=results,
    )
    run.save(predictions)
    return run
