"""`results`: every run's test scores as one flat table."""

from typing import Any

from tmask_cache.commands.list import run_states
from tmask_cache.errors import some
from tmask_cache.manifest.store import load_manifest
from tmask_cache.report.records import comparable
from tmask_cache.runs.choice import choose_on_validation
from tmask_cache.runs.differences import flat_settings
from tmask_cache.runs.metrics import METRICS
from tmask_cache.runs.record import Run
from tmask_cache.system.files import PathLike
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace


def results(workspace: PathLike | None = None) -> list[dict[str, Any]]:
    """A row for each run and test view. All rows have the same keys, and each value is a number, a word or None.

    Runs without current test scores are left out with a warning, so that they cannot slip into a mean.
    """
    workspace = Workspace(workspace)
    manifest = load_manifest(workspace)
    states = sorted(run_states(workspace, manifest), key=lambda state: state.folder)
    current = [state.run for state in states if state.run and state.status in ("done", "diverged")]
    if unused := [state for state in states if state.status != "done" or not (state.run and state.run.test)]:
        names = some(f"{s.folder.name} ({'not scored' if s.status == 'done' else s.status})" for s in unused)
        log.warning(f"Left out {len(unused):,} of {len(states):,} runs: {names}. `tmask-cache list runs` says more.")
    rivals, _ = comparable(current, workspace, manifest)
    chosen = {run.name for run in choose_on_validation(rivals, across_layers=True)}
    rows = [row for run in current for row in _rows(run, run.name in chosen)]
    blank = dict.fromkeys(name for row in rows for name in row)
    return [blank | row for row in rows]


def _rows(run: Run, chosen: bool) -> list[dict[str, Any]]:
    identity, cache = run.identity, run.cache_identity or {}
    roles = dict.fromkeys(identity.adapted_view, "adapted") | dict.fromkeys(identity.train_view, "trained")
    of_run = {
        "kind": run.kind,
        "chosen": chosen,
        **{f"validation_{metric}": run.validation and getattr(run.validation, metric) for metric in METRICS},
        **flat_settings(run.settings),
        "image_size": cache.get("image_size"),
        **run.model_dump(include={"best_epoch", "parameters", "train_clips_per_second"}),
        "trainable_parameters": run.trainable_parameters,
        "tau": run.tau,
    }
    return [
        {"run": run.name, "view": view, "role": roles.get(view, "unseen")}
        | scores.model_dump(exclude={"left_out"})
        | of_run
        for view, scores in (run.test.views.items() if run.test else ())
    ]
