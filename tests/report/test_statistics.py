import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from tmask_cache.report.intervals import Gains, Interval
from tmask_cache.report.render.tsne import tsne
from tmask_cache.report.sections.embeddings import silhouette
from tmask_cache.tmask.threshold import kl_divergence


def plain(gains, subjects, groups=None):
    same = np.zeros(len(gains))
    return Gains(np.asarray(gains, float), np.asarray(subjects), same if groups is None else np.asarray(groups), same)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@given(st.integers(0, 2**32 - 1))
def test_a_difference_equals_that_of_scikit_learns_scores_averaged_over_views(seed):
    random = np.random.default_rng(seed)
    labels, first, second, views, subjects = random.integers(0, [[6], [6], [6], [3], [4]], (5, 40))
    gains = (second == labels) * 1.0 - (first == labels)
    for metric, classes in ((balanced_accuracy_score, labels), (accuracy_score, 0 * labels)):
        each = [
            metric(labels[views == v], second[views == v]) - metric(labels[views == v], first[views == v])
            for v in set(views)
        ]
        assert Gains(gains, subjects, views, classes).difference() == pytest.approx(100 * np.mean(each))


def test_the_interval_of_equal_subjects_is_students_interval_of_their_means():
    means = stats.norm.ppf((np.arange(12) + 0.5) / 12, 0.05, 0.1)
    interval = plain(means.repeat(5), np.arange(12).repeat(5)).interval()
    low, high = stats.ttest_1samp(100 * means, 0).confidence_interval()
    assert (interval.low, interval.high) == pytest.approx((low, high), abs=0.6)


def test_more_clips_or_views_of_the_same_subjects_do_not_narrow_the_interval():
    means, subjects = np.linspace(-0.4, 0.5, 9), np.arange(9)
    one = plain(means, subjects).interval()
    many = plain(np.tile(means, 60), np.tile(subjects, 60), np.arange(6).repeat(90)).interval()
    assert (many.low, many.high) == pytest.approx((one.low, one.high))
    assert many.verdict("T-Mask") == "within noise"


def test_views_are_resampled_jointly_so_opposite_gains_cancel():
    means = np.linspace(-1, 1, 8)
    interval = plain([*means, *-means], np.tile(np.arange(8), 2), np.arange(2).repeat(8)).interval()
    assert (interval.low, interval.high) == pytest.approx((0, 0))
    assert interval.verdict("T-Mask") == "within noise"


def test_about_one_in_twenty_intervals_misses_a_true_difference_of_zero():
    random, subjects = np.random.default_rng(0), np.arange(9).repeat(4)
    gains = random.normal(size=(400, 9)).repeat(4, axis=1) + random.normal(size=(400, 36))
    missed = np.mean([plain(one, subjects).interval().verdict("T-Mask") != "within noise" for one in gains])
    # Student's test is exact here, so what it misses of the same draws takes their luck out of the comparison.
    exact = np.mean(stats.ttest_1samp(gains.reshape(-1, 9, 4).mean(2), 0, axis=1).pvalue < 0.05)
    assert missed == pytest.approx(exact, abs=0.015)


def test_seven_subjects_get_their_own_differences_and_no_interval():
    gains = plain([1, 0, *[-1] * 6], [0, 0, *range(1, 7)])
    assert gains.interval() is None
    assert gains.by_subject() == {0: 50, **dict.fromkeys(range(1, 7), -100)}


def test_a_verdict_needs_the_whole_interval_on_one_side_of_zero():
    verdicts = [Interval(*ends).verdict("T-Mask") for ends in ((0.1, 2), (-2, -0.1), (-1, 1), (0, 1))]
    assert verdicts == ["T-Mask better", "T-Mask worse", "within noise", "within noise"]


def test_silhouette_of_two_pairs_on_a_line():
    points = np.array([[0.0], [1], [4], [5]])
    assert silhouette(points, np.array(list("aabb"))) == pytest.approx((3.5 / 4.5 + 2.5 / 3.5) / 2)
    assert silhouette(points, np.array(list("aaaa"))) is None
    assert silhouette(points, np.array(list("abcd"))) is None


def test_tsne_keeps_clusters_apart_and_survives_equal_embeddings():
    groups = np.arange(30) % 2
    points = np.random.default_rng(0).normal(size=(30, 64)) + 20 * groups[:, None]
    assert silhouette(tsne(points), groups) > 0.5
    assert np.isfinite(tsne(np.ones((6, 4)))).all()


def test_kl_divergence_of_two_coins():
    assert kl_divergence([50, 50], [10, 30]) == pytest.approx(0.5 * math.log(2) + 0.5 * math.log(2 / 3))
    assert kl_divergence([30, 60], [1, 2]) == pytest.approx(0)
