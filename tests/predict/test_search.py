"""The search, the shortest segment and the confidence, against enumeration and worked examples."""

import itertools

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from tmask_cache import PredictSettings
from tmask_cache.manifest.clips import SCHEMA
from tmask_cache.manifest.sampling import sample_clips
from tmask_cache.predict.confidence import fit_temperature
from tmask_cache.predict.search import tile_chances
from tmask_cache.predict.segments import Probabilities, find_segments, over_time
from tmask_cache.predict.windows import Cost, edge_seconds, plan_windows
from tmask_cache.probes.motion import describe_motion, describe_overlapping
from tmask_cache.settings import Sampling


def times(count):
    return np.rint(np.arange(count) * 1e6 / 30).astype(np.int64)


def pieces(values, sizes=None):
    edges = np.cumsum([0, *(sizes or [1] * len(values))])
    return Probabilities(edges, edges.astype(float), np.array(values))


@given(cells=st.integers(1, 8), lengths=st.sets(st.integers(1, 5), min_size=1, max_size=3), seed=st.integers(0, 99))
def test_a_tiles_chance_is_its_share_of_all_tilings(cells, lengths, seed):
    lengths = sorted(lengths)
    scores = np.random.default_rng(seed).normal(size=(len(lengths), cells + lengths[-1] - 1))

    def tilings(end):
        if end >= cells:
            return [[]]
        return [[(n, end + size - 1), *rest] for n, size in enumerate(lengths) for rest in tilings(end + size)]

    every = [
        [(n, end - 1), *rest] for n, size in enumerate(lengths) for end in range(1, size + 1) for rest in tilings(end)
    ]
    expected = np.zeros_like(scores)
    for tiling, weight in zip(every, softmax([sum(scores[tile] for tile in one) for one in every]), strict=True):
        expected[tuple(np.transpose(tiling))] += weight
    np.testing.assert_allclose(tile_chances(np.array(lengths), scores), expected, atol=1e-9)


@pytest.mark.parametrize("cost", Cost)
@pytest.mark.parametrize("clip_range", [None, (1.4, 3.1)])
def test_the_search_finds_actions_that_only_a_fitting_window_recognises(cost, clip_range):
    random = np.random.default_rng(0)
    edges = np.cumsum([0, *random.integers(45, 90, 30)])
    labels = np.cumsum(random.integers(1, 5, 30)) % 5

    def frames_right(**settings):
        asked = PredictSettings(**settings)
        slides = plan_windows(times(edges[-1]), Sampling(sampling="spread"), 2.2, asked, clip_range, cost)
        first, last = slides.spans.T[..., None]
        shared = np.minimum(last + 1, edges[1:]) - np.maximum(first, edges[:-1])
        fit = shared / (np.maximum(last + 1, edges[1:]) - np.minimum(first, edges[:-1]))
        # A window that straddles two actions looks like a sixth.
        logits = np.zeros((len(fit), 6))
        logits[np.arange(len(fit)), labels[fit.argmax(1)]], logits[:, 5] = 12 * (fit.max(1) > 0.7), 7
        found = over_time(slides, logits, [], edge_seconds(times(edges[-1])))
        np.testing.assert_allclose(found.values.sum(1), 1, atol=1e-5)
        return (found.values.argmax(1).repeat(np.diff(found.frames)) == labels.repeat(np.diff(edges))).mean()

    assert frames_right() > 0.8 and frames_right(stride=4) < 0.4


@given(
    count=st.integers(2, 900),
    sampling=st.sampled_from(["window", "spread"]),
    frames=st.integers(2, 20),
    seconds=st.floats(0.1, 8),
    shares=st.tuples(st.floats(0.01, 1), st.floats(1, 50)),
    cost=st.sampled_from(Cost),
)
def test_any_search_covers_the_video_with_windows_that_lie_in_it(count, sampling, frames, seconds, shares, cost):
    how, clip_range = Sampling(sampling=sampling, frames=frames), tuple(seconds * share for share in shares)
    slides = plan_windows(times(count), how, seconds, PredictSettings(), clip_range, cost)
    assert slides.starts.min() >= 0 and slides.ends.max() <= len(slides.pool) and (np.diff(slides.ends) >= 0).all()
    logits = np.random.default_rng(0).normal(size=(1 if slides.whole else len(slides.starts), 3))
    likeness = [logits[slides.tiles.windows[..., 0], 0]] if slides.tiles else []
    found = over_time(slides, logits, likeness, edge_seconds(times(count)))
    assert (found.frames[0], found.frames[-1]) == (0, count)
    np.testing.assert_allclose(found.values.sum(1), 1, atol=1e-5)


