import math

import numpy as np
import pytest

from tmask_cache.report.render.tsne import tsne
from tmask_cache.report.sections.embeddings import silhouette
from tmask_cache.tmask.threshold import kl_divergence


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
