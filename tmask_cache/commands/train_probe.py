"""`train-probe` and `evaluate`."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.choice import cache_path, cache_paths
from tmask_cache.cache.layout import Layout
from tmask_cache.data.clips import Data
from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import Manifest, distinct
from tmask_cache.manifest.fingerprint import view_digests
from tmask_cache.manifest.store import load_manifest
from tmask_cache.probes.catalogue import probe_class
from tmask_cache.runs.predictions import Results, summarise
from tmask_cache.runs.record import CURVE, Run, load_run, run_workspace
from tmask_cache.settings import PARTS, Compute, DataSettings, ProbeSettings
from tmask_cache.system.files import PathLike
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.train.execution import execute, finished
from tmask_cache.train.planning import Planner
from tmask_cache.train.scoring import apply_heads, load_head, results_of, score_runs
from tmask_cache.workspace import Workspace


def train_probe(
    settings: ProbeSettings | None = None, workspace: PathLike | None = None, compute: Compute | None = None
) -> Run:
    """Train one probe from the cache and score it. A finished run is reused, and an interrupted one resumes."""
    settings, compute = settings or ProbeSettings(), compute or Compute()
    kind = probe_class(settings.probe)
    if settings.train_queries and not kind.attends_between_tokens:
        raise UserError(
            f"--train-queries is for step and self-attn. The {settings.probe} probe has no queries to sample."
        )
    if not kind.reads_patches and settings.given().keys() & {"mask", "tau", "delta"} and settings.mask != "none":
        log.info("The linear probe reads no patch tokens, so it is never masked.")
    device = choose_device(compute.device)
    plan = Planner(Workspace(workspace), device).plan(settings)
    if plan.threshold:
        log.info(f"tau {plan.tau:.4f} = mode {plan.threshold.mode:.4f} + delta {plan.settings.delta:g}")
    if finished(plan):
        log.info(f"{plan.folder.name} has these settings and is finished. Reusing it.")
    (run,) = execute([plan], device, compute.memory_gb)
    if run.status == "diverged":
        raise UserError(
            f"The probe diverged at a learning rate of {run.settings['lr']:g} and has not been scored. "
            f"Its losses are in {run.folder / CURVE}. Train again with a lower --lr."
        )
    return run


def run_data(run: Run, workspace: Workspace, cache: str | None = None, exclude_missing: bool = False) -> Data:
    """The cache and clips that a run was trained on. Any others are refused."""
    paths = [cache_path(workspace, cache)] if cache else cache_paths(workspace)
    own = [path for path in paths if Layout.read(path).identity.fingerprint == run.cache_fingerprint]
    if not own:
        raise UserError(
            f"The run {run.name} was trained on the cache {run.settings['cache']}, "
            f"and {cache or workspace.root} {'is another' if cache else 'does not hold it'}. "
            "Give that cache with --cache, or train a probe on this one."
        )
    stored = {name: value for name, value in run.settings.items() if name in DataSettings.model_fields}
    stored |= {"cache": str(own[0]), "backbone": None, "exclude_missing": exclude_missing or stored["exclude_missing"]}
    data = Data(workspace, DataSettings(**stored))
    if data.training_digest != run.training_data:
        raise UserError(
            f"The training or validation clips in {workspace.root} are not those that {run.name} was trained on: the "
            "manifest or a video has changed, so its test clips may not be unseen. Run `tmask-cache train-probe` again."
        )
    return data


def evaluate_run(
    run: PathLike,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    views: Sequence[str] = (),
    part: str = "test",
    cache: str | None = None,
    exclude_missing: bool = False,
) -> Results:
    """Score a run again. Scoring all its views' test clips also brings its record up to date."""
    if part not in PARTS:
        raise UserError(f"There is no part {part!r}. Give one of: {', '.join(PARTS)}.")
    found, compute = load_run(run, workspace), compute or Compute()
    if found.cache_identity is None and found.status == "done":
        return _from_predictions(found, run_workspace(found, workspace), views, part)
    budget = Budget.measure(choose_device(compute.device), compute.memory_gb)
    head = load_head(found, budget.device)
    data = run_data(found, run_workspace(found, workspace), cache, exclude_missing)
    clips = data.scored(part, views or found.settings["test_view"])
    if not len(clips.clips):
        raise UserError(f"There are no extracted {part} clips to score. `tmask-cache info` shows what is missing.")
    if part == "test" and not views:
        (found,) = score_runs([found], [head], data, clips, budget)
        if found.test is None:
            raise UserError(f"The run {found.name} gives logits that are not finite. It is now marked as diverged.")
        return found.test
    (outputs,) = apply_heads([found], [head], data, clips.clips, budget)
    return results_of(found, clips, outputs.table(clips.clips))


def unchanged_manifest(run: Run, workspace: Workspace) -> Manifest:
    """The workspace's manifest, provided that the run's saved predictions still describe it."""
    manifest = load_manifest(workspace)
    digests = view_digests(manifest.select(*manifest.resolve(run.settings["task"], run.settings["split"])))
    if changed := [view for view, own in run.manifest.items() if digests.get(view) != own]:
        raise UserError(
            f"The annotations of {some(changed)} have changed since {run.name} was scored. "
            "Run the command that made it again."
        )
    return manifest


def _from_predictions(run: Run, workspace: Workspace, typed_views: Sequence[str], part: str) -> Results:
    """A run that was made from another model's outputs has no probe to apply, so its saved logits are scored."""
    manifest = unchanged_manifest(run, workspace)
    saved = run.predictions() if run.test or run.validation else None
    own = saved and saved.filter(pc.equal(saved["part"], part))
    held = distinct(own["view"]) if own else []
    views = [view for view in manifest.view_names(typed_views) if view in held] if typed_views else held
    if not own or not views:
        raise UserError(
            f"The run {run.name} was made from another model's outputs, and has saved {part} predictions for "
            f"{some(held) or 'no view'}. Give another --part or --view."
        )
    tested = run.test.views if run.test and part == "test" else {}
    skipped = run.test.skipped_views if run.test and tested else []
    return summarise(
        own.filter(pc.is_in(own["view"], pa.array(views))),
        run.classes,
        run.settings["train_view"],
        {view: scores.left_out for view, scores in tested.items()},
        [view for view in manifest.view_names(typed_views) if view not in held] if typed_views else skipped,
    )
