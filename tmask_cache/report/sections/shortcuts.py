"""What the quicker ways of training cost in accuracy: tempo against STEP, and sampled queries against exact ones."""

from collections.abc import Iterator
from typing import Any

from tmask_cache.report.experiment import Experiment
from tmask_cache.report.methods import Method
from tmask_cache.report.records import own_settings
from tmask_cache.report.render.document import Block
from tmask_cache.report.sections.differences import compare, verdict_blocks
from tmask_cache.runs.identity import TUNED

# Each table's file stem, its subject, and the settings in which the baseline differs.
_SHORTCUTS: list[tuple[str, str, dict[str, Any]]] = [
    ("tempo", "Tempo", {"probe": "step"}),
    ("queries", "Sampling", {"train_queries": None}),
]


def _fixed(method: Method) -> dict[str, Any]:
    return own_settings(method.first, *TUNED, "seed", "split")


def _stem(method: Method) -> str | None:
    settings = method.first.settings
    return "tempo" if settings["probe"] == "tempo" else "queries" if settings.get("train_queries") else None


def shortcuts_section(experiment: Experiment) -> Iterator[Block]:
    probes = [method for method in experiment.headline if method.first.kind == "probe"]
    for stem, subject, plain in _SHORTCUTS:
        compared = [
            own
            for method in probes
            for baseline in probes
            if _stem(method) == stem and _fixed(baseline) == _fixed(method) | plain
            for own in compare(experiment, method, *experiment.matched(baseline.runs, method.runs))
        ]
        if compared:
            baseline_name = "STEP" if stem == "tempo" else "the same probe"
            yield f"The baseline here is {baseline_name}, trained exactly and with the same mask."
            yield from verdict_blocks(compared, stem, subject)
