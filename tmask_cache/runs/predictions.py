"""A model's output for each clip, and the per-view results that follow from it."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from tmask_cache.data.selection import LeftOut, label_numbers
from tmask_cache.runs.metrics import METRICS, Scores, score
from tmask_cache.system.records import Value, brief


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

    def __repr__(self) -> str:
        means = {"trained_view": self.trained_view, "cross_view": self.cross_view}
        return brief(
            self,
            [
                *((f"{name}.balanced", mean and mean.balanced) for name, mean in means.items()),
                ("views", list(self.views)),
            ],
        )

    __str__ = __repr__

    @property
    def left_out(self) -> dict[str, LeftOut]:
        return {view: scores.left_out for view, scores in self.views.items()}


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
    """Score the predictions of one part. The training views come first, and else all keep the order of `left_out`."""
    logits, labels = vectors(predictions, "logits"), label_numbers(predictions["label"].to_pylist(), classes)
    view_of = np.array(predictions["view"].to_pylist(), dtype=object)
    shares = predictions["masked_share"].to_numpy() if "masked_share" in predictions.column_names else None
    views, scored = {}, dict.fromkeys(view_of)
    in_order = (view for view in {**left_out, **scored} if view in scored)
    for view in sorted(in_order, key=lambda name: name not in train_views):
        chosen = view_of == view
        views[view] = ViewScores(
            **score(logits[chosen], labels[chosen]).model_dump(),
            masked_fraction=None if shares is None else float(shares[chosen].mean()),
            left_out=left_out.get(view, LeftOut()),
            unknown_labels=int((labels[chosen] >= len(classes)).sum()),
        )
    seen, unseen = [view for view in views if view in train_views], [view for view in views if view not in train_views]
    trained_view = cross_view = None
    if seen:
        chosen = np.isin(view_of, seen)
        trained_view = MeanScores(**score(logits[chosen], labels[chosen]).model_dump(), views=seen)
    if unseen:
        means = {metric: float(np.mean([getattr(views[view], metric) for view in unseen])) for metric in METRICS}
        cross_view = MeanScores(**means, clips=sum(views[view].clips for view in unseen), views=unseen)
    return Results(trained_view=trained_view, cross_view=cross_view, views=views, skipped_views=list(skipped_views))
