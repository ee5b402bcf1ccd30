"""The report's table of contents. To add a section, write a function that yields its blocks and list it here."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from tmask_cache.manifest.clips import DEFAULT
from tmask_cache.report.experiment import Experiment
from tmask_cache.report.matrix import Matrix
from tmask_cache.report.methods import grouped
from tmask_cache.report.patterns import described
from tmask_cache.report.render.document import Block, Chapter, Section, Table
from tmask_cache.report.render.page import write_report
from tmask_cache.report.render.plots import house_style
from tmask_cache.report.sections.ablations import ablations_section
from tmask_cache.report.sections.accuracy import accuracy_section
from tmask_cache.report.sections.adapted import adapted_section
from tmask_cache.report.sections.cameras import cameras_section
from tmask_cache.report.sections.classes import classes_section
from tmask_cache.report.sections.curves import curves_section
from tmask_cache.report.sections.differences import differences_section
from tmask_cache.report.sections.embeddings import embeddings_section
from tmask_cache.report.sections.fused import fused_section
from tmask_cache.report.sections.layers import layers_section
from tmask_cache.report.sections.masks import masks_section, threshold_section
from tmask_cache.report.sections.provenance import provenance_section
from tmask_cache.report.sections.published import published_section
from tmask_cache.report.sections.shortcuts import shortcuts_section
from tmask_cache.report.sections.shots import shots_section
from tmask_cache.report.sections.tasks import tasks_section
from tmask_cache.report.sections.transdarc import transdarc_section
from tmask_cache.report.sections.untrimmed import untrimmed_section
from tmask_cache.report.sections.views import views_section
from tmask_cache.report.study import Records
from tmask_cache.report.suggestions import suggested

SECTIONS: dict[str, Callable[[Experiment], Iterable[Block]]] = {
    "Accuracy": accuracy_section,
    "Layers": layers_section,
    "Few-shot": shots_section,
    "Does the mask help?": differences_section,
    "Quicker training": shortcuts_section,
    "TransDARC": transdarc_section,
    "Beside the paper": published_section,
    "Views": views_section,
    "Fused cameras": lambda experiment: fused_section(experiment.headline, experiment.manifest),
    "Whole videos": lambda experiment: untrimmed_section(experiment.methods, experiment.manifest),
    "Classes": classes_section,
    "Embeddings": embeddings_section,
    "Ablations": ablations_section,
    "The threshold": threshold_section,
    "Where the mask falls": masks_section,
    "Training": lambda experiment: curves_section(experiment.headline),
}


def _sections(found: dict[str, Iterable[Block]]) -> list[Section]:
    return [Section(title, shown) for title, blocks in found.items() if (shown := list(blocks))]


def _task(experiment: Experiment) -> str:
    return "" if experiment.task == DEFAULT else f", task {experiment.task}"


def _chapter(experiment: Experiment, prefix: str) -> Chapter:
    sections = {title: fill(experiment) for title, fill in SECTIONS.items() if experiment.methods}
    sections["Adapted to a new camera"] = adapted_section(experiment)
    sections["How this was made"] = provenance_section([*experiment.methods, *experiment.adapted])
    return Chapter(f"Trained on {', '.join(experiment.train_views)}{_task(experiment)}", prefix, _sections(sections))


def _across_cameras(found: list[Matrix], told: list[Experiment], prefix: str) -> Chapter:
    """It stands for the chapters of the experiments in `told`, so it also has the gist of those."""
    sections: dict[str, Iterable[Block]] = {"Train by test": cameras_section(found)}
    if rows := [row for matrix in found for row in matrix.rows if row.experiment in told]:
        methods, pattern = [row.method for row in rows], f"train_view={described(rows[0].method.first)['train_view']}"
        more = suggested(told[0].workspace, "report", runs=pattern, out=told[0].workspace.root / "report-one-view")
        # Also of the views that have a chapter of their own, or they would seem to be missing here.
        every = [row.method for matrix in found for row in matrix.rows]
        sections["Fused cameras"] = fused_section(every, told[0].manifest)
        sections["Whole videos"] = untrimmed_section(every, told[0].manifest)
        sections["Training"] = curves_section(every)
        sections["How this was made"] = [
            f"For one row's classes, embeddings and masks, select its runs, as in {more}.",
            *provenance_section(methods),
        ]
    return Chapter(f"Across cameras{_task(found[0].rows[0].experiment)}", prefix, _sections(sections))


def _chapters(records: Records) -> Iterator[Chapter]:
    across, own = records.across_cameras, records.with_chapters
    for number, (found, told) in enumerate(across, 1):
        yield _across_cameras(found, told, f"views-{number}-" * (len(across) + len(own) > 1))
    for number, same in enumerate(grouped(own, lambda experiment: tuple(experiment.train_views)).values(), 1):
        if sections := _sections({"Label sets": tasks_section(same)}):
            yield Chapter(f"Trained on {', '.join(same[0].train_views)}, all tasks", f"all-{number}-", sections)
    for number, experiment in enumerate(own, 1):
        yield _chapter(experiment, f"{number}-" * (len(own) > 1))


def write_records(records: Records, folder: Path, notices: Sequence[str] = (), overwrite: bool = False) -> list[Path]:
    """Each task and choice of training views is a chapter, but a sweep over the cameras is one for all its views."""
    with house_style():
        chapters, notices = list(_chapters(records)), list(notices)
        if records.unused:
            notices.append(f"Runs that could not be used: {len(records.unused):,}. They are listed at the end.")
            caption, rows = "They are still in the workspace.", list(records.unused.items())
            table = Table("unused-runs", "Runs that are in no table", caption, ["Run", "Reason"], rows, grouped=False)
            chapters.append(Chapter("Left out", "", [Section("Unused runs", [table])]))
        return write_report(folder, f"T-Mask study: {records.manifest.root.name}", notices, chapters, overwrite)
