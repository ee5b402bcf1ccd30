import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tmask_cache.data.selection import LeftOut
from tmask_cache.runs.metrics import score
from tmask_cache.runs.predictions import summarise, vector_column


@pytest.mark.filterwarnings("ignore")
@given(st.integers(3, 40), st.integers(1, 200), st.integers(0, 10**6))
def test_metrics_equal_scikit_learns(classes, clips, seed):
    random = np.random.default_rng(seed)
    labels = random.choice(classes, clips, p=random.dirichlet(np.full(classes, 0.5)))
    logits = random.normal(size=(clips, classes)) + np.eye(classes)[labels]
    found = score(logits, labels)
    assert found.balanced == pytest.approx(100 * metrics.balanced_accuracy_score(labels, logits.argmax(1)))
    assert found.top1 == pytest.approx(100 * metrics.accuracy_score(labels, logits.argmax(1)))
    assert found.top5 == pytest.approx(100 * metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(classes)))


def test_equal_logits_earn_no_more_than_guessing():
    found = score(np.zeros((10, 10)), np.arange(10))
    assert (found.top1, found.top5) == (10, 50)


def test_views_weigh_equally_across_views_and_an_untrained_class_is_an_error():
    rows = [("a", "x", 0), ("b", "x", 0), ("c", "x", 0), ("c", "x", 1), ("c", "y", 0), ("c", "new", 0)]
    views, labels, guesses = zip(*rows, strict=True)
    table = pa.table({"view": views, "label": labels, "logits": vector_column(np.eye(2)[list(guesses)])})
    results = summarise(table, ["x", "y"], ["a"], {})
    assert (results.trained_view.top1, results.cross_view.views) == (100, ["b", "c"])
    assert results.cross_view.top1 == (100 + 25) / 2
    assert (results.views["c"].unknown_labels, results.views["c"].top5) == (1, 75)
    assert results.views["c"].balanced == pytest.approx(50 / 3)


def test_views_keep_the_order_in_which_they_were_asked_for_whatever_the_clips_order():
    table = pa.table({"view": list("dbca"), "label": ["x"] * 4, "logits": vector_column(np.eye(4, 2))})
    results = summarise(table, ["x", "y"], ["c"], dict.fromkeys("abcde", LeftOut()))
    assert (list(results.views), results.cross_view.views) == (list("cabd"), list("abd"))
