"""The cameras of each event joined into one prediction."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.data.selection import label_numbers
from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import codes, distinct
from tmask_cache.runs.metrics import Scores, score
from tmask_cache.runs.outcomes import Outcomes
from tmask_cache.runs.predictions import vector_column, vectors


class Fused(Scores):
    """`clips` counts events."""

    views: list[str]
    joined: int
    """Events that several views filmed. Each of the others is scored by its one view."""
    best_view: str
    """The view with the best balanced accuracy on these same clips, which flatters it."""
    gain: float
    """In balanced accuracy over that view, on that view's clips."""


def fuse(predictions: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """One part's predictions as a row for each event, and each clip's row among those.

    The rows have `event`, `subject`, `label`, `cameras` and `logits`: the mean of the views' logits, each view counting
    once. A clip without an event is an event of its own.
    """
    named, views, labels = (codes(predictions[name]) for name in ("event", "view", "label"))
    named = np.where(named < 0, named.max() + np.cumsum(named < 0), named)
    _, first, event_of = np.unique(named, return_index=True, return_inverse=True)
    if (mixed := labels != labels[first][event_of]).any():
        raise UserError(
            f"The clips of an event have different labels, so they cannot be joined: "
            f"{some(distinct(predictions['event'].filter(mixed)), 3)}. An event is one action on several cameras: "
            "name these apart in the manifest, import it again, and repeat the command that made the run."
        )
    _, in_view, shot_of, clips = np.unique(
        event_of * (views.max() + 1) + views, return_index=True, return_inverse=True, return_counts=True
    )
    cameras, logits = np.bincount(event_of[in_view]), vectors(predictions, "logits")
    if cameras.max() < 2:
        raise UserError(
            f"No event is in two of the scored views ({some(distinct(predictions['view']))}), so there is nothing to "
            "join. The manifest's `event` column must give one name to a moment on several cameras, and those "
            "cameras must be extracted."
        )
    fused = np.zeros((len(first), logits.shape[1]))
    np.add.at(fused, event_of, logits / (clips[shot_of] * cameras[event_of])[:, None])
    events = predictions.select(["event", "subject", "label"]).take(first)
    return events.append_column("cameras", pa.array(cameras)).append_column("logits", vector_column(fused)), event_of


def fused_outcomes(predictions: pa.Table, classes: Sequence[str]) -> tuple[Outcomes, Outcomes]:
    """Each clip with its event's logits, and one such clip for each event."""
    events, event_of = fuse(predictions)
    joined = predictions.drop_columns("logits").append_column("logits", events["logits"].take(event_of))
    clips = Outcomes.of(joined, classes)
    return clips, clips[np.unique(event_of, return_index=True)[1]]


def fused_scores(predictions: pa.Table, classes: Sequence[str]) -> Fused:
    events, event_of = fuse(predictions)
    fused, labels = vectors(events, "logits"), label_numbers(events["label"].to_pylist(), classes)
    logits, views = vectors(predictions, "logits"), distinct(predictions["view"])
    clips = {view: pc.equal(predictions["view"], view).to_numpy() for view in views}
    alone = {view: score(logits[rows], labels[event_of[rows]]).balanced for view, rows in clips.items()}
    best = max(views, key=alone.__getitem__)
    filmed = event_of[clips[best]]
    return Fused(
        **score(fused, labels).model_dump(),
        views=views,
        joined=int((events["cameras"].to_numpy() > 1).sum()),
        best_view=best,
        gain=score(fused[filmed], labels[filmed]).balanced - alone[best],
    )
