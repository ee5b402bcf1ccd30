"""Scores after each camera's own mean has been taken out. This adapts to the test clips, so it is never saved."""

import numpy as np
import pyarrow.compute as pc

from tmask_cache.commands.train_probe import unchanged_manifest
from tmask_cache.errors import UserError, some
from tmask_cache.runs.predictions import Results, summarise, vector_column, vectors
from tmask_cache.runs.record import load_run, run_workspace
from tmask_cache.system.files import PathLike

_FEWEST_CLIPS = 3


def centred_results(run: PathLike, workspace: PathLike | None = None) -> Results:
    """Score a run's saved test logits less their mean over each view's test clips, whose labels are not used.

    Where the last layer is linear, this is that layer, without its bias, on clip embeddings centred per camera.
    """
    found = load_run(run, workspace)
    if found.test is None:
        raise UserError(f"The run {found.name} has no test scores to centre. Run `tmask-cache evaluate` on it first.")
    unchanged_manifest(found, run_workspace(found, workspace))
    if few := [view for view, own in found.test.views.items() if own.clips < _FEWEST_CLIPS]:
        raise UserError(f"Centring needs at least {_FEWEST_CLIPS} test clips in each view, unlike {some(few)}.")
    saved = found.predictions().filter(pc.field("part") == "test")
    logits, views = vectors(saved, "logits").copy(), np.array(saved["view"].to_pylist(), dtype=object)
    for view in found.test.views:
        logits[views == view] -= logits[views == view].mean(0)
    return summarise(
        saved.drop_columns("logits").append_column("logits", vector_column(logits)),
        found.classes,
        found.settings["train_view"],
        {view: own.left_out for view, own in found.test.views.items()},
        found.test.skipped_views,
    )
