"""Intervals over people, against scipy and scikit-learn, and by how often they hold the truth."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from tmask_cache.runs.intervals import Sample
from tmask_cache.runs.outcomes import Outcomes, on_shared_clips
from tmask_cache.runs.pooling import Difference, Pool, caution
from tmask_cache.runs.predictions import vector_column


def plain(values, units, groups=None):
    same = np.zeros(len(values), int)
    return Sample(np.asarray(values, float), np.asarray(units), same if groups is None else np.asarray(groups), same)


def outcomes(right, **columns):
    count = len(right)
    usual = {"video": [f"{n}.mp4" for n in range(count)], "start_frame": [0] * count, "end_frame": [9] * count}
    usual |= {"view": ["front"] * count, "label": ["a"] * count}
    usual |= dict.fromkeys(("subject", "event"), pa.nulls(count, pa.string()))
    logits = vector_column(np.eye(2)[1 - np.asarray(right, int)])
    return Outcomes.of(pa.table(usual | columns | {"logits": logits}), ["a", "b"])


@pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:A single label")
@settings(max_examples=20)
@given(st.integers(0, 2**32 - 1))
def test_the_score_with_all_and_without_each_person_is_scikit_learns_averaged_over_views(seed):
    labels, predicted, views, people = np.random.default_rng(seed).integers(0, [[5], [5], [2], [3]], (4, 20))
    for metric, classes in ((balanced_accuracy_score, labels), (accuracy_score, 0 * labels)):
        kept = [people != person for person in (-1, *np.unique(people))]
        each = [[k & (views == view) for view in set(views[k])] for k in kept]
        expected = [np.mean([metric(labels[clips], predicted[clips]) for clips in of_views]) for of_views in each]
        sample = Sample(1.0 * (labels == predicted), 2 * people, views, classes)
        assert [sample.score, *sample.without_each] == pytest.approx(expected)


@pytest.mark.parametrize("people", [2, 5, 20])
def test_a_difference_between_people_with_equally_many_clips_has_the_paired_t_interval(people):
    first, second = np.random.default_rng(0).uniform(0.4, 0.5, (2, people))
    found = plain((first - second).repeat(5), np.arange(people).repeat(5)).difference_interval()
    assert found == pytest.approx(tuple(stats.ttest_rel(first, second).confidence_interval()))


@pytest.mark.parametrize("right", [0, 300, 1990, 2000])
def test_the_accuracy_of_many_independent_clips_has_clopper_and_pearsons_interval(right):
    found = plain(np.arange(2000) < right, np.arange(2000)).share_interval()
    assert found == pytest.approx(tuple(stats.binomtest(right, 2000).proportion_ci()), abs=2e-5)


@pytest.mark.parametrize("people", [5, 7, 20])
@pytest.mark.parametrize(("ease", "lacking"), [(0.7, 0), (2.6, 0), (0.7, 0.4), (2.6, 0.4)])
def test_nineteen_of_twenty_intervals_hold_the_true_balanced_accuracy_and_difference(people, ease, lacking):
    """People differ in all classes and in each, classes are uneven, and a person may lack some."""
    random, classes = np.random.default_rng(0), 8
    eases, normal = ease + np.linspace(-1, 1, classes), stats.norm.ppf((np.arange(999) + 0.5) / 999)[:, None]
    first, second = (special.expit(eases - less + spread * normal).mean() for less, spread in ((0, 1), (0.4, 1.25)))
    held = []
    for _ in range(400):
        shape = people, classes
        counts = (1 + random.poisson(8 * 0.75 ** np.arange(classes), shape)) * (random.random(shape) >= lacking)
        person, label = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), classes)
        skill = (eases + random.normal(0, 0.6, (people, 1)) + random.normal(0, 0.8, shape))[person, label]
        other = skill - 0.4 + random.normal(0, 0.75, people)[person]
        one, two = 1.0 * (np.stack([skill, other]) > random.logistic(size=(2, len(person))))
        low, high = Sample(one, person, 0 * person, label).share_interval()
        least, most = Sample(one - two, person, 0 * person, label).difference_interval()
        held.append([low <= first <= high, least <= first - second <= most])
    # 0.917 is three standard errors of this simulation below 0.95.
    assert all(0.917 <= share < 0.999 for share in np.mean(held, 0))


def test_more_clips_or_views_of_the_same_people_do_not_narrow_the_interval():
    means, people = np.linspace(-0.4, 0.5, 9), np.arange(9)
    many = plain(np.tile(means, 60), np.tile(people, 60), np.arange(6).repeat(90))
    assert many.difference_interval() == pytest.approx(plain(means, people).difference_interval())


def test_people_who_agree_by_luck_give_no_false_certainty():
    people = np.arange(2).repeat(10)
    low, high = plain(np.arange(20) % 10 == 0, people).difference_interval()
    assert low < 0 < 0.1 < high
    assert plain(np.ones(20), people).share_interval()[0] < 0.5


def test_seeds_are_averaged_and_add_no_people():
    people = {"subject": [str(n // 10) for n in range(50)]}
    one, other = (outcomes(np.random.default_rng(seed).random(50) < 0.7, **people) for seed in (0, 1))
    assert Pool.of([[one] * 5]).accuracy(["front"]) == Pool.of([[one]]).accuracy(["front"])
    both = Pool.of([[one, other]]).accuracy(["front"])
    assert (both.value, both.people) == (pytest.approx(50 * (one.correct.mean() + other.correct.mean())), 5)
    assert "only 5 test people" in caution([both])


@pytest.mark.parametrize(
    ("subjects", "said"), [(["ann"] * 40, "one test person"), ([None, *"ab" * 19, "a"], "no subj")]
)
def test_without_two_people_the_interval_is_over_clips_and_an_events_cameras_count_once(subjects, said):
    right = np.arange(40) % 4 > 0
    alone = Pool.of([[outcomes(right, subject=subjects)]]).accuracy(["front"])
    assert alone.over == "clips" and said in caution([alone])
    assert (alone.low / 100, alone.high / 100) == pytest.approx(
        tuple(stats.binomtest(30, 40).proportion_ci()), abs=0.01
    )
    twice = outcomes([*right, *right], subject=subjects * 2, event=[str(n % 40) for n in range(80)])
    assert Pool.of([[twice]]).accuracy(["front"]).low == pytest.approx(alone.low)


def test_clips_are_paired_by_name_in_any_order_and_with_spans_that_were_never_resolved():
    first = outcomes([1, 0, 1, 0], video=list("abcc"))
    unresolved = {"start_frame": pa.nulls(4, pa.int64()), "end_frame": pa.nulls(4, pa.int64())}
    for spans in ({}, unresolved):
        ours, theirs = on_shared_clips([first, outcomes([0, 1, 1, 1], video=list("ccbd"), **spans)])
        assert ours.table["video"].to_pylist() == theirs.table["video"].to_pylist() == list("bcc")
        assert (ours.correct.tolist(), theirs.correct.tolist()) == ([0, 1, 0], [1, 0, 1])


def test_a_verdict_needs_the_whole_interval_on_one_side_of_zero():
    ends = (0.1, 2), (-2, -0.1), (-1, 1), (0, 1)
    found = [Difference(difference=0, low=low, high=high, people=5, over="people").verdict("A") for low, high in ends]
    assert found == ["A better", "A worse", "within noise", "within noise"]
