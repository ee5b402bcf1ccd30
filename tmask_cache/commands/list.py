"""`list`: a workspace's caches, runs and thresholds, each with its size and state."""

import fcntl
import gc
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock, Timeout

from tmask_cache.cache.choice import cache_paths
from tmask_cache.cache.layout import Layout
from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import Manifest
from tmask_cache.manifest.store import earlier_manifest
from tmask_cache.runs.current import Present
from tmask_cache.runs.differences import differing
from tmask_cache.runs.metrics import Scores
from tmask_cache.runs.predictions import Results
from tmask_cache.runs.record import LOCK, RECORD, Run, read_run
from tmask_cache.runs.thresholds import read_threshold, threshold_paths
from tmask_cache.system.files import PathLike
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace

StoredKind = Literal["cache", "run", "threshold", "leftover"]
ORDERS = ("cross-view", "trained-view", "validation", "settings")
TRASH = ".removing"
"""Whatever `remove` takes is first moved in here, in one step. Nothing else looks inside it."""


@result
class Stored:
    kind: StoredKind
    name: str
    path: Path
    bytes: int
    status: str
    summary: str = ""
    fingerprint: str | None = None
    """Of the cache: its own, or the one that a run or threshold was made from."""
    problem: str | None = None
    """The cause and the remedy, for what is outdated or damaged."""

    def __fspath__(self) -> str:
        return str(self.path)


class RunState(NamedTuple):
    folder: Path
    status: str
    run: Run | None = None
    problem: str | None = None


def run_states(workspace: Workspace, manifest: Manifest | None) -> list[RunState]:
    """The finished runs, oldest first, and then the others. Of each only the record is read."""
    present, states = manifest and Present(workspace, manifest), []
    for folder in sorted(path for path in workspace.runs.glob("[!.]*") if path.is_dir()):
        try:
            run = read_run(folder) if (folder / RECORD).exists() else None
        except (UserError, OSError) as error:
            states.append(RunState(folder, "damaged", None, str(error)))
            continue
        problem = present.outdated(run) if run and present else None
        status = run.status if run and not run.awaits_scores else "unfinished"
        states.append(RunState(folder, "outdated" if problem else status, run, problem))
    return sorted(states, key=lambda state: (not state.run, state.run.finished if state.run else ""))


def list_stored(workspace: PathLike | None = None) -> list[Stored]:
    """The caches, runs and thresholds with their sizes: outdated, damaged and unfinished ones too."""
    workspace = Workspace(workspace)
    runs = sorted(run_states(workspace, earlier_manifest(workspace)), key=lambda state: state.folder)
    trashes = (folder / TRASH for folder in (workspace.caches, workspace.runs, workspace.thresholds))
    leftovers = sorted(path for trash in trashes for path in trash.glob("*"))
    return [
        *map(_cache, cache_paths(workspace)),
        *map(_run, runs),
        *map(_threshold, threshold_paths(workspace)),
        *(_stored("leftover", path, "half removed", "left by a removal that was interrupted") for path in leftovers),
    ]


@result
class ListedRun:
    """It serves wherever a run is taken."""

    name: str
    run: Path
    status: str
    problem: str | None
    bytes: int
    settings: dict[str, Any]
    differing: dict[str, str]
    """The probe, and the settings in which the listed runs differ, in words."""
    validation: Scores | None
    test: Results | None
    """None for an outdated run too."""

    def __fspath__(self) -> str:
        return str(self.run)


def list_runs(workspace: PathLike | None = None, *, sort: str = ORDERS[0]) -> list[ListedRun]:
    """The runs with their scores: the best balanced accuracy first, or in the order of their settings."""
    if sort not in ORDERS:
        raise UserError(f"Runs cannot be sorted by {sort!r}. Give one of: {', '.join(ORDERS)}.")
    workspace, listed = Workspace(workspace), []
    states = run_states(workspace, earlier_manifest(workspace))
    cells = iter(differing([[state.run.settings] for state in states if state.run]))
    for state in states:
        stored, run = _run(state), state.run
        described = (run.settings, next(cells)) if run else ({}, {})
        scores = (run.validation, run.test) if run and not state.problem else (None, None)
        listed.append(
            ListedRun(stored.name, stored.path, stored.status, stored.problem, stored.bytes, *described, *scores)
        )
    return sorted(listed, key=lambda run: _place(run, sort))