@pytest.mark.parametrize("cost", [Cost.POOLING, Cost.ATTENTION])
def test_a_tile_on_the_grid_has_the_windows_that_evaluate_gives_that_clip(cost):
    slides = plan_windows(times(3000), Sampling(), 3.2, PredictSettings(), (2.4, 4.5), cost)
    tiles, (stretches, of_tile) = slides.tiles, slides.stretches(slides.tiles)
    for length, windows, stretch in zip(tiles.lengths, tiles.windows[:, 49], of_tile[:, 49], strict=True):
        start, end = slides.pool[tiles.cuts[[50 - length, 50]]].tolist()
        clip = pa.Table.from_pylist([{"video": "", "start_frame": start, "end_frame": end}], SCHEMA)
        pools = sample_clips(clip, {"": times(3000)}, Sampling())[1]
        np.testing.assert_array_equal(slides.frames()[windows], pools.frames[pools.test_windows().T + np.arange(16)])
        assert stretches.spans[stretch].tolist() == pools.frames[[0, -1]].tolist()


def test_searched_windows_last_as_long_as_training_clips():
    spans = plan_windows(times(3000), Sampling(sampling="spread"), 2, PredictSettings(), (1.5, 3)).spans
    lengths = (np.diff(spans)[:, 0] + 1) / 30
    assert (lengths.min(), lengths.max()) == pytest.approx((1.5, 3), abs=0.1)


@given(sizes=st.lists(st.integers(1, 3), min_size=1, max_size=6), shortest=st.integers(0, 8), seed=st.integers(0, 99))
def test_the_shortest_segment_costs_the_fewest_expected_frames(sizes, shortest, seed):
    values = np.random.default_rng(seed).dirichlet(np.ones(3), len(sizes))

    def allowed(labels):
        lengths = [len(list(same)) for _, same in itertools.groupby(np.repeat(labels, sizes))]
        return len(lengths) == 1 or min(lengths) >= shortest

    every = filter(allowed, itertools.product(range(3), repeat=len(sizes)))
    best = max(every, key=lambda labels: values[range(len(sizes)), labels] @ sizes)
    segments = find_segments(pieces(values, sizes), "abc", shortest)
    assert "".join(s.label * (s.end_frame - s.start_frame) for s in segments) == "".join(
        "abc"[n] for n in np.repeat(best, sizes)
    )


def test_neighbours_below_the_confidence_become_one_unknown_segment():
    found = pieces([[0.9, 0.1], [0.4, 0.6], [0.65, 0.35], [0.1, 0.9], [0.4, 0.6]])
    segments = find_segments(found, "ab", min_confidence=0.7)
    assert [(s.label, s.end_frame) for s in segments] == [("a", 1), ("unknown", 3), ("b", 5)]
    assert [s.confidence for s in segments] == pytest.approx([0.9, 0.625, 0.75])


def test_the_temperature_undoes_overconfidence_and_few_clips_vouch_for_little():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (5000, 4))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)
    assert fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.05)
    sure = 10 * np.eye(2)[[0, 1, 0]]
    assert softmax(sure[0] / fit_temperature(sure, np.array([0, 1, 0])))[0] == pytest.approx(4 / 5, abs=1e-3)
    assert fit_temperature(sure, np.array([2, 2, 2])) is None


@pytest.mark.parametrize("frames", [2, 16, 20])
def test_overlapping_windows_have_the_motion_that_each_has_alone(frames, device):
    random = np.random.default_rng(0)
    tokens = torch.from_numpy(50 + random.normal(size=(30, 16, 8))).float().to(device)
    places = torch.from_numpy(np.sort(random.integers(3, 30, (9, frames)))).to(device)
    torch.testing.assert_close(describe_overlapping(tokens, places), describe_motion(tokens[places]), atol=2e-3, rtol=0)
