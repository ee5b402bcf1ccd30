"""`list` and `remove`: a workspace's caches, runs and thresholds."""

import contextlib
import fnmatch
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from tmask_cache.cache.choice import cache_paths
from tmask_cache.cache.layout import Layout
from tmask_cache.errors import UserError, some
from tmask_cache.runs.record import RECORD, read_run
from tmask_cache.runs.thresholds import Threshold
from tmask_cache.system.files import PathLike, sync, user_path
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace

Kind = Literal["cache", "run", "threshold", "leftover"]
# Whatever goes is first moved in here, in one step. Nothing else looks inside it.
_TRASH = ".removing"


@result
class Stored:
    kind: Kind
    name: str
    path: Path
    bytes: int
    status: str
    summary: str = ""
    fingerprint: str | None = None
    """Of the cache: its own, or the one that a run or threshold was made from."""


@result
class Removal:
    removed: list[Stored]
    """In a dry run, what would be removed."""
    dependents: list[Stored]
    """Runs and thresholds that stay, though their cache goes."""
    bytes: int
    dry_run: bool


def list_stored(workspace: PathLike | None = None) -> list[Stored]:
    """The caches, runs and thresholds with their sizes, damaged and unfinished ones too."""
    workspace = Workspace(workspace)
    trashes = (folder / _TRASH for folder in (workspace.caches, workspace.runs, workspace.thresholds))
    places: dict[Kind, Iterable[Path]] = {
        "cache": cache_paths(workspace),
        "run": (path for path in workspace.runs.glob("[!.]*") if path.is_dir()),
        "threshold": workspace.thresholds.glob("[!.]*.json"),
        "leftover": (path for trash in trashes for path in trash.glob("*")),
    }
    return [_describe(kind, path) for kind, paths in places.items() for path in sorted(paths)]


def remove_stored(
    names: PathLike | Sequence[PathLike],
    workspace: PathLike | None = None,
    *,
    dependents: bool = False,
    dry_run: bool = False,
) -> Removal:
    """Remove caches, runs or thresholds by name, path or pattern. With `dependents`, a cache takes its own along."""
    workspace = Workspace(workspace)
    stored = list_stored(workspace)
    typed = [names] if isinstance(names, str | os.PathLike) else names
    going = {item for name in typed for item in _named(os.fspath(name), stored, workspace)}
    staying = {item.fingerprint for item in stored if item.kind == "cache" and item not in going}
    lost = {item.fingerprint for item in going if item.kind == "cache"} - staying - {None}
    orphans = [item for item in stored if item.fingerprint in lost and item not in going]
    removed = [item for item in stored if item in going or (dependents and item in orphans)]
    for item in removed:
        if not item.path.parent.resolve().is_relative_to(workspace.root.resolve()):
            raise UserError(
                f"{item.path} is really in {item.path.parent.resolve()}, outside the workspace. Delete it by hand."
            )
        if item.status == "in use":
            raise _in_use(item)
    if not dry_run:
        for item in removed:
            _remove(item)
    return Removal(removed, [] if dependents else orphans, sum(item.bytes for item in removed), dry_run)


def _named(name: str, stored: list[Stored], workspace: Workspace) -> list[Stored]:
    # The last part is not resolved: a link is an entry of its own.
    path = user_path(name).parent.resolve() / user_path(name).name
    exact = [item for item in stored if name == item.name or path == item.path.parent.resolve() / item.path.name]
    if found := exact or [item for item in stored if fnmatch.fnmatchcase(item.name, name)]:
        return found
    raise UserError(
        f"{name!r} is not a cache, run or threshold of {workspace.root}, so nothing was removed. "
        f"It has: {some(item.name for item in stored) or 'none'}. `tmask-cache list` shows them."
    )


def _describe(kind: Kind, path: Path) -> Stored:
    status, summary, fingerprint = "done", "", None
    try:
        if kind == "cache":
            layout = Layout.read(path)
            status = "unfinished" if layout.claimed() else "done"
            summary, fingerprint = layout.identity.summary(), layout.identity.fingerprint
        elif kind == "threshold":
            threshold = Threshold.read(path)
            summary = f"tau {threshold.tau:.4f}, {', '.join(threshold.settings['train_view'])}"
            fingerprint = threshold.cache_fingerprint
        elif kind == "leftover":
            status, summary = "half removed", "left by a removal that was interrupted"
        elif (path / RECORD).exists():
            run = read_run(path)
            own, status, fingerprint = run.settings, run.status, run.cache_fingerprint
            summary = f"{own['probe']}, {', '.join(own['train_view'])}, split {own['split']}, seed {own['seed']}"
        else:
            status = "unfinished"
    except (UserError, OSError):
        status = "damaged"
    if any(map(_is_held, _writers_locks(kind, path))):
        status = "in use"
    name = path.stem if kind == "threshold" else path.name
    return Stored(kind, name, path, sum(map(_size, _files(kind, path))), status, summary, fingerprint)


def _files(kind: Kind, path: Path) -> list[Path]:
    """A threshold's picture comes before its record, which is what lists it."""
    return [*filter(os.path.lexists, [path.with_suffix(".png")]), path] if kind == "threshold" else [path]


def _size(path: Path) -> int:
    """What removing it frees. Links are not followed, and a live writer's files may vanish meanwhile."""
    try:
        return sum(map(_size, path.iterdir())) if path.is_dir() and not path.is_symlink() else path.lstat().st_size
    except (FileNotFoundError, PermissionError):
        return 0


def _writers_locks(kind: Kind, path: Path) -> Iterator[Path]:
    return path.glob("records/claims/*.lock" if kind == "cache" else ".lock")


def _is_held(lock: Path) -> bool:
    try:
        with FileLock(lock, blocking=False):
            return False
    except Timeout:
        return True
    except OSError:  # In a read-only workspace it cannot be tried, and nothing can be removed either.
        return False


def _in_use(item: Stored) -> UserError:
    return UserError(f"Another process is writing the {item.kind} {item.name}. Let it finish or stop it, then retry.")


def _remove(item: Stored) -> None:
    trash = item.path.parent if item.kind == "leftover" else item.path.parent / _TRASH
    if trash.is_symlink():
        raise UserError(f"{trash} is a link, where a folder of the workspace is expected. Delete the link.")
    # Two levels down, so that a run in here is not taken for one of the workspace's.
    grave = trash / f"{item.name[:100]}.{uuid.uuid4().hex[:8]}"
    with _shut_out_writers(item):
        grave.mkdir(parents=True)
        for file in _files(item.kind, item.path):
            file.rename(grave / file.name)
        sync(item.path.parent)
    shutil.rmtree(grave)
    with contextlib.suppress(OSError):
        trash.rmdir()


@contextlib.contextmanager
def _shut_out_writers(item: Stored) -> Iterator[None]:
    """Hold the lock that a writer needs in order to start, and check again that none has started."""
    with contextlib.ExitStack() as locks:
        try:
            if item.kind == "run" and not item.path.is_symlink():
                locks.enter_context(FileLock(item.path / ".lock", blocking=False))
            elif item.kind == "cache" and not item.path.is_symlink():
                locks.enter_context(FileLock(item.path / "records" / "lock", timeout=2))
        except Timeout:
            raise _in_use(item) from None
        if item.kind == "cache" and any(map(_is_held, _writers_locks(item.kind, item.path))):
            raise _in_use(item)
        yield
