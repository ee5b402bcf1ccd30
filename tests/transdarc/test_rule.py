import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, log_softmax
from scipy.stats import kstest

from tmask_cache.runs.record import Run
from tmask_cache.transdarc.head import CalibratedClassifier
from tmask_cache.transdarc.mining import hard_samples
from tmask_cache.transdarc.record import MOST_SAMPLED, read_embedding_sample, write_embedding_sample
from tmask_cache.transdarc.rule import calibrate, common_threshold, training_samples
from tmask_cache.transdarc.settings import CalibrationSettings


def towards(samples, x, means):
    """For each sample, the one mean for which omega = (sample - x) / (mean - x) has a largest magnitude of 1."""
    peaks = np.abs((samples[:, None] - x) / (means - x)).max(2)
    fits = np.isclose(peaks, 1, atol=1e-4)
    assert (fits.sum(1) == 1).all()
    return fits.argmax(1)


def test_omega_is_gaussian_per_channel_with_a_peak_of_one():
    x, mu = torch.full((50, 4000), 3.0), torch.full((50, 4000), 5.0)
    omega = ((calibrate(x, mu, torch.Generator().manual_seed(0)) - 3) / 2).numpy()
    np.testing.assert_allclose(np.abs(omega).max(1), 1, atol=1e-6)
    assert kstest((omega / omega.std(1, keepdims=True)).ravel(), "norm").pvalue > 0.01


@pytest.mark.parametrize("offset", [0, 100])
def test_each_branch_moves_a_rare_sample_along_its_two_nearest_common_means(offset):
    # Four common classes of two clips each, then two rare classes that are nearest to each other.
    places = np.array([[2.0, 2, 5, 5, 11, 11, 23, 23, 0, 0.1], [23, 23, 11, 11, 5, 5, 2, 2, 0, 0.1]])
    embeddings = places[..., None] + np.random.default_rng(0).uniform(0, 0.5, (2, 10, 8)) + offset
    labels, common = torch.tensor([0, 0, 1, 1, 2, 2, 3, 3, 4, 5]), torch.arange(6) < 4
    settings = CalibrationSettings(rare_samples=200, common_samples=0)
    samples = training_samples(torch.tensor(embeddings, dtype=torch.float32), labels, common, settings, 0)
    assert samples.labels[20:].tolist() == ([4] * 200 + [5] * 200) * 2
    for branch, (first, nearest) in enumerate([(20, [0, 1]), (420, [2, 3])]):
        means = embeddings[branch, :8].reshape(4, 2, -1).mean(1)
        used = np.bincount(towards(samples.embeddings[first : first + 200].numpy(), embeddings[branch, 8], means))
        assert np.flatnonzero(used).tolist() == nearest
        assert used[nearest].min() > 70


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 12), st.integers(0, 2), st.integers(0, 99))
def test_each_class_gets_its_quota_whatever_the_other_component_does(counts, eta, variants, seed):
    counts = torch.tensor(counts)
    labels, common = torch.repeat_interleave(counts), counts >= common_threshold(counts, eta)
    embeddings = torch.randn(1 + variants, len(labels), 3, generator=torch.Generator().manual_seed(seed))
    both, rare_only = (
        training_samples(embeddings, labels, common, CalibrationSettings(rare_samples=5, common_samples=n), seed)
        for n in (7, 0)
    )
    generated = (2 if variants else 1) * np.where(common, 7, 5)
    assert np.bincount(both.labels).tolist() == (counts.numpy() * (1 + variants) + generated).tolist()
    assert torch.equal(both.embeddings[: both.real], embeddings.flatten(0, 1))
    assert torch.equal(both.embeddings[~common[both.labels]], rare_only.embeddings[~common[rare_only.labels]])
    assert both.embeddings.isfinite().all()


@pytest.mark.parametrize(
    ("counts", "threshold"),
    [([100, 99, 3], 100), ([40, 5, 20, 9], 20), ([40, 5, 20, 9, 2], 9), ([6, 6, 6], 6), ([3], 3)],
)
def test_where_no_class_reaches_eta_the_more_frequent_half_is_common(counts, threshold):
    assert common_threshold(torch.tensor(counts), 100) == threshold


def test_hard_samples_exceed_the_ratio_of_the_mean_loss():
    random = np.random.default_rng(0)
    logits, labels = random.normal(0, 2, (200, 5)), random.integers(5, size=200)
    losses = -log_softmax(logits, 1)[np.arange(200), labels]
    found = hard_samples(torch.tensor(logits), torch.tensor(labels), 1.2)
    assert found.tolist() == np.flatnonzero(losses > 1.2 * losses.mean()).tolist()


def test_the_head_is_a_residual_channel_gate():
    x = np.random.default_rng(0).normal(7, 3, (20, 12)).astype(np.float32)
    head = CalibratedClassifier(12, 4, "attention", dropout=0.5)
    head.measure(torch.tensor(x))
    weights = {name.removeprefix("layers."): value.numpy() for name, value in head.state_dict().items()}

    def linear(name, values):
        return values @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    h = linear("project", (x - x.mean(0)) / (x - x.mean(0)).std())
    a = expit(linear("gate.2", linear("gate.0", h).clip(0)))
    np.testing.assert_allclose(head.eval()(torch.tensor(x)).detach(), linear("output", (h + a * h).clip(0)), atol=1e-5)


def test_the_saved_sample_is_bounded_and_keeps_rows_with_their_labels(tmp_path):
    rows = np.arange(6000)
    write_embedding_sample(tmp_path, rows[:, None].astype(np.float32), rows % 7, 2000, 4000, seed=0)
    sample = read_embedding_sample(Run(folder=tmp_path, settings={}, classes=[], class_counts=[], manifest={}))
    assert len(sample.before) == len(sample.after) == MOST_SAMPLED
    assert sample.before.max() < 2000
    assert (sample.before[:, 0] % 7 == sample.before_labels).all()
    assert (sample.after[:, 0] % 7 == sample.after_labels).all()
    assert ((sample.after[:, 0] >= 4000) == sample.after_generated).all()
