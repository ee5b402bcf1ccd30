"""Each method's accuracy by the backbone's layer."""

from collections.abc import Iterator
from typing import Any

from tmask_cache.report.experiment import Experiment, validation
from tmask_cache.report.methods import Method, at_any_layer, grouped, method_key, splits_of
from tmask_cache.report.render.document import Block, Plot, Table
from tmask_cache.report.render.plots import label, panels, series

_MOST_PANELS = 12


def _title(method: Method) -> str:
    return (
        f"{method.name}; {', '.join(words for name, words in method.facts.items() if name not in ('layer', 'cache'))}"
    )


def layers_section(experiment: Experiment) -> Iterator[Block]:
    found = grouped(experiment.headline, lambda m: (method_key(m.first, "cache"), at_any_layer(m.first)))
    if not (ladders := [methods for methods in found.values() if len(methods) > 1]):
        return
    chosen = {m: splits_of(r for r in m.candidates if r.name in experiment.chosen) for ms in ladders for m in ms}
    caption = "In each split, the layer is chosen by balanced accuracy on validation clips, never by a test figure."
    figure, all_axes = panels(min(len(ladders), _MOST_PANELS), 3, 5 if len(ladders) == 1 else 3.7, 2.8, 0.3)
    keys: dict[str, Any] = {}
    for axes, methods in zip(all_axes, ladders, strict=False):
        lines = {"Validation": [validation(method.runs, "balanced") for method in methods]}
        lines |= {s.name: [experiment.accuracy(m.runs, s, "balanced") for m in methods] for s in experiment.scopes}
        layers = [method.layer or 0 for method in methods]
        keys |= {name: series(axes, layers, scores, n) for n, (name, scores) in enumerate(lines.items()) if any(scores)}
        for layer in (method.layer or 0 for method in methods if chosen[method]):
            keys["Chosen on validation"] = axes.axvline(layer, color="#fbe7b5", linewidth=12, zorder=0)
        axes.set(xlabel="Layer", ylabel="Balanced accuracy (%)", xticks=layers, xmargin=0.08)
        axes.set_title("\n".join(map(label, _title(methods[0]).split("; ", 1))))
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=4, fontsize=8, columnspacing=1)
    yield Plot("layers", "Accuracy by layer", f"{caption} Bars are one standard deviation over the runs.", figure)
    yield Table(
        "layers",
        "Accuracy by layer",
        f"In percent. {caption}",
        ["Method", "Layer", *experiment.part_columns, "Runs", "On split", "Chosen for split"],
        [
            [_title(methods[0]), m.layer, *experiment.part_scores(m.runs), len(m.runs), splits_of(m.runs), chosen[m]]
            for methods in ladders
            for m in methods
        ],
    )
