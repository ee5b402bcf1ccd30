"""Test logits less their mean over each view. That adapts to the test clips, so it is never saved."""

import pyarrow as pa

from tmask_cache.errors import UserError, some
from tmask_cache.runs.outcomes import COLUMNS, texts
from tmask_cache.runs.predictions import vector_column, vectors
from tmask_cache.runs.record import Run
from tmask_cache.runs.scores import part_of

_FEWEST_CLIPS = 3


def centred_predictions(run: Run) -> pa.Table:
    assert run.test
    if few := [view for view, scores in run.test.views.items() if scores.clips < _FEWEST_CLIPS]:
        raise UserError(f"Centring needs at least {_FEWEST_CLIPS} test clips in each view, unlike {some(few)}.")
    saved = part_of(run.predictions(COLUMNS), "test")
    logits, views = vectors(saved, "logits").copy(), texts(saved["view"])
    for view in run.test.views:
        logits[views == view] -= logits[views == view].mean(0)
    return saved.drop_columns("logits").append_column("logits", vector_column(logits))
