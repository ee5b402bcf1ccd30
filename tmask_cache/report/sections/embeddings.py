"""How far each probe's embeddings still cluster by camera: silhouette scores and t-SNE."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow.compute as pc
from sklearn.metrics import silhouette_score

from tmask_cache.manifest.clips import flags
from tmask_cache.report.experiment import Experiment, by_validation
from tmask_cache.report.methods import Method, grouped
from tmask_cache.report.render.document import Block, Cell, Number, Plot, Table
from tmask_cache.report.render.tsne import CAVEAT, FEWEST_POINTS, MOST_POINTS, Map, map_figure, tsne
from tmask_cache.report.sections.classes import training_counts
from tmask_cache.report.suggestions import training
from tmask_cache.runs.predictions import vectors
from tmask_cache.system.progress import progress

SILHOUETTE_CLIPS = 3000


def silhouette(embeddings: np.ndarray, groups: np.ndarray) -> float | None:
    """Euclidean. None where it is not defined: with one group, or one clip in each."""
    return float(silhouette_score(embeddings, groups)) if 1 < len(set(groups)) < len(groups) else None


def _name(method: Method) -> str:
    linear = method.first.kind == "probe" and method.identity.probe == "linear"
    return method.name.replace("Linear", "Raw backbone", 1) if linear else method.name


def _embedded(experiment: Experiment, method: Method, views: Sequence[str]) -> tuple[np.ndarray, ...] | None:
    """Test clips' embeddings, views and labels, in a seeded random order so that the first few are a sample."""
    if method.first.kind == "calibrated" and method.first.cache_fingerprint:
        return None  # Its embeddings are its base probe's.
    table, scored = method.first.predictions(["part", "embedding"]), experiment.outcomes(method.first)
    if "embedding" not in table.column_names or not set(views) <= set(scored.views):
        return None
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(scored.within(views)))[:SILHOUETTE_CLIPS]
    rows = np.flatnonzero(flags(pc.equal(table["part"], "test")))[chosen]
    return vectors(table.take(rows), "embedding"), scored.views[chosen], scored.labels[chosen]


def _figures(experiment: Experiment) -> list[tuple[str, dict[str, Method]]]:
    """Each figure's title and panels: the featured probes, and then each network's best on validation clips."""
    probes = [methods for methods in experiment.featured if not any(m.first.kind == "finetuned" for m in methods)]
    figures = [(methods[0].setup, {_name(method): method for method in methods}) for methods in probes]
    whole = (m for m in experiment.headline if all(scope.covers(m.first) for scope in experiment.scopes))
    networks = grouped((m for m in whole if m.first.kind == "finetuned"), lambda m: m.identity.probe)
    best = (by_validation(methods)[0] for methods in networks.values())
    panels = {f"{m.name}, {m.facts['backbone']} {m.facts['network']}": m for m in best}
    return figures + [("networks", panels)] * bool(panels)


def embeddings_section(experiment: Experiment) -> Iterator[Block]:
    views = [view for view in experiment.views if any(view in scope.views for scope in experiment.scopes)]
    figures = _figures(experiment)
    drawn = [method for _, panels in figures for method in panels.values()]
    rows: list[list[Cell]] = []
    maps: dict[Method, dict[str, Map]] = {}
    with progress("Mapping embeddings", len(experiment.headline), "methods") as advance:
        for method in experiment.headline:
            if sample := _embedded(experiment, method, views):
                embeddings, series = sample[0], {"view": sample[1], "class": sample[2]}
                scores = (silhouette(embeddings, groups) for groups in series.values())
                top1 = experiment.accuracy([method.first], experiment.cross, "top1")
                cells = (None if score is None else Number(score, digits=4) for score in scores)
                rows.append([method.setup, _name(method), *cells, top1])
                if method in drawn and len(embeddings) >= FEWEST_POINTS:
                    points = tsne(embeddings[:MOST_POINTS])
                    maps[method] = {by: Map(points, names[:MOST_POINTS]) for by, names in series.items()}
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
        varied = dict.fromkeys(("probe_option", "mask", "mask_option", "lr")) | {"probe": "linear"}
        linear = training(experiment, experiment.lead.first, "train-probe", **varied)
        yield f"The raw backbone's row needs a linear probe.{linear}"
    colourings = {"view": views, "class": list(training_counts(experiment))}
    for number, (title, panels) in enumerate(figures, 1):
        for by, names in colourings.items():
            shown = {name: maps[method][by] for name, method in panels.items() if method in maps}
            if shown and len(names) > 1:
                yield Plot(
                    f"tsne-by-{by}-{number}",
                    f"t-SNE by {by}: {title}",
                    f"{max(len(one.points) for one in shown.values()):,} test clips of the first split and seed. "
                    + CAVEAT,
                    map_figure(shown, names),
                )
