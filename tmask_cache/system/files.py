"""Stored files: written whole or not at all, and marked with their format's version."""

import fcntl
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tmask_cache.errors import UserError

PathLike = str | os.PathLike[str]
PARTIAL = ".partial"
# A signed number is no formula.
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?\Z)\s*[=+\-@\t\r\n]")


def user_path(path: PathLike) -> Path:
    """An absolute path, also where the shell left `~` unexpanded."""
    return Path(path).expanduser().absolute()


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        # On macOS that stops at the drive's own cache. Some file systems, such as network ones, offer no more.
        if hasattr(fcntl, "F_FULLFSYNC"):
            with suppress(OSError):
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path`, durably, if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        if partial.stat().st_mode != mode:  # safetensors makes files that only their owner can read.
            partial.chmod(mode)
        sync(partial)
        partial.replace(path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def clear_partials(folder: Path, name: str = "*") -> None:
    """Remove what killed writers left in `folder`. The caller holds the lock that those writers need."""
    for leftover in folder.glob(f".{name}.*{PARTIAL}"):
        leftover.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def no_formula(cell: object) -> object:
    """For a CSV: text that a spreadsheet would run gets a leading apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def check_version(path: Path, found: object, expected: int) -> None:
    if found != expected:
        raise UserError(
            f"{path} has format version {found}, and this release reads version {expected}. Upgrade tmask-cache."
        )


def digest(content: Any) -> str:
    """A stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