def _place(run: ListedRun, sort: str) -> tuple[Any, ...]:
    """Ties go by the other scores, then by the settings, with 2 before 10."""
    means = (getattr(run.test, name, None) for name in ("cross_view", "trained_view"))
    scores = dict(zip(ORDERS, (*means, run.validation), strict=False))
    deciding = [scores[sort], *scores.values()] if sort in scores else []
    words = [re.split(r"(\d+(?:\.\d+)?(?:e-\d+)?)", cell) for cell in run.differing.values()]
    settings = [[float(part) if number % 2 else part for number, part in enumerate(cell)] for cell in words]
    return not run.settings, [-one.balanced if one else 1 for one in deciding], settings, run.name


def _cache(path: Path) -> Stored:
    try:
        layout = Layout.read(path)
    except (UserError, OSError) as error:
        return _stored("cache", path, "damaged", problem=str(error))
    status = "unfinished" if layout.claimed() else "done"
    return _stored("cache", path, status, layout.identity.summary(), layout.identity.fingerprint)


def _run(state: RunState) -> Stored:
    if state.run is None:
        return _stored("run", state.folder, state.status, problem=state.problem)
    identity = state.run.identity
    method = f"{identity.kind} {identity.probe}" if identity.kind in ("calibrated", "adapted") else identity.probe
    summary = f"{method}, {', '.join(identity.train_view)}, split {identity.split}, seed {identity.seed}"
    return _stored("run", state.folder, state.status, summary, identity.cache_fingerprint, state.problem)


def _threshold(path: Path) -> Stored:
    try:
        threshold = read_threshold(path)
    except (UserError, OSError) as error:
        return _stored("threshold", path, "damaged", problem=str(error))
    summary = f"tau {threshold.tau:.4f}, {', '.join(threshold.settings['train_view'])}"
    return _stored("threshold", path, "done", summary, threshold.cache_fingerprint)


def _stored(
    kind: StoredKind,
    path: Path,
    status: str,
    summary: str = "",
    fingerprint: str | None = None,
    problem: str | None = None,
) -> Stored:
    if being_written(kind, path) or (kind == "cache" and _being_read(path)):
        status, problem = "in use", None
    name = path.stem if kind == "threshold" else path.name
    return Stored(kind, name, path, sum(map(_size, files_of(kind, path))), status, summary, fingerprint, problem)


def files_of(kind: StoredKind, path: Path) -> list[Path]:
    """A threshold's picture comes before its record, which is what lists it."""
    return [*filter(os.path.lexists, [path.with_suffix(".png")]), path] if kind == "threshold" else [path]


def _size(path: Path) -> int:
    """What removing it frees. Links are not followed, and a live writer's files may vanish meanwhile."""
    try:
        return sum(map(_size, path.iterdir())) if path.is_dir() and not path.is_symlink() else path.lstat().st_size
    except (FileNotFoundError, PermissionError):
        return 0


def being_written(kind: StoredKind, path: Path) -> bool:
    for lock in path.glob("records/claims/*.lock" if kind == "cache" else LOCK):
        try:
            with FileLock(lock, blocking=False):
                pass
        except Timeout:
            return True
        except OSError:  # In a read-only workspace it cannot be tried, and nothing can be removed either.
            pass
    return False


def _being_read(cache: Path) -> bool:
    with without_readers(cache) as unread:
        if unread:
            return False
    gc.collect()  # A reader of this process may be finished, and not yet freed.
    with without_readers(cache) as unread:
        return not unread


@contextmanager
def without_readers(cache: Path) -> Iterator[bool]:
    """Whether the cache has no reader. If so, none starts until the block ends. See `TokenCache.hold`."""
    descriptor, unread = None, True
    try:
        with suppress(OSError):  # Some file systems have no locks.
            descriptor = os.open(cache, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                unread = False
        yield unread
    finally:
        if descriptor is not None:
            os.close(descriptor)
