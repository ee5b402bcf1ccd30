import numpy as np
import pytest
from scipy import stats

from tmask_cache.runs.chance import lead_over_guessing


@pytest.mark.parametrize("clips", [(3, 3, 3, 3), (20, 20), (50, 6, 2)])
@pytest.mark.parametrize("favours_common", [False, True])
def test_a_guesser_passes_at_most_one_time_in_twenty(clips, favours_common):
    random, labels = np.random.default_rng(1), np.repeat(np.arange(len(clips)), clips)
    choices = labels if favours_common else np.arange(len(clips))
    passed = sum(lead_over_guessing(random.choice(choices, len(labels)), labels) > 0 for _ in range(200))
    assert stats.binomtest(passed, 200, 0.05, "greater").pvalue > 0.01


@pytest.mark.parametrize("right", range(10, 21))
def test_even_classes_agree_with_the_binomial_test(right):
    labels = np.repeat([0, 1], 20)
    predicted = np.where(np.arange(40) % 20 < right, labels, 1 - labels)
    assert (lead_over_guessing(predicted, labels) > 0) == (stats.binomtest(2 * right, 40, 0.5, "greater").pvalue < 0.05)


def test_always_naming_the_common_class_is_guessing():
    labels = np.array(["sit"] * 990 + ["eat"] * 10)
    assert lead_over_guessing(np.full(1000, "sit"), labels) == 0
