import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import cityblock

import tmask_cache as tc
from tmask_cache.tmask.threshold import kl_divergence


def test_the_distance_is_l1_over_the_channel_count():
    tokens = torch.randn(2, 3, 4, 10)
    found = tc.token_distances(tokens)
    assert found.shape == (2, 2, 4)
    assert found[1, 1, 2].item() == pytest.approx(cityblock(tokens[1, 1, 2], tokens[1, 2, 2]) / 10)


def test_the_later_token_of_a_close_pair_is_removed_and_the_first_frame_never():
    keep = tc.temporal_mask(torch.tensor([[0.1, 0.25], [0.5, 0.0]]), 0.25)
    assert keep.tolist() == [[True, True], [False, True], [True, False]]
    assert tc.masked_share(keep).item() == pytest.approx(1 / 3)


@given(st.floats(0, 1.1), st.integers(0, 2**32 - 4))
def test_a_random_mask_removes_as_many_from_each_clip_whatever_its_batch(tau, seed):
    distances, seeds = torch.rand(3, 5, 7) * torch.tensor([0.3, 1, 2])[:, None, None], seed + torch.arange(3)
    keep = tc.random_mask(distances, tau, seeds)
    assert keep[:, 0].all()
    assert torch.equal(keep.sum((1, 2)), tc.temporal_mask(distances, tau).sum((1, 2)))
    assert torch.equal(keep[1:], tc.random_mask(distances[1:], tau, seeds[1:]))


def test_a_random_mask_favours_no_place():
    distances = torch.arange(60.0).view(3, 20).expand(4000, -1, -1)
    removed = (~tc.random_mask(distances, 15, torch.arange(4000)))[:, 1:].sum(0).flatten()
    assert stats.chisquare(removed.numpy()).pvalue > 0.01


@pytest.mark.parametrize("scale", [1e-3, 1, 700])
def test_the_mode_is_the_peak_of_a_skewed_density_at_any_scale(scale):
    random = np.random.default_rng(0)
    values = scale * np.concatenate([random.gamma(10, 0.01, 40_000), random.uniform(0, 1.5, 30_000)])
    assert tc.distance_mode(values) == pytest.approx(0.09 * scale, rel=0.05)


def test_the_mode_agrees_with_scipys_density():
    values = np.random.default_rng(1).normal(0.4, 0.05, 3000)
    grid = np.linspace(0.3, 0.5, 1000)
    peak = grid[stats.gaussian_kde(values, 0.9 * len(values) ** -0.2)(grid).argmax()]
    assert tc.distance_mode(values) == pytest.approx(peak, abs=0.002)


def test_kl_divergence_agrees_with_scipy_and_survives_empty_bins():
    assert kl_divergence([10, 30, 60], [2, 5, 3]) == pytest.approx(stats.entropy([10, 30, 60], [2, 5, 3]))
    assert kl_divergence([5, 5, 0], [9, 0, 0]) == pytest.approx(stats.entropy([5, 5], [9, 0.5]))
