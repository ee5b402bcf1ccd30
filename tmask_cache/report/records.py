"""Which saved runs a report may use, and why it leaves each of the others out."""

from collections.abc import Sequence
from typing import Any

from tmask_cache.errors import some
from tmask_cache.manifest.clips import Manifest
from tmask_cache.manifest.fingerprint import view_digests
from tmask_cache.runs.record import Run
from tmask_cache.settings import DataSettings
from tmask_cache.system.files import digest


def own_settings(run: Run, *without: str) -> dict[str, Any]:
    """Everything that tells a run from another, less the named settings."""
    return run.identity.method(*without)


def sort_out(runs: Sequence[Run], manifest: Manifest) -> tuple[list[Run], list[tuple[Run, str]]]:
    """The current runs, diverged ones included, and those not to be scored with the reason. `runs` is oldest first."""
    digests = {
        pair: view_digests(manifest.select(*pair))
        for pair in {(run.settings["task"], run.settings["split"]) for run in runs}
    }
    by_settings: dict[str, Run] = {}
    by_data: dict[str, Run] = {}
    current, unused = [], []
    for run in _by_precedence(runs):
        now = digests[run.settings["task"], run.settings["split"]]
        if changed := [view for view, own in run.manifest.items() if now.get(view) != own]:
            unused.append((run, f"Outdated: the annotations of {some(changed)} have changed since."))
            continue
        settings = own_settings(run)
        data = [settings.get(name) for name in DataSettings.model_fields]
        if (newer := by_settings.setdefault(digest(settings), run)) is not run:
            unused.append((run, f"Superseded by {newer.name}, which has the same settings."))
        elif (
            run.cache_fingerprint
            and (newer := by_data.setdefault(digest(data), run)).training_data != run.training_data
        ):
            unused.append((run, f"Outdated: the later run {newer.name} found other training videos or clips."))
        elif run.status == "diverged":
            unused.append((run, "Diverged. Its values of the tuned settings are not chosen for any seed."))
            current.append(run)
        elif run.test is None:
            unused.append((run, f"Not scored on test clips. Extract them, and run `tmask-cache evaluate {run.name}`."))
        else:
            current.append(run)
    return current[::-1], unused[::-1]


def _by_precedence(runs: Sequence[Run]) -> list[Run]:
    """Newest first; but of one training that was repeated to score other views, the run with the most views.

    Which views were asked for does not make another method, so that setting is dropped.
    """
    repeats: dict[str, list[Run]] = {}
    for run in reversed(runs):
        settings = {name: value for name, value in run.settings.items() if name != "test_view"}
        own = run.model_copy(update={"settings": settings})
        training = digest([own_settings(own), own.training_data, own.tau]) if own.cache_fingerprint else own.name
        repeats.setdefault(training, []).append(own)
    return [run for own in repeats.values() for run in sorted(own, key=_views_scored, reverse=True)]


def _views_scored(run: Run) -> int:
    return len(run.test.views) if run.test else 0
