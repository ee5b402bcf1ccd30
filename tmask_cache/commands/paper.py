"""`paper`: the T-Mask study from a manifest to its report."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tmask_cache.commands.paper_settings import BACKBONES, PIPELINES, QUICK, StudySettings
from tmask_cache.commands.report import build_report
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.manifest.clips import ALL_VIEWS, Manifest
from tmask_cache.manifest.store import load_manifest
from tmask_cache.settings import Compute, ProbeSettings
from tmask_cache.sweep.pipeline import Pipeline
from tmask_cache.system.files import PathLike, digest
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace

if TYPE_CHECKING:
    from tmask_cache.extract.job import Extracted
    from tmask_cache.sweep.job import SweepRun


@dataclass(frozen=True)
class Study:
    """After a dry run there is no page, and the frames and bytes are those still to encode."""

    frames: int
    bytes: int
    runs: "list[SweepRun]"
    page: Path | None
    files: list[Path]


def run_paper(
    settings: StudySettings | None = None,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    seeds: Sequence[int] = (),
    dry_run: bool = False,
    out: PathLike | None = None,
) -> Study:
    """Extract what the study needs, run its pipelines and write the report. Finished work is reused."""
    # Here, so that a report by itself loads neither PyTorch nor a decoder.
    from tmask_cache.data.clips import training_views
    from tmask_cache.sweep.job import SweepRun, run_sweep

    settings, workspace = settings or StudySettings(), Workspace(workspace)
    manifest = load_manifest(workspace)
    task, first_split = manifest.resolve(settings.task, settings.split)
    splits = manifest.splits(task) if settings.all_splits else [first_split]
    train_views = {split: training_views(manifest, task, split, settings.train_view) for split in splits}
    given = {name: value for name, value in settings.given().items() if name != "backbone"}
    training = ProbeSettings().changed(**(QUICK if settings.quick else {}))
    training = training.changed(**{name: value for name, value in given.items() if name in ProbeSettings.model_fields})
    encoding = ExtractSettings(**{name: value for name, value in given.items() if name in ExtractSettings.model_fields})

    extracted: list[Extracted] = []
    runs: list[SweepRun] = []
    for number, backbone in enumerate(dict.fromkeys(settings.backbone or BACKBONES)):
        pipelines = settings.pipeline or (PIPELINES[:1] if number else PIPELINES)
        for split, views in train_views.items():
            own = training.changed(task=task, split=split, train_view=views)
            # Before the extraction, which may take hours, so that a mistake in a pipeline shows at once.
            wanted = _expanded(pipelines, manifest, own.changed(backbone=backbone), seeds)
            log.info(f"{backbone}, split {split}: {', '.join(pipelines)}.")
            frames = encoding.changed(backbone=backbone, task=task, split=split)
            done = _extract(frames, views, workspace, compute, dry_run, settings.exclude_missing)
            extracted += done
            if dry_run and any(part.frames_needed for part in done):
                runs += [SweepRun(one.model_dump(mode="json"), "needs extraction") for one in wanted]
            else:
                own = own.changed(cache=str(done[0].cache))
                runs += run_sweep(pipelines, workspace, compute, overrides=own, seeds=seeds, dry_run=dry_run).runs
    frames_needed, size = (sum(getattr(part, name) for part in extracted) for name in ("frames_needed", "bytes_needed"))
    if dry_run:
        return Study(frames_needed, size, runs, None, [])
    log.info("Writing the report.")
    report = build_report(workspace, out=out)
    return Study(frames_needed, size, runs, report.page, report.files)


def _expanded(
    pipelines: Sequence[str], manifest: Manifest, overrides: ProbeSettings, seeds: Sequence[int]
) -> list[ProbeSettings]:
    replaced = {name: [value] for name, value in overrides.given().items()} | ({"seed": list(seeds)} if seeds else {})
    found = (settings for name in pipelines for settings in Pipeline.read(name).expand(manifest, replaced))
    return list({digest(settings.model_dump()): settings for settings in found}.values())


def _extract(
    settings: ExtractSettings,
    train_views: list[str],
    workspace: Workspace,
    compute: Compute | None,
    dry_run: bool,
    exclude_missing: bool,
) -> "list[Extracted]":
    """The training views' training and validation clips, and every view's test clips."""
    from tmask_cache.extract.job import IncompleteExtraction, extract_tokens

    manifest = load_manifest(workspace)
    # Naming a view insists on its videos, while "all" passes over views of Drive&Act that were not downloaded.
    test_views = [ALL_VIEWS, *(view for view in train_views if view not in manifest.view_names([ALL_VIEWS]))]
    done: list[Extracted] = []
    for views, parts in ((train_views, ["train", "val"]), (test_views, ["test"])):
        own = settings.changed(view=views, part=parts)
        if done and not dry_run:
            own = own.changed(cache=str(done[0].cache))
        try:
            done.append(extract_tokens(own, workspace, compute, dry_run=dry_run))
        except IncompleteExtraction as error:
            if not exclude_missing:
                raise
            log.info(str(error))
            done.append(error.result)
    return done
