"""`paper`: the T-Mask study from a manifest to its report."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from tmask_cache.cache.settings import PIXELS
from tmask_cache.commands.paper_baselines import Baselines, Cost
from tmask_cache.commands.paper_settings import BACKBONES, PIPELINES, QUICK, StudySettings
from tmask_cache.commands.report import build_report
from tmask_cache.data.selection import training_views
from tmask_cache.errors import UserError
from tmask_cache.extract.job import Extracted, IncompleteExtraction, extract_tokens
from tmask_cache.extract.regions import resolve_regions
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.finetune.settings import FinetuneSettings
from tmask_cache.manifest.clips import ALL_VIEWS
from tmask_cache.manifest.store import load_manifest
from tmask_cache.settings import Compute, ProbeSettings
from tmask_cache.sweep.job import OfRuns, SweepRun, run_sweep
from tmask_cache.sweep.pipeline import expand_pipelines
from tmask_cache.system.files import PathLike
from tmask_cache.system.progress import log
from tmask_cache.system.records import result
from tmask_cache.train.tensorboard import require_tensorboard
from tmask_cache.workspace import Workspace


@result
class Study(OfRuns):
    """After a dry run there is no page, and the frames and bytes are those still to encode."""

    frames: int
    bytes: int
    runs: list[SweepRun]
    page: Path | None
    files: list[Path]
    baselines: Cost | None = None
    """Of a dry run with baselines."""


def run_paper(
    settings: StudySettings | None = None,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    seeds: Sequence[int] = (),
    dry_run: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
    tensorboard: bool = False,
) -> Study:
    """Extract what the study needs, run its pipelines and write the report. Finished work is reused."""
    settings, workspace = settings or StudySettings(), Workspace(workspace)
    manifest = load_manifest(workspace)
    task, splits = manifest.resolve_all(settings.task, settings.splits)
    if tensorboard:
        require_tensorboard()
    train_views = {split: training_views(manifest, task, split, settings.train_view) for split in splits}
    given = {name: value for name, value in settings.given().items() if name not in ("backbone", "layer")}
    training = ProbeSettings().changed(**(QUICK if settings.quick else {}))
    training = training.changed(**{name: value for name, value in given.items() if name in ProbeSettings.model_fields})
    encoding = ExtractSettings(**{name: value for name, value in given.items() if name in ExtractSettings.model_fields})
    backbones, layers = tuple(dict.fromkeys(settings.backbone or BACKBONES)), tuple(dict.fromkeys(settings.layer))
    # Without a layer the study is the paper's, whichever layers the workspace has.
    encoding = resolve_regions(manifest, encoding).changed(backbone=backbones, layer=layers or None, task=task)
    pipelines = {
        name: settings.pipeline or (PIPELINES if name == backbones[0] else PIPELINES[:1]) for name in backbones
    }
    studied = list(itertools.product(backbones, layers or [None]))
    baselines = Baselines(settings, encoding, workspace, dry_run) if settings.baselines else None
    if baselines:  # Each frame is then decoded once, for the tokens and the pixels alike.
        encoding = encoding.changed(backbone=(*backbones, PIXELS))

    extracted: list[Extracted] = []
    runs: list[SweepRun] = []
    for split, views in train_views.items():
        on_split = training.changed(task=task, split=split, train_view=views)
        # Before the extraction, which may take hours, so that a mistake in a pipeline shows at once.
        wanted = {
            name: expand_pipelines(pipelines[name], manifest, on_split.changed(backbone=name), seeds)
            for name in backbones
        }
        if not layers and any(one.layer for listed in wanted.values() for one in listed):
            raise UserError("A pipeline names layers. Give them to `paper` as --layer N, or run it with `sweep`.")
        if any(isinstance(one, FinetuneSettings) for listed in wanted.values() for one in listed):
            raise UserError("A pipeline names networks. Run it with `sweep`, or give `paper` --baselines.")
        done = _extract(encoding.changed(split=split), views, workspace, compute, dry_run, settings.exclude_missing)
        extracted += done
        if len(done[0].caches) < len(studied) + bool(baselines):
            raise UserError(f"Some of {', '.join(backbones)} are the same model. Give each model once.")
        for (backbone, layer), cache in zip(studied, done[0].caches, strict=False):
            log.info(
                f"{backbone}{f', layer {layer}' if layer else ''}, split {split}: {', '.join(pipelines[backbone])}."
            )
            if dry_run and any(cache in part.unfilled for part in done):
                planned = expand_pipelines(
                    pipelines[backbone], manifest, on_split.changed(backbone=backbone, layer=layer), seeds
                )
                runs += [SweepRun(one.model_dump(mode="json"), "needs extraction") for one in planned]
            else:
                overrides = on_split.changed(cache=str(cache), layer=None)
                swept = run_sweep(
                    pipelines[backbone],
                    workspace,
                    compute,
                    overrides=overrides,
                    seeds=seeds,
                    dry_run=dry_run,
                    tensorboard=tensorboard,
                )
                runs += swept.runs
        if baselines:
            runs += baselines.run(on_split, done, compute, seeds, tensorboard)
    frames_needed, size = (sum(getattr(part, name) for part in extracted) for name in ("frames_needed", "bytes_needed"))
    if dry_run:
        return Study(frames_needed, size, runs, None, [], baselines.cost if baselines else None)
    log.info("Writing the report.")
    report = build_report(workspace, out=out, overwrite=overwrite)
    return Study(frames_needed, size, runs, report.page, report.files)


def _extract(
    settings: ExtractSettings,
    train_views: list[str],
    workspace: Workspace,
    compute: Compute | None,
    dry_run: bool,
    exclude_missing: bool,
) -> list[Extracted]:
    """The training views' training and validation clips, and every view's test clips."""
    manifest = load_manifest(workspace)
    # Naming a view insists on its videos, while "all" passes over views of Drive&Act that were not downloaded.
    test_views = [ALL_VIEWS, *(view for view in train_views if view not in manifest.view_names([ALL_VIEWS]))]
    done: list[Extracted] = []
    for views, parts in ((train_views, ["train", "val"]), (test_views, ["test"])):
        try:
            done.append(extract_tokens(settings.changed(view=views, part=parts), workspace, compute, dry_run=dry_run))
        except IncompleteExtraction as error:
            if not exclude_missing:
                raise
            log.info(str(error))
            done.append(error.result)
    return done
