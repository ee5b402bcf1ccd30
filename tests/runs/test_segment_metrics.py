"""Scores of whole videos, against examples worked by hand."""

import functools
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tmask_cache.runs.segment_metrics import Compared, Span, edit_score, merged, score_segments


def spans(letters, confidences=()):
    """A letter for each frame. `.` is not annotated, and `?` has no class."""
    runs = [(letter, len(list(same))) for letter, same in itertools.groupby(letters)]
    ends = itertools.accumulate(length for _, length in runs)
    found = [Span(end - n, end, None if c == "?" else c) for (c, n), end in zip(runs, ends, strict=True) if c != "."]
    return [s._replace(confidence=c) for s, c in zip(found, confidences, strict=True)] if confidences else found


def video(truth, predicted, confidences=()):
    truth = spans(truth) if isinstance(truth, str) else truth
    return Compared(video="v", view="front", seconds=1, truth=truth, predicted=spans(predicted, confidences))


def test_each_score_of_a_worked_example():
    # The guesses overlap their true spans by: a 6/10, b 0, a 2/10 (of a span that is found), b 4/10, c 0, a 10/10.
    scores = score_segments(
        [video("aaaaaaaaaabbbbbbbbbbaaaaaaaaaa", "aaaaaabbaabbbbccccccaaaaaaaaaa", [0.9, 0.8, 0.7, 0.6, 0.5, 0.4])]
    )
    assert scores.frame_accuracy == pytest.approx(100 * 22 / 30)
    # Precision 3/6 and recall 3/3; at half, 2/6 and 2/3.
    assert (scores.f1_10, scores.f1_25, scores.f1_50) == pytest.approx((200 / 3, 200 / 3, 400 / 9))
    assert scores.edit == pytest.approx(50)
    # By confidence, a goes hit, miss, hit up to 0.6 and miss, miss, hit at 0.7. b goes miss, hit up to 0.4.
    of_a, of_b = (4 * (1 + 2 / 3) / 2 + 1 / 3 / 2) / 5, 2 * (1 / 2) / 5
    assert scores.map == pytest.approx(100 * (of_a + of_b) / 2)


def test_precision_is_interpolated_and_guesses_rank_across_videos():
    videos = [video("aaaa", "aaaa", [0.5]), video("bbbb", "aaaa", [0.9]), video("aaaa", "aaaa", [0.4])]
    scores = score_segments(videos)
    # Miss, hit, hit: the first hit's precision of 1/2 is raised to the second's 2/3. b is never found.
    assert (scores.map, scores.edit, scores.f1_50) == pytest.approx((100 * (2 / 3) / 2, 200 / 3, 200 / 3))


def test_frames_without_annotation_count_neither_way():
    scores = score_segments([video("aa......bb", "aaaaaccbbb")])
    assert (scores.frame_accuracy, scores.f1_50, scores.edit, scores.map) == (100, 100, 100, 100)
    assert (scores.frames, scores.unscored_frames) == (4, 6)


def test_the_background_counts_in_frames_and_is_no_segment():
    scores = score_segments([video("aa------bb", "aa-??cc-bb")], background="-")
    assert (scores.frame_accuracy, scores.f1_50, scores.edit) == pytest.approx((80, 80, 200 / 3))
    assert score_segments([video("aabb", "aa??")]).frame_accuracy == 50


def test_either_label_is_right_where_spans_overlap_and_clips_of_one_action_are_one_span():
    truth = merged([Span(3, 8, "b"), Span(2, 5, "a"), Span(0, 2, "a"), Span(4, 6, "b")])
    assert truth == [Span(0, 5, "a"), Span(3, 8, "b")]
    scores = score_segments([video(truth, "aaaabbbb")])
    assert (scores.frame_accuracy, scores.f1_50, scores.frames) == (100, 100, 8)


@given(st.text("abc", max_size=7), st.text("abc", max_size=7))
def test_the_edit_score_follows_the_recursive_definition(first, second):
    @functools.cache
    def distance(a, b):
        if not a or not b:
            return len(a + b)
        return min(distance(a[1:], b) + 1, distance(a, b[1:]) + 1, distance(a[1:], b[1:]) + (a[0] != b[0]))

    expected = 100 * (1 - distance(first, second) / max(len(first), len(second), 1))
    assert edit_score(list(first), list(second)) == pytest.approx(expected)
