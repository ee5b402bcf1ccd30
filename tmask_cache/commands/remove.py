"""`remove`: caches, runs and thresholds, each in one step and never while in use."""

import contextlib
import fnmatch
import os
import shutil
import uuid
from collections.abc import Iterator, Sequence

from filelock import FileLock, Timeout

from tmask_cache.commands.list import TRASH, Stored, being_written, files_of, list_stored, without_readers
from tmask_cache.errors import UserError, some
from tmask_cache.runs.record import LOCK
from tmask_cache.system.files import PathLike, sync, user_path
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace


@result
class Removal:
    removed: list[Stored]
    """In a dry run, what would be removed."""
    dependents: list[Stored]
    """Runs and thresholds that stay, though their cache goes."""
    bytes: int
    dry_run: bool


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


def _in_use(item: Stored) -> UserError:
    if item.kind == "cache" and not being_written(item.kind, item.path):
        return UserError(
            f"The cache {item.name} is being read: by training, scoring or an export, or by a ClipDataset or an open "
            "cache in Python. Let that finish or stop it, then retry."
        )
    return UserError(f"Another process is writing the {item.kind} {item.name}. Let it finish or stop it, then retry.")


def _remove(item: Stored) -> None:
    trash = item.path.parent if item.kind == "leftover" else item.path.parent / TRASH
    if trash.is_symlink():
        raise UserError(f"{trash} is a link, where a folder of the workspace is expected. Delete the link.")
    # Two levels down, so that a run in here is not taken for one of the workspace's.
    grave = trash / f"{item.name[:100]}.{uuid.uuid4().hex[:8]}"
    with _shut_out_others(item):
        grave.mkdir(parents=True)
        for file in files_of(item.kind, item.path):
            file.rename(grave / file.name)
        sync(item.path.parent)
    shutil.rmtree(grave)
    with contextlib.suppress(OSError):
        trash.rmdir()


@contextlib.contextmanager
def _shut_out_others(item: Stored) -> Iterator[None]:
    """Hold the locks that a writer or a reader needs in order to start, and check again that none has started."""
    with contextlib.ExitStack() as locks:
        try:
            if item.kind == "run" and not item.path.is_symlink():
                locks.enter_context(FileLock(item.path / LOCK, blocking=False))
            elif item.kind == "cache" and not item.path.is_symlink():
                locks.enter_context(FileLock(item.path / "records" / "lock", timeout=2))
        except Timeout:
            raise _in_use(item) from None
        if item.kind == "cache":
            unread = locks.enter_context(without_readers(item.path))
            if not unread or being_written(item.kind, item.path):
                raise _in_use(item)
        yield
