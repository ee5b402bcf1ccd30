"""A model's output for each clip, and the per-view results that follow from it."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from tmask_cache.runs.metrics import METRICS, Scores, label_numbers, score
from tmask_cache.runs.stored import Value

CLIP_COLUMNS = ("video", "start_frame", "end_frame", "view", "subject", "event", "part", "label")
"""Of a predictions table. `logits` follows; a probe adds `short`, `masked_share` and `embedding`."""


class LeftOut(Value):
    """Clips of one view and part that were not used as annotated."""

    missing: int = 0
    too_short: int = 0
    zero_length: int = 0
    trimmed: int = 0

    def summary(self) -> str:
        words = {
            "missing": "left out as not in the cache",
            "too_short": "left out as too short",
            "zero_length": "left out as empty",
            "trimmed": "trimmed at the video's end",
        }
        return ", ".join(f"{count:,} {words[name]}" for name, count in self.model_dump().items() if count)


class ViewScores(Scores):
    masked_fraction: float | None = None
    left_out: LeftOut = LeftOut()
    unknown_labels: int = 0
    """Clips of a class that the training views lack. They count as errors."""


class MeanScores(Scores):
    views: list[str]


class Results(Value):
    trained_view: MeanScores | None
    """Over the clips of all training views together."""
    cross_view: MeanScores | None
    """The mean of the unseen views' scores."""
    views: dict[str, ViewScores]
    skipped_views: list[str] = []
    """Views of which nothing was extracted."""


def vector_column(rows: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(rows.astype(np.float32).ravel()), rows.shape[1])


def vectors(predictions: pa.Table, column: str) -> np.ndarray:
    """`logits` or `embedding` as [clips, width]."""
    values = predictions[column].combine_chunks()
    return values.flatten().to_numpy().reshape(len(values), values.type.list_size)


def summarise(
    predictions: pa.Table,
    classes: Sequence[str],
    train_views: Sequence[str],
    left_out: Mapping[str, LeftOut],
    skipped_views: Sequence[str] = (),
) -> Results:
    """Score the predictions of one part."""
    logits, labels = vectors(predictions, "logits"), label_numbers(predictions["label"].to_pylist(), classes)
    view_of = np.array(predictions["view"].to_pylist(), dtype=object)
    shares = predictions["masked_share"].to_numpy() if "masked_share" in predictions.column_names else None
    views = {}
    for view in sorted(dict.fromkeys(view_of), key=lambda name: name not in train_views):
        own = view_of == view
        views[view] = ViewScores(
            **score(logits[own], labels[own]).model_dump(),
            masked_fraction=None if shares is None else float(shares[own].mean()),
            left_out=left_out.get(view, LeftOut()),
            unknown_labels=int((labels[own] >= len(classes)).sum()),
        )
    seen, unseen = [view for view in views if view in train_views], [view for view in views if view not in train_views]
    trained_view = cross_view = None
    if seen:
        own = np.isin(view_of, seen)
        trained_view = MeanScores(**score(logits[own], labels[own]).model_dump(), views=seen)
    if unseen:
        means = {metric: float(np.mean([getattr(views[view], metric) for view in unseen])) for metric in METRICS}
        cross_view = MeanScores(**means, clips=sum(views[view].clips for view in unseen), views=unseen)
    return Results(trained_view=trained_view, cross_view=cross_view, views=views, skipped_views=list(skipped_views))
