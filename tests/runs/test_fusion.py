import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, recall_score

from tmask_cache.errors import UserError
from tmask_cache.runs.fusion import fused_scores
from tmask_cache.runs.predictions import vector_column


def predictions(*rows):
    events, views, labels, logits = zip(*rows, strict=True)
    columns = {"event": pa.array(events, pa.string()), "view": views, "label": labels, "subject": ["s"] * len(rows)}
    return pa.table(columns | {"logits": vector_column(np.array(logits))})


def test_a_worked_example():
    fused = fused_scores(
        predictions(
            ("e1", "left", "a", [0, 1]),  # Outvoted by a surer camera.
            ("e1", "right", "a", [3, 0]),
            ("e2", "left", "b", [0, 3]),  # Two clips of one camera count as one.
            ("e2", "right", "b", [2, 0]),
            ("e2", "right", "b", [2, 0]),
            (None, "left", "a", [0, 1]),  # Without an event, each stands alone.
            (None, "right", "a", [5, 0]),
        ),
        ["a", "b"],
    )
    assert (fused.clips, fused.joined, fused.top1) == (4, 2, 75)
    assert fused.balanced == pytest.approx(100 * (2 / 3 + 1) / 2)
    assert (fused.best_view, fused.gain) == ("left", 25)


@given(st.integers(0, 2**32 - 1))
def test_scores_are_those_of_pandas_and_scikit_learn_in_any_order(seed):
    random, classes = np.random.default_rng(seed), list("abc")
    labels = random.choice([*classes, "untrained"], 12)
    rows = [
        (f"e{event}", view, labels[event], random.normal(size=3))
        for event in range(12)
        for view in "xyz"
        for _ in range(random.integers(event == 0, 3))
    ]
    frame = pd.DataFrame([[*row[:3], *row[3]] for row in rows], columns=["event", "view", "label", *classes])
    means = frame.groupby(["event", "label", "view"]).mean().groupby(["event", "label"]).mean()
    true, guessed = means.index.get_level_values("label"), means.idxmax(axis=1)
    fused = fused_scores(predictions(*(rows[n] for n in random.permutation(len(rows)))), classes)
    assert fused.top1 == pytest.approx(100 * accuracy_score(true, guessed))
    assert fused.balanced == pytest.approx(100 * recall_score(true, guessed, labels=true.unique(), average="macro"))


@pytest.mark.parametrize(
    ("events", "labels", "cause"),
    [((None, None), "aa", "nothing to join"), ("12", "aa", "nothing to join"), ("11", "ab", "different labels.*: 1")],
)
def test_events_that_cannot_be_joined_are_refused(events, labels, cause):
    with pytest.raises(UserError, match=cause):
        fused_scores(predictions(*zip(events, "xy", labels, [[0, 1]] * 2, strict=True)), ["a", "b"])
