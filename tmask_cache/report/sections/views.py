"""Accuracy view by view, and against each camera's distance from the training view."""

from collections.abc import Iterator

from tmask_cache.errors import some
from tmask_cache.manifest.poses import se3_distance
from tmask_cache.report.experiment import METRIC_NAMES, Experiment, average, masked_percent, minus, one_view
from tmask_cache.report.methods import Method
from tmask_cache.report.render.document import Block, Cell, Number, Plot, Table
from tmask_cache.report.render.plots import label, panels, series, text_inches
from tmask_cache.report.sections.accuracy import lacking_classes
from tmask_cache.runs.record import Run


def distances(experiment: Experiment) -> dict[str, float]:
    """To the nearest training view. Without the poses of all training views, the nearest is unknown."""
    poses = experiment.manifest.poses
    if not all(view in poses for view in experiment.train_views):
        return {}
    return {
        view: min(se3_distance(poses[view], poses[trained]) for trained in experiment.train_views)
        for view in experiment.views
        if view in poses
    }


def views_section(experiment: Experiment) -> Iterator[Block]:
    away, views = distances(experiment), experiment.views
    yield experiment.by_method(
        "views",
        "Balanced accuracy by view",
        f"In percent, with folds pooled and the 95% interval over people. Trained on "
        f"{', '.join(experiment.train_views)}.{lacking_classes(experiment)}",
        views,
        lambda method: [experiment.accuracy(method.runs, one_view(view), "balanced", interval=True) for view in views],
    )
    if set(views) - set(experiment.train_views):
        if len(away) > len(set(views) & set(experiment.train_views)):
            yield _against_distance(experiment, dict(sorted(away.items(), key=lambda entry: entry[1])))
        if unposed := sorted({*experiment.train_views, *views} - experiment.manifest.poses.keys()):
            yield (
                f"There is no camera pose for {some(unposed)}, so SE(3) distances show a dash. Poses come from "
                "Drive&Act's calibration files, or from the option --poses of import csv."
            )
        if experiment.pairs and experiment.trained:
            yield from (_drops(experiment, views, away, metric) for metric in ("top1", "balanced"))
    yield _every_view(experiment, views, away)


def _distance(away: dict[str, float], view: str) -> Number | None:
    return Number(away[view], digits=3) if view in away else None


def _with_drop(experiment: Experiment, runs: list[Run], view: str, metric: str) -> list[Number | None]:
    score = experiment.accuracy(runs, one_view(view), metric)
    if view in experiment.train_views or not experiment.trained:
        return [score, None]
    return [score, minus(score, experiment.accuracy(runs, experiment.trained, metric))]


def _drops(experiment: Experiment, views: list[str], away: dict[str, float], metric: str) -> Table:
    rows: list[list[Cell]] = []
    for pair in experiment.pairs:
        for view in views:
            sides = pair.baseline_runs, pair.masked_runs
            baseline, masked = (_with_drop(experiment, runs, view, metric) for runs in sides)
            share, change = masked_percent(pair.masked_runs, one_view(view)), minus(masked[1], baseline[1])
            rows.append([pair.masked.title, view, _distance(away, view), *baseline, *masked, share, change])
    name = METRIC_NAMES[metric]
    with_mask = [(experiment.paired_mask, part) for part in (name, "Drop", "Masked %")]
    return Table(
        f"drop-{metric}",
        f"Drop from the trained view: {name.lower()} accuracy",
        "A positive change means that the mask loses less. SE(3) is sqrt(t^2 + theta^2) to the nearest training view, "
        "with t in metres and theta in radians.",
        ["Method", "View", "SE(3)", ("Baseline", name), ("Baseline", "Drop"), *with_mask, "Change in drop"],
        rows,
        folded=metric != "top1",
    )


def _every_view(experiment: Experiment, views: list[str], away: dict[str, float]) -> Table:
    def row(method: Method, view: str) -> list[Cell]:
        runs, scope = method.runs, one_view(view)
        clips = average(runs, lambda run: scope.score(run, "clips"))
        return [
            method.title,
            view,
            _distance(away, view),
            clips and Number(clips.value, digits=0),
            *(cell for metric in METRIC_NAMES for cell in _with_drop(experiment, runs, view, metric)),
            masked_percent(runs, scope) if method.masked else None,
        ]

    scores = ((name, part) for name in METRIC_NAMES.values() for part in ("Accuracy", "Drop"))
    return Table(
        "views-in-full",
        "Every method on every view",
        "In percent. Clips are per split. The drop is from the trained view.",
        ["Method", "View", "SE(3)", "Clips", *scores, "Masked %"],
        [row(method, view) for method in experiment.headline for view in views],
        folded=True,
    )


def _against_distance(experiment: Experiment, away: dict[str, float]) -> Plot:
    names = [label(view) for view in away]
    figure, all_axes = panels(len(experiment.featured), 2, 5.4, 3.2, 0.7 * text_inches(names))
    for axes, methods in zip(all_axes, experiment.featured, strict=True):
        leading = experiment.leading(methods)
        scores = [[experiment.accuracy(m.runs, one_view(view), "balanced") for view in away] for m in leading]
        lines = [series(axes, list(away.values()), line, number) for number, line in enumerate(scores)]
        axes.legend(lines, [label(method.name) for method in leading], title=label(methods[0].setup))
        axes.set(xlabel="SE(3) distance from the training view", ylabel="Balanced accuracy (%)", ylim=(0, 100))
        # Cameras at nearly the same distance would print over each other, so the names are spaced out.
        place, gap = -float("inf"), max(away.values()) * min(0.05, 1 / len(away))
        for name, x_view in zip(names, away.values(), strict=True):
            place = max(x_view, place + gap)
            axes.axvline(x_view, color="#dddddd", linewidth=0.7, zorder=0)
            axes.text(
                place, 1.02, name, transform=axes.get_xaxis_transform(), rotation=45, rotation_mode="anchor", size=8
            )
    return Plot(
        "accuracy-by-distance",
        "Accuracy against camera distance",
        "Each point is a view. Bars, where there are several runs, are one standard deviation.",
        figure,
    )
