"""Runs that also trained on unlabelled footage of other cameras. They are in no other table."""

from collections.abc import Iterator

from tmask_cache.errors import some
from tmask_cache.report.experiment import Experiment, estimated
from tmask_cache.report.methods import Method
from tmask_cache.report.render.document import Block, Cell, Table
from tmask_cache.report.sections.untrimmed import untrimmed_section
from tmask_cache.runs.adaptation import base_of
from tmask_cache.runs.pooling import Pool, caution
from tmask_cache.runs.record import Run


def _base(experiment: Experiment, method: Method) -> list[Run]:
    """The very runs that were adapted, whose tuned values need not be those chosen for their method."""
    bases = (base_of(experiment.sound[run.name], experiment.sound.values()) for run in method.runs)
    found = [base for base in bases if base and base.test]
    return found if len(found) == len(method.runs) else []


def adapted_section(experiment: Experiment) -> Iterator[Block]:
    rows: list[list[Cell]] = []
    alone, scores = [], []
    for method in experiment.adapted:
        pools = Pool.aligned(method.runs, _base(experiment, method), experiment.outcomes)
        after, before = pools or (experiment.pool(method.runs), None)
        alone += [] if before else [method.title]
        roles = dict.fromkeys(method.identity.adapted_view, "Adapted to")
        roles |= dict.fromkeys(experiment.train_views, "Trained on")
        for role in ("Trained on", "Adapted to", "Unseen"):
            if views := [v for v in experiment.manifest.views if v in after.views and roles.get(v, "Unseen") == role]:
                how = views, "balanced", role == "Trained on"
                score = after.accuracy(*how)
                earlier = estimated(before.accuracy(*how)) if before else None
                gain = estimated((after - before).difference(*how)) if before else None
                rows.append([method.title, f"{role}: {', '.join(views)}", earlier, estimated(score), gain])
                scores.append(score)
    if rows:
        yield Table(
            "adapted",
            "Before and after adapting",
            "These runs saw unlabelled footage of the views that they were adapted to, so this is not the paper's "
            "protocol, and they are in no other table of scores. Balanced accuracy in percent, with any folds pooled "
            f"and the 95% interval over people. {caution(scores)}",
            ["Method", "Views", "Before", "After", "Gain"],
            rows,
        )
    yield from untrimmed_section(experiment.adapted, experiment.manifest, "adapted-untrimmed")
    if alone:
        yield f"The run that was adapted is removed or left out for {some(alone, separator=' / ')}."
