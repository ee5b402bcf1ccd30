"""Files that a user asks for by name. They are checked before the work starts, and never replace an input."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from tmask_cache.errors import UserError
from tmask_cache.system.files import PathLike, user_path


def destination(typed: PathLike, suffixes: Sequence[str], inputs: Iterable[Path] = ()) -> Path:
    """An output's path. It may be none of `inputs`, nor lie inside one that is a folder."""
    path = user_path(typed)
    if path.is_dir() or path.suffix.lower() not in suffixes:
        found = "is a folder" if path.is_dir() else "has another ending"
        raise UserError(f"The output {path} {found}. Give a file name that ends in {' or '.join(suffixes)}.")
    resolved = path.resolve()
    existing = [place for place in (resolved, *resolved.parents) if place.exists()]
    for own in inputs:
        if own.exists() and any(place.samefile(own) for place in existing):
            raise UserError(f"Writing {path} would change {own}, which is an input. Give the output another path.")
    folder = next(place for place in path.parents if place.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"{path} cannot be written: {folder} is not a writable folder. Give the output another path.")
    return path
