"""Files that a user asks for by name. They are checked before the work starts, and replace only what we wrote."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from tmask_cache.errors import UserError
from tmask_cache.system.files import PathLike, user_path


class Protected(UserError):
    """An output would replace a file that is the user's."""


def destination(
    typed: PathLike,
    suffixes: Sequence[str],
    inputs: Iterable[Path],
    ours: Callable[[Path], bool],
    overwrite: bool,
) -> Path:
    """An output's path. Even with `overwrite` it may be none of `inputs`, nor lie inside one that is a folder."""
    path = user_path(typed)
    if path.is_dir() or path.suffix.lower() not in suffixes:
        found = "is a folder" if path.is_dir() else "has another ending"
        raise UserError(f"The output {path} {found}. Give a file name that ends in {' or '.join(suffixes)}.")
    resolved = path.resolve()
    existing = [place for place in (resolved, *resolved.parents) if place.exists()]
    for source in inputs:
        if source.exists() and any(place.samefile(source) for place in existing):
            raise UserError(f"Writing {path} would change {source}, which is an input. Give the output another path.")
    folder = next(place for place in path.parents if place.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"{path} cannot be written: {folder} is not a writable folder. Give the output another path.")
    if not overwrite:
        protect(path, ours)
    return path


def protect(path: Path, ours: Callable[[Path], bool]) -> None:
    """Refuse to replace a file unless it is empty, or `ours` knows it by its content."""
    try:
        if not path.exists() or not path.stat().st_size or ours(path):
            return
    except Exception:  # Each library fails in its own way on a file of another kind.
        pass
    raise Protected(
        f"{path} exists, and tmask-cache did not write it or it has since been edited or imported. "
        "Move it, write elsewhere, or add --overwrite to replace it."
    )
