"""Whether a balanced accuracy is above guessing: a one-sided test at 5%."""

from statistics import fmean

import numpy as np

from tmask_cache.manifest.clips import distinct
from tmask_cache.runs.outcomes import Outcomes
from tmask_cache.runs.record import Run

_DRAWS = 4000


def lead_over_guessing(predicted: np.ndarray, labels: np.ndarray) -> float:
    """The balanced accuracy, less the one that a guesser passes one time in twenty. Above 0 is above guessing.

    The guesser names each class as often as the model does but sees no clip, so that favouring a common class
    earns nothing. Clips count as independent.
    """
    classes, number, clips = np.unique(labels, return_inverse=True, return_counts=True)
    shares = [np.mean(predicted == name) for name in classes]
    guessed = np.random.default_rng(0).binomial(clips, shares, (_DRAWS, len(classes))) / clips
    recalls = np.bincount(number, predicted == labels) / clips
    return round(100 * float(recalls.mean() - np.quantile(guessed.mean(1), 0.95, method="higher")), 9)


def leads_by_view(outcomes: Outcomes) -> dict[str, float]:
    predicted, views = outcomes.predicted, {view: outcomes.views == view for view in distinct(outcomes.table["view"])}
    return {view: lead_over_guessing(predicted[clips], outcomes.labels[clips]) for view, clips in views.items()}


def leads_over_guessing(run: Run) -> dict[str, float]:
    """For `trained_view` and `cross_view`, where the run has them.

    Views film the same moments, so more of them add little certainty: their leads are averaged, not their clips
    pooled. The same goes for a caller with several seeds.
    """
    if run.test is None:
        return {}
    leads = leads_by_view(Outcomes.read(run))
    means = {"trained_view": run.test.trained_view, "cross_view": run.test.cross_view}
    return {name: fmean(leads[view] for view in mean.views) for name, mean in means.items() if mean}
