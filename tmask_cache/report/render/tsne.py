"""t-SNE maps of embeddings, and their figure."""

import math
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE

from tmask_cache.report.render.plots import MOST_NAMED, bare, label, panels, symbols, text_inches

MOST_POINTS = 600
FEWEST_POINTS = 5
CAVEAT = "Distances between clusters, and their sizes, carry no meaning."
_DIMENSIONS = 50


@dataclass(frozen=True)
class Map:
    points: np.ndarray
    """[points, 2]"""
    series: np.ndarray
    """The name that colours each point."""


def tsne(embeddings: np.ndarray) -> np.ndarray:
    if not np.ptp(embeddings, axis=0).any():
        return np.zeros((len(embeddings), 2))
    reduced = PCA(min(_DIMENSIONS, *embeddings.shape), random_state=0).fit_transform(embeddings)
    perplexity, start = min(30, (len(reduced) - 1) / 3), "pca" if reduced.shape[1] > 1 else "random"
    return TSNE(perplexity=perplexity, init=start, max_iter=500, angle=0.7, random_state=0).fit_transform(reduced)


def map_figure(maps: dict[str, Map], names: list[str], same_axes: bool = False) -> Figure:
    """A panel for each map, and one legend for the series, in the order of `names`."""
    texts = [label(name) for name in names] if len(names) <= MOST_NAMED else []
    width = max(2.6, min(4.4, 7.6 / len(maps)))
    columns = max(1, int(min(4, len(maps)) * width / (text_inches(texts or [""]) + 0.4)))
    lines = max(1, math.ceil(len(texts) / columns))
    figure, all_axes = panels(len(maps), 4, width, width, 0.19 * lines + 0.1)
    markers, colours = (np.array(values) for values in zip(*symbols(len(names)), strict=True))
    numbers = {name: number for number, name in enumerate(names)}
    for axes, (title, drawn) in zip(all_axes, maps.items(), strict=True):
        series = np.array([numbers[name] for name in drawn.series])
        size = 9 if len(series) > 200 else 18
        for marker in dict.fromkeys(markers[series]):
            chosen = markers[series] == marker
            x, y = drawn.points[chosen].T
            axes.scatter(x, y, s=size, c=colours[series][chosen], marker=marker, linewidths=0, alpha=0.85)
        if same_axes:
            axes.update_datalim(np.concatenate([other.points for other in maps.values()]))
        axes.set_title(label(title), size=8)
        bare(axes)
    if texts:
        keys = [Line2D([], [], linestyle="", marker=m, color=c, markersize=5) for m, c in symbols(len(names))]
        columns = math.ceil(len(texts) / lines)
        figure.legend(keys, texts, loc="outside lower center", ncols=columns, fontsize=8, handletextpad=0.1)
    return figure
