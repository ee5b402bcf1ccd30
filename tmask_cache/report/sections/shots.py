"""Accuracy against the number of labelled clips of each class."""

from collections.abc import Iterator

from matplotlib.ticker import NullLocator

from tmask_cache.report.experiment import PART_METRICS, Experiment
from tmask_cache.report.methods import Method, shots_name
from tmask_cache.report.render.document import Block, Plot, Table
from tmask_cache.report.render.plots import label, panels, series
from tmask_cache.runs.pooling import caution

_MOST_PANELS = 12


def _most(method: Method) -> int:
    """Without `shots`, the size of the largest class."""
    return method.identity.shots or max(count for run in method.runs for count in run.class_counts)


def _title(method: Method) -> str:
    return method.title.replace(shots_name(method.identity), "", 1)


def shots_section(experiment: Experiment) -> Iterator[Block]:
    if not (ladders := experiment.shot_ladders):
        return
    scores = {m: experiment.scores(m.runs, PART_METRICS, interval=True) for methods in ladders for m in methods}
    caption = "Classes with fewer training clips give all that they have. Each seed draws other clips."
    note = caution(score.interval for row in scores.values() for score in row if score and score.interval)
    figure, all_axes = panels(min(len(ladders), _MOST_PANELS), 2, 4.8, 3)
    for axes, methods in zip(all_axes, ladders, strict=False):
        places = list(map(_most, methods))
        # Side by side, so that the bars do not hide each other.
        lines = [
            series(axes, [x * 1.04**n for x in places], [scores[m][n * len(PART_METRICS)] for m in methods], n)
            for n in range(len(experiment.scopes))
        ]
        axes.legend(lines, [scope.name for scope in experiment.scopes], loc="best")
        axes.set(xscale="log", xlabel="Training clips of each class", ylabel="Balanced accuracy (%)", ylim=(0, 100))
        # The last number of shots can be all that there are.
        ticks = {place: str(method.identity.shots or "all") for place, method in zip(places, methods, strict=True)}
        axes.set_xticks(list(ticks), list(ticks.values()))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_title("\n".join(map(label, _title(methods[0]).split("; ", 1))))
    yield Plot("shots", "The few-shot curve", f"{caption} Bars are 95% intervals over people. {note}", figure)
    yield Table(
        "shots",
        "Accuracy by clips of each class",
        f"In percent, with any folds pooled and the 95% interval over people. {caption} {note}",
        ["Method", "Shots", *experiment.score_columns(("Balanced", "Top-1")), "Runs"],
        [[_title(ms[0]), m.identity.shots or "all", *scores[m], len(m.runs)] for ms in ladders for m in ms],
    )
