"""The threshold's effect, and T-Mask against a random mask that removes as much."""

from collections.abc import Iterator, Sequence

from tmask_cache.report.experiment import PART_METRICS, Experiment, average, masked_percent, validation
from tmask_cache.report.methods import CONTROL, NO_MASK, T_MASK, Method, grouped, in_order, mask_name, splits_of
from tmask_cache.report.render.document import Block, Cell, Heading, Number, Table
from tmask_cache.report.sections.accuracy import NEXT_TO_NOTHING
from tmask_cache.report.suggestions import training
from tmask_cache.runs.choice import choose_on_validation
from tmask_cache.runs.record import Run


def ablations_section(experiment: Experiment) -> Iterator[Block]:
    fitted = [m for m in experiment.methods if m.first.tau is not None and m.identity.mask != CONTROL]
    t_masks = [method for method in fitted if method.identity.mask == T_MASK]

    def sweep(pipeline: str) -> str:
        run = experiment.leading([m for m in t_masks if m.first.kind == "probe"] or t_masks)[-1].first
        return training(experiment, run, "sweep", pipeline, probe=run.identity.probe, tau=None, delta=None)

    swept = [row for method in fitted for row in _thresholds(experiment, method)]
    if swept:
        yield Table(
            "thresholds",
            "Effect of the threshold",
            "In percent. The headline uses the threshold with the best balanced accuracy on validation clips, never "
            "the best test figure here. A fixed tau belongs to one backbone and sampling, so read it with the share "
            "that it masks.",
            ["Probe", "Threshold", *_columns(experiment), "Chosen for split"],
            swept,
        )
        idle = [str(row[1]) for row in swept if isinstance(row[3], Number) and row[3].value < NEXT_TO_NOTHING]
        if idle:
            yield (
                f"These mask under {NEXT_TO_NOTHING:g}% of the tokens, and so all but repeat the run without a mask: "
                f"{', '.join(dict.fromkeys(idle))}. The paper's values of tau suit Drive&Act with DINOv2-B; elsewhere, "
                "vary delta."
            )
    elif t_masks:
        yield "No probe has run at several thresholds." + sweep("delta")
    controlled = [row for method in experiment.methods for row in _masks(experiment, method)]
    if controlled:
        yield Table(
            "masking",
            "No mask, random mask and T-Mask",
            "In percent. The random mask removes as many tokens from each clip as T-Mask does. Both are shown at a "
            "threshold that both have run with, which need not be the headline's.",
            ["Probe", "Mask", *_columns(experiment)],
            controlled,
        )
    elif t_masks:
        yield "No random mask has run at T-Mask's threshold on the same clips." + sweep("masking")


def _columns(experiment: Experiment) -> list[Heading]:
    shares = (("Masked %", scope.name) for scope in experiment.scopes)
    return ["tau", *shares, "Validation", *experiment.score_columns(("Balanced", "Top-1")), "Runs", "On split"]


def _cells(experiment: Experiment, runs: Sequence[Run]) -> list[Cell]:
    tau = average(runs, lambda run: run.tau)
    return [
        tau and Number(tau.value, digits=3),
        *(masked_percent(runs, scope) if tau else None for scope in experiment.scopes),
        validation(runs, "balanced"),
        *experiment.scores(runs, PART_METRICS),
        len(runs),
        splits_of(runs),
    ]


def _threshold(run: Run) -> tuple[str, float]:
    return ("delta", run.identity.delta or 0.0) if run.identity.tau is None else ("tau", run.identity.tau)


def _thresholds(experiment: Experiment, method: Method) -> Iterator[list[Cell]]:
    tried = grouped(method.candidates, _threshold)
    if len(tried) < 2:
        return
    if baseline := experiment.sibling(method, NO_MASK):
        yield [method.title, mask_name(baseline.identity), *_cells(experiment, baseline.runs), None]
    for (name, value), candidates in sorted(tried.items()):
        if runs := in_order(choose_on_validation(candidates)):
            chosen = splits_of(run for run in method.runs if _threshold(run) == (name, value))
            yield [method.title, f"{name} {value:g}", *_cells(experiment, runs), chosen]


def _masks(experiment: Experiment, random: Method) -> Iterator[list[Cell]]:
    shared, masked = experiment.control_thresholds(random), experiment.sibling(random, T_MASK)
    if not shared or not masked:
        return

    def at(method: Method, thresholds: set[tuple[int | None, float | None]]) -> list[Run]:
        found = (run for run in method.candidates if (run.identity.split, run.tau) in thresholds)
        return in_order(choose_on_validation(found))

    masked_runs = at(masked, shared)
    sides = {random: at(random, {(run.identity.split, run.tau) for run in masked_runs}), masked: masked_runs}
    if (baseline := experiment.sibling(random, NO_MASK)) and all(experiment.matched(baseline.runs, *sides.values())):
        sides = {baseline: baseline.runs, **sides}
    for method, runs in zip(sides, experiment.matched(*sides.values()), strict=True):
        if runs:
            yield [(baseline or masked).title, mask_name(method.identity), *_cells(experiment, runs)]
