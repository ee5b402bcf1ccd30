"""What the quicker ways of training cost in accuracy: tempo against STEP, and sampled queries against exact ones."""

from collections.abc import Iterator

from tmask_cache.report.experiment import Experiment
from tmask_cache.report.methods import method_key
from tmask_cache.report.render.document import Block
from tmask_cache.report.sections.differences import compare, verdict_blocks


def shortcuts_section(experiment: Experiment) -> Iterator[Block]:
    probes = [method for method in experiment.headline if method.first.kind == "probe"]
    tempos = [method for method in probes if method.identity.probe == "tempo"]
    sampled = [method for method in probes if method.identity.train_queries]
    exact = [method for method in probes if not method.identity.train_queries]
    for stem, subject, quick, setting, baselines, named in (
        ("tempo", "Tempo", tempos, "probe", [method for method in exact if method.identity.probe == "step"], "STEP"),
        ("queries", "Sampling", sampled, "train_queries", exact, "the same probe"),
    ):
        keyed, compared = {method_key(baseline.first, setting): baseline for baseline in baselines}, []
        for method in quick:
            if baseline := keyed.get(method_key(method.first, setting)):
                compared += compare(experiment, method, baseline.runs)
        if compared:
            yield f"The baseline here is {named}, trained exactly and with the same mask."
            yield from verdict_blocks(compared, stem, subject)
