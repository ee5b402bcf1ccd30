"""How far each probe's embeddings still cluster by camera: silhouette scores and t-SNE."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.metrics import silhouette_score

from tmask_cache.progress import progress
from tmask_cache.report.classes import MOST_NAMED, training_counts
from tmask_cache.report.document import Block, Cell, Number, Plot, Table
from tmask_cache.report.experiment import Experiment, accuracy
from tmask_cache.report.methods import Method
from tmask_cache.report.outcomes import scored_clips
from tmask_cache.report.plots import bare, label, panels, symbols, text_inches
from tmask_cache.runs.predictions import vectors

SILHOUETTE_CLIPS = 3000
TSNE_CLIPS = 600
_TSNE_FEWEST = 5
_TSNE_DIMENSIONS = 50


@dataclass(frozen=True)
class Embedded:
    """Test clips in a seeded random order, so that the first few are a sample."""

    vectors: np.ndarray
    views: np.ndarray
    labels: np.ndarray


def silhouette(embeddings: np.ndarray, groups: np.ndarray) -> float | None:
    """Euclidean. None where it is not defined: with one group, or one clip in each."""
    return float(silhouette_score(embeddings, groups)) if 1 < len(set(groups)) < len(groups) else None


def tsne(embeddings: np.ndarray) -> np.ndarray:
    if not np.ptp(embeddings, axis=0).any():
        return np.zeros((len(embeddings), 2))
    reduced = PCA(min(_TSNE_DIMENSIONS, *embeddings.shape), random_state=0).fit_transform(embeddings)
    perplexity, start = min(30, (len(reduced) - 1) / 3), "pca" if reduced.shape[1] > 1 else "random"
    return TSNE(perplexity=perplexity, init=start, max_iter=500, angle=0.7, random_state=0).fit_transform(reduced)


def _name(method: Method) -> str:
    linear = method.first.kind == "probe" and method.first.settings["probe"] == "linear"
    return method.name.replace("Linear", "Raw backbone", 1) if linear else method.name


def _embedded(experiment: Experiment, method: Method, views: Sequence[str]) -> Embedded | None:
    if method.first.kind == "calibrated" and method.first.cache_fingerprint:
        return None  # Its embeddings are its base probe's.
    table, own = scored_clips(method.first), experiment.outcomes(method.first)
    if "embedding" not in table.column_names or not set(views) <= set(own.views):
        return None
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(own.within(views)))[:SILHOUETTE_CLIPS]
    return Embedded(vectors(table, "embedding")[chosen], own.views[chosen], own.labels[chosen])


def embeddings_section(experiment: Experiment) -> Iterator[Block]:
    views = [view for scope in experiment.scopes for view in scope.views]
    drawn = [method for methods in experiment.featured for method in methods]
    rows: list[list[Cell]] = []
    maps: dict[Method, Embedded] = {}
    with progress("Mapping embeddings", len(experiment.headline), "methods") as advance:
        for method in experiment.headline:
            if own := _embedded(experiment, method, views):
                scores = (silhouette(own.vectors, groups) for groups in (own.views, own.labels))
                top1 = accuracy([method.first], experiment.cross, "top1")
                cells = (None if score is None else Number(score, digits=4) for score in scores)
                rows.append([method.setup, _name(method), *cells, top1])
                if method in drawn and len(own.views) >= _TSNE_FEWEST:
                    maps[method] = Embedded(
                        tsne(own.vectors[:TSNE_CLIPS]), own.views[:TSNE_CLIPS], own.labels[:TSNE_CLIPS]
                    )
            advance(1)
    if not rows:
        yield "No run has stored embeddings for all views."
        return
    yield Table(
        "silhouette",
        "Silhouette scores",
        "By view, lower means that the cameras overlap more; by class, higher means that the classes lie apart. "
        f"Euclidean, on up to {SILHOUETTE_CLIPS:,} test clips of each method's first split and seed. The raw "
        "backbone is what the linear probe reads: the CLS and mean patch tokens, averaged over frames.",
        ["Setup", "Embedding", ("Silhouette", "By view"), ("Silhouette", "By class"), "Cross-view top-1"],
        rows,
    )
    if len(views) < 2:
        yield "With one view there is no silhouette score or t-SNE by view."
    if not any(str(row[1]).startswith("Raw backbone") for row in rows):
        yield "For the raw backbone's row, run `tmask-cache train-probe --probe linear`."
    colourings = {"view": views, "class": list(training_counts(experiment))}
    for number, methods in enumerate(experiment.featured, 1):
        shown = {_name(method): maps[method] for method in methods if method in maps}
        for by, names in colourings.items():
            if shown and len(names) > 1:
                yield Plot(
                    f"tsne-by-{by}-{number}",
                    f"t-SNE by {by}: {methods[0].setup}",
                    f"{max(len(own.views) for own in shown.values()):,} test clips of the first split and seed. "
                    "Distances between clusters, and their sizes, carry no meaning.",
                    _scatter(shown, by, names),
                )


def _scatter(maps: dict[str, Embedded], by: str, names: list[str]) -> Figure:
    texts = [label(name) for name in names] if len(names) <= MOST_NAMED else []
    width = max(2.6, 4.4 / len(maps))
    columns = max(1, int(min(4, len(maps)) * width / (text_inches(texts or [""]) + 0.6)))
    figure, all_axes = panels(len(maps), 4, width, width, 0.19 * -(-len(texts) // columns) + 0.1)
    markers, colours = (np.array(values) for values in zip(*symbols(len(names)), strict=True))
    numbers = {name: number for number, name in enumerate(names)}
    for axes, (title, own) in zip(all_axes, maps.items(), strict=True):
        series = np.array([numbers[name] for name in (own.views if by == "view" else own.labels)])
        for marker in dict.fromkeys(markers[series]):
            chosen = markers[series] == marker
            x, y = own.vectors[chosen].T
            axes.scatter(x, y, s=9, c=colours[series][chosen], marker=marker, linewidths=0, alpha=0.85)
        axes.set_title(label(title), size=8)
        bare(axes)
    if texts:
        keys = [Line2D([], [], linestyle="", marker=m, color=c, markersize=5) for m, c in symbols(len(names))]
        figure.legend(keys, texts, loc="outside lower center", ncols=columns, fontsize=8, handletextpad=0.1)
    return figure
