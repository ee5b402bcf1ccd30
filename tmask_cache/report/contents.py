"""The report's table of contents. To add a section, write a function that yields its blocks and list it here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import DEFAULT, Manifest
from tmask_cache.manifest.store import load_manifest
from tmask_cache.report.experiment import Experiment
from tmask_cache.report.methods import grouped
from tmask_cache.report.records import sort_out
from tmask_cache.report.render.document import Block, Chapter, Section
from tmask_cache.report.render.page import write_report
from tmask_cache.report.render.plots import house_style
from tmask_cache.report.sections.ablations import ablations_section
from tmask_cache.report.sections.accuracy import accuracy_section
from tmask_cache.report.sections.classes import classes_section
from tmask_cache.report.sections.differences import differences_section
from tmask_cache.report.sections.embeddings import embeddings_section
from tmask_cache.report.sections.masks import masks_section, threshold_section
from tmask_cache.report.sections.provenance import provenance_section, unused_table
from tmask_cache.report.sections.published import published_section
from tmask_cache.report.sections.shortcuts import shortcuts_section
from tmask_cache.report.sections.tasks import tasks_section
from tmask_cache.report.sections.transdarc import transdarc_section
from tmask_cache.report.sections.views import views_section
from tmask_cache.runs.record import Run, list_runs
from tmask_cache.workspace import Workspace

SECTIONS: dict[str, Callable[[Experiment], Iterable[Block]]] = {
    "Accuracy": accuracy_section,
    "Does T-Mask help?": differences_section,
    "Quicker training": shortcuts_section,
    "TransDARC": transdarc_section,
    "Beside the paper": published_section,
    "Views": views_section,
    "Classes": classes_section,
    "Embeddings": embeddings_section,
    "Ablations": ablations_section,
    "The threshold": threshold_section,
    "Where the mask falls": masks_section,
    "How this was made": provenance_section,
}
_NO_CHOICE = "Its method has several tuned values, and no validation clips to choose by."


@dataclass(frozen=True)
class Records:
    manifest: Manifest
    experiments: list[Experiment]
    unused: list[tuple[Run, str]]


def read_records(workspace: Workspace) -> Records:
    manifest, runs = load_manifest(workspace), list_runs(workspace)
    if not runs:
        raise UserError(
            f"{workspace.root} has no finished run to report on. Run `tmask-cache train-probe` or `tmask-cache paper`."
        )
    current, unused = sort_out(runs, manifest)
    groups = grouped(current, lambda run: (run.settings["task"], tuple(sorted(run.settings["train_view"]))))
    order = sorted(groups, key=lambda key: (key[0] != manifest.default_task, key))
    experiments = [Experiment(workspace, manifest, groups[key]) for key in order]
    used = {run.name for own in experiments for method in own.methods for run in method.candidates}
    for run in current:
        if run.status == "done" and run.name not in used:
            unused.append((run, _NO_CHOICE if run.validation is None else "Its settings diverged on another seed."))
    if not used:
        reasons = some((f"{run.name}: {reason}" for run, reason in unused), separator="\n  ")
        raise UserError(f"No run in {workspace.root} can be reported on:\n  {reasons}\nTrain or evaluate them again.")
    return Records(manifest, [own for own in experiments if own.methods], unused)


def write_records(records: Records, folder: Path, notices: Sequence[str] = ()) -> list[Path]:
    """Each task and choice of training views is a chapter, and only the table of label sets spans two."""
    chapters, several, notices = [], len(records.experiments) > 1, list(notices)
    with house_style():
        for number, same in enumerate(grouped(records.experiments, lambda own: tuple(own.train_views)).values(), 1):
            if blocks := list(tasks_section(same)):
                title = f"Trained on {', '.join(same[0].train_views)}, all tasks"
                chapters.append(Chapter(title, f"all-{number}-", [Section("Label sets", blocks)]))
        for number, experiment in enumerate(records.experiments, 1):
            sections = [Section(title, own) for title, fill in SECTIONS.items() if (own := list(fill(experiment)))]
            task = "" if experiment.task == DEFAULT else f", task {experiment.task}"
            title = f"Trained on {', '.join(experiment.train_views)}{task}"
            chapters.append(Chapter(title, f"{number}-" * several, sections))
        if records.unused:
            notices.append(f"Runs that could not be used: {len(records.unused):,}. They are listed at the end.")
            chapters.append(Chapter("Left out", "", [Section("Unused runs", [unused_table(records.unused)])]))
        return write_report(folder, f"T-Mask study: {records.manifest.root.name}", notices, chapters)
