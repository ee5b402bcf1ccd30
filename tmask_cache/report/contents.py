"""The report's table of contents. To add a section, write a function that yields its blocks and list it here."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import DEFAULT, Manifest
from tmask_cache.report.experiment import Experiment
from tmask_cache.report.methods import grouped
from tmask_cache.report.records import comparable, sound_runs
from tmask_cache.report.render.document import Block, Chapter, Section, Table
from tmask_cache.report.render.page import write_report
from tmask_cache.report.render.plots import house_style
from tmask_cache.report.sections.ablations import ablations_section
from tmask_cache.report.sections.accuracy import accuracy_section
from tmask_cache.report.sections.classes import classes_section
from tmask_cache.report.sections.differences import differences_section
from tmask_cache.report.sections.embeddings import embeddings_section
from tmask_cache.report.sections.layers import layers_section
from tmask_cache.report.sections.masks import masks_section, threshold_section
from tmask_cache.report.sections.provenance import provenance_section
from tmask_cache.report.sections.published import published_section
from tmask_cache.report.sections.shortcuts import shortcuts_section
from tmask_cache.report.sections.tasks import tasks_section
from tmask_cache.report.sections.transdarc import transdarc_section
from tmask_cache.report.sections.views import views_section
from tmask_cache.report.suggestions import suggested
from tmask_cache.runs.current import Present
from tmask_cache.workspace import Workspace

SECTIONS: dict[str, Callable[[Experiment], Iterable[Block]]] = {
    "Accuracy": accuracy_section,
    "Layers": layers_section,
    "Does the mask help?": differences_section,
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
    unused: dict[str, str]
    """Why each of these runs is in no table."""


def read_records(workspace: Workspace) -> Records:
    present = Present(workspace)
    manifest, (sound, unsound) = present.manifest, sound_runs(present)
    if not sound and not unsound:
        raise UserError(
            f"{workspace.root} has no finished run to report on. Make one with train-probe or paper. "
            f"{suggested(workspace, 'info')} shows what is ready."
        )
    runs, unused = comparable(sound, workspace)
    groups = grouped(runs, lambda run: (run.identity.task, tuple(sorted(run.identity.train_view))))
    order = sorted(groups, key=lambda key: (key[0] != manifest.default_task, key))
    experiments = [Experiment(workspace, manifest, groups[key], sound) for key in order]
    used = {run.name for experiment in experiments for method in experiment.methods for run in method.candidates}
    for run in (run for run in runs if run.name not in used):
        unused.setdefault(run.name, "Its settings diverged on another seed." if run.validation else _NO_CHOICE)
    unused = dict(sorted((unsound | unused).items()))
    if not used:
        reasons = some((f"{name}: {reason}" for name, reason in unused.items()), separator="\n  ")
        raise UserError(f"No run in {workspace.root} can be reported on:\n  {reasons}")
    return Records(manifest, [experiment for experiment in experiments if experiment.methods], unused)


def write_records(records: Records, folder: Path, notices: Sequence[str] = (), overwrite: bool = False) -> list[Path]:
    """Each task and choice of training views is a chapter, and only the table of label sets spans two."""
    chapters, several, notices = [], len(records.experiments) > 1, list(notices)
    with house_style():
        for number, same in enumerate(grouped(records.experiments, lambda e: tuple(e.train_views)).values(), 1):
            if blocks := list(tasks_section(same)):
                title = f"Trained on {', '.join(same[0].train_views)}, all tasks"
                chapters.append(Chapter(title, f"all-{number}-", [Section("Label sets", blocks)]))
        for number, experiment in enumerate(records.experiments, 1):
            sections = [Section(title, shown) for title, fill in SECTIONS.items() if (shown := list(fill(experiment)))]
            task = "" if experiment.task == DEFAULT else f", task {experiment.task}"
            title = f"Trained on {', '.join(experiment.train_views)}{task}"
            chapters.append(Chapter(title, f"{number}-" * several, sections))
        if records.unused:
            notices.append(f"Runs that could not be used: {len(records.unused):,}. They are listed at the end.")
            caption, rows = "They are still in the workspace.", list(records.unused.items())
            table = Table("unused-runs", "Runs that are in no table", caption, ["Run", "Reason"], rows, grouped=False)
            chapters.append(Chapter("Left out", "", [Section("Unused runs", [table])]))
        return write_report(folder, f"T-Mask study: {records.manifest.root.name}", notices, chapters, overwrite)
