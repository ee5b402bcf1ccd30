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
    picks = {m: splits_of(r for r in m.candidates if r.name in experiment.chosen) for ms in ladders for m in ms}
    chosen = {method: splits and f"in split {splits}" for method, splits in picks.items()}
    caption = "In each split, the layer is chosen by balanced accuracy on validation clips, never by a test figure."
    figure, all_axes = panels(min(len(ladders), _MOST_PANELS), 2, 4.8, 2.8, 0.3)
    keys: dict[str, Any] = {}
    for axes, methods in zip(all_axes, ladders, strict=False):
        lines = {"Validation": [validation(method.runs, "balanced") for method in methods]}
        lines |= {s.name: [experiment.accuracy(m.runs, s, "balanced") for m in methods] for s in experiment.scopes}
        layers = [method.layer or 0 for method in methods]
        step = (layers[-1] - layers[0]) / 70  # Side by side, so that equal scores do not hide each other.
        for n, (name, scores) in enumerate(lines.items()):
            keys |= {name: series(axes, [x + (n - 1) * step for x in layers], scores, n)} if any(scores) else {}
        for x in (method.layer or 0 for method in methods if chosen[method]):
            keys["Chosen"] = axes.axvspan(x - 2 * step, x + 2 * step, color="#fbe7b5", zorder=0)
        axes.sharey(all_axes[0])
        axes.set(xlabel="Layer", ylabel="Balanced accuracy (%)", xticks=layers)
        axes.set_title("\n".join(map(label, _title(methods[0]).split("; ", 1))))
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=4, fontsize=8)
    rest = " Further methods are in the table." * (len(ladders) > _MOST_PANELS)
    yield Plot("layers", "Accuracy by layer", f"{caption} Bars are one standard deviation over the runs.{rest}", figure)
    yield Table(
        "layers",
        "Accuracy by layer",
        f"In percent. {caption}",
        ["Method", "Layer", *experiment.part_columns, "Runs", "On split", "Chosen"],
        [
            [_title(methods[0]), m.layer, *experiment.part_scores(m.runs), len(m.runs), splits_of(m.runs), chosen[m]]
            for methods in ladders
            for m in methods
        ],
    )
