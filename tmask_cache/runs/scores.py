"""The one scorer: from a model's logits for each clip to a run's saved results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.data.selection import LeftOut, label_numbers
from tmask_cache.runs.metrics import cross_entropy, score
from tmask_cache.runs.predictions import Results, summarise, vectors
from tmask_cache.runs.record import SCORE_FILES, Run, now


@dataclass(frozen=True)
class Tested:
    """Which test clips a run is scored on."""

    digest: str | None
    annotations: Mapping[str, str]
    """A digest for each view that was trained on or is scored."""
    left_out: Mapping[str, LeftOut]
    skipped_views: Sequence[str]

    @classmethod
    def like(cls, run: Run) -> "Tested":
        return cls(
            run.test_data, run.manifest, *((run.test.left_out, run.test.skipped_views) if run.test else ({}, []))
        )

    def results(self, run: Run, predictions: pa.Table) -> Results:
        return summarise(predictions, run.classes, run.identity.train_view, self.left_out, self.skipped_views)


def part_of(predictions: pa.Table, part: str) -> pa.Table:
    return predictions.filter(pc.equal(predictions["part"], part))


def record_scores(
    run: Run, tested: Tested, predictions: pa.Table | None, masked: Mapping[str, np.ndarray] | None = None
) -> Run:
    """Save a run with its results. `predictions` has its validation and test clips, and `masked` is by view."""
    # An earlier scoring's file may not be written again, and the run must then no longer need it.
    kept = {name: checksum for name, checksum in run.checksums.items() if name not in SCORE_FILES}
    update = {"test_data": tested.digest, "manifest": dict(tested.annotations), "finished": now(), "checksums": kept}
    scores: dict[str, object] = {"validation": None, "validation_loss": None, "test": None}
    frequency = None
    if predictions and not np.isfinite(vectors(predictions, "logits")).all():
        scores["status"], predictions = "diverged", None
    if predictions and (val := part_of(predictions, "val")):
        outcome = vectors(val, "logits"), label_numbers(val["label"].to_pylist(), run.classes)
        scores |= {"validation": score(*outcome), "validation_loss": cross_entropy(*outcome)}
    if predictions and (test := part_of(predictions, "test")):
        scores["test"] = results = tested.results(run, test)
        frequency = np.stack([masked[view] for view in results.views]) if masked else None
    return run.model_copy(update={**update, **scores}).save(predictions or None, frequency)
