"""What joining the cameras of each event gains over the best single view."""

from collections.abc import Iterator, Sequence

from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import Manifest
from tmask_cache.report.experiment import estimated
from tmask_cache.report.methods import Method
from tmask_cache.report.render.document import Block, Cell, Table
from tmask_cache.runs.fusion import fused_outcomes
from tmask_cache.runs.outcomes import COLUMNS, Outcomes
from tmask_cache.runs.pooling import Difference, Pool, caution
from tmask_cache.runs.record import Run
from tmask_cache.runs.scores import part_of


def _outcomes(run: Run) -> tuple[Outcomes, Outcomes, Outcomes]:
    """Each clip's own, each clip's with its event's logits, and each event's once."""
    clips = part_of(run.predictions(COLUMNS), "test")
    return Outcomes.of(clips, run.classes), *fused_outcomes(clips, run.classes)


def _cells(method: Method) -> tuple[list[Cell], Difference]:
    read = {run.name: _outcomes(run) for run in method.runs}
    own, fused, events = (Pool.of_runs(method.runs, lambda run, n=n: read[run.name][n]) for n in range(3))  # type: ignore[misc]
    best = max(own.views, key=lambda view: own.score([view]))
    scores = [events.accuracy(events.views, metric, together=True) for metric in ("balanced", "top1")]
    gain = (fused - own).difference([best])
    single: list[Cell] = [best, *(estimated(pool.accuracy([best])) for pool in (own, fused)), estimated(gain)]
    return [len(events.table), *(estimated(score) for score in scores), *single], gain


def fused_section(methods: Sequence[Method], manifest: Manifest) -> Iterator[Block]:
    rows, gains, refusals = [], [], set()
    for method in methods if manifest.table["event"].null_count < len(manifest.table) else ():
        try:
            if all(run.test and len(run.test.views) > 1 for run in method.runs):
                cells, gain = _cells(method)
                rows.append([method.setup, method.name, *cells])
                gains.append(gain)
        except UserError as error:
            refusals.add(str(error))
    if rows:
        fused = [("Fused", name) for name in ("Events", "Balanced", "Top-1")]
        single = [("On the best single view's events", name) for name in ("View", "Alone", "Fused", "Gain")]
        yield Table(
            "fused",
            "Fused cameras against the best single view",
            "In percent, with any folds pooled and the 95% interval. An event's logits are the mean over its "
            "cameras, trained on or not. The gain is in balanced accuracy, on the events that the best view filmed. "
            f"That view is picked on these test clips, which flatters it. {caution(gains)}",
            ["Setup", "Method", *fused, *single],
            rows,
        )
    yield from sorted(refusals)[:1]
