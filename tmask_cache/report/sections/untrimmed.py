"""Whole videos: how well they were cut into actions, with the truth above the prediction."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tmask_cache.manifest.clips import Manifest
from tmask_cache.report.experiment import average, by_validation
from tmask_cache.report.methods import Method
from tmask_cache.report.render.document import Block, Cell, Plot, Table
from tmask_cache.report.render.plots import MOST_NAMED, label, panels
from tmask_cache.runs.record import Run
from tmask_cache.runs.segment_metrics import HEADINGS, Compared
from tmask_cache.runs.untrimmed import read_untrimmed

_MOST_VIDEOS = 6
_LEGEND_COLUMNS = 4
_BACKGROUND = "#e4e4e4"


def untrimmed_section(methods: Sequence[Method], manifest: Manifest, name: str = "untrimmed") -> Iterator[Block]:
    found = {run.name: one for method in methods for run in method.runs if (one := read_untrimmed(run))}
    if not found:
        return

    def means(runs: Sequence[Run], view: str) -> list[Cell]:
        def mean(score: str) -> Cell:
            return average(runs, lambda run: getattr(found[run.name].views[view], score))

        return [*map(mean, HEADINGS), len(runs)]

    rows = [
        [method.setup, method.name, ", ".join(method.identity.train_view), view, *means(runs, view)]
        for method in methods
        for view in manifest.views
        if (runs := [run for run in method.runs if run.name in found and view in found[run.name].views])
    ]
    caption = (
        "In percent, on the annotated frames of the test videos, for the runs that evaluate --untrimmed has scored. "
        "F1 counts segments that overlap a true one by 10, 25 and 50%. mAP is the mean over overlaps of 30 to 70%."
    )
    columns = ["Setup", "Method", "Trained on", "View", *HEADINGS.values(), "Runs"]
    yield Table(name, "Whole videos", caption, columns, rows)
    best = next(run.name for method in by_validation(methods) for run in method.runs if run.name in found)
    first = found[best]
    # Each view's longest video comes before any view's second.
    by_view = [sorted((v for v in first.videos if v.view == view), key=lambda v: -v.seconds) for view in first.views]
    shown = [videos[n] for n in range(_MOST_VIDEOS) for videos in by_view if n < len(videos)][:_MOST_VIDEOS]
    caption = (
        f"The longest test videos of {best}, whose method validates best. White has no test annotation, or no "
        "prediction of a class."
    )
    yield Plot(name, "Truth above prediction", caption, _timelines(shown, first.background))


def _timelines(videos: Sequence[Compared], background: str | None) -> Figure:
    names = sorted({span.label for video in videos for span in (*video.truth, *video.predicted) if span.label})
    # These maps hold shades of one hue side by side, so the hues are taken first.
    shades = {"tab20": 2, "tab20b": 4, "tab20c": 4}
    palette = np.concatenate([colormaps[name](np.arange(20).reshape(-1, n).T.ravel()) for name, n in shades.items()])
    colours = {name: _BACKGROUND if name == background else tuple(palette[n % 60]) for n, name in enumerate(names)}
    named = names if len(names) <= MOST_NAMED else []
    figure, all_axes = panels(len(videos), 1, 9.6, 1.05, 0.3 + 0.17 * -(-len(named) // _LEGEND_COLUMNS))
    for axes, video in zip(all_axes, videos, strict=True):
        frames = video.predicted[-1].end
        for row, spans in enumerate((video.truth, video.predicted)):
            bars = [(span.start, span.end - span.start) for span in spans if span.label]
            faces = [colours[span.label] for span in spans if span.label]
            axes.broken_barh(bars, (row - 0.45, 0.9), facecolors=faces, linewidth=0)
        axes.set(xlim=(0, frames), ylim=(1.5, -0.5), yticks=[0, 1], yticklabels=["Truth", "Predicted"])
        axes.set_title(f"{label(video.video)} ({label(video.view)}, {video.seconds:,.0f} s)", loc="left")
    all_axes[-1].set_xlabel("Frame")
    keys = [Patch(color=colours[name]) for name in named]
    figure.legend(keys, list(map(label, named)), loc="outside lower center", ncols=_LEGEND_COLUMNS, fontsize=8)
    return figure
