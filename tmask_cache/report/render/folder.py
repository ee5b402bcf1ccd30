"""The report's folder. Only files that an earlier report wrote, and that are unchanged since, are replaced."""

import contextlib
import json
import os
import re
import zlib
from pathlib import Path

from tmask_cache.errors import UserError, some
from tmask_cache.system.files import replacing
from tmask_cache.system.records import Record

INDEX = ".report-files.json"
_NAME = re.compile(r"report\.html|(tables|figures)/[\w-]+\.(csv|tex|pdf)")
_COPYING_SECONDS = 5


class WrittenFiles(Record):
    checksums: dict[str, list[int]]
    """Each file's CRC-32 before and after the last report, so that one which was cut short leaves no file in doubt."""


def _checksum(path: Path) -> int | None:
    return zlib.crc32(path.read_bytes()) if path.is_file() else None


def _ours(folder: Path) -> dict[str, int]:
    """The checksums of the files that are as a report left them. A damaged index vouches for none."""
    index, written = folder / INDEX, {}
    with contextlib.suppress(UserError, FileNotFoundError, ValueError, TypeError):
        if isinstance(names := json.loads(index.read_bytes()), list):
            # The first release listed names alone. It wrote the list last, so a later file was edited.
            then, paths = (
                index.stat().st_mtime + _COPYING_SECONDS,
                {n: folder / n for n in filter(_NAME.fullmatch, names)},
            )
            written = {name: [_checksum(p)] for name, p in paths.items() if p.exists() and p.stat().st_mtime < then}
        else:
            written = dict(WrittenFiles.read(index).checksums)  # type: ignore[arg-type]
    found = {name: _checksum(folder / name) for name in written if _NAME.fullmatch(name)}
    return {name: checksum for name, checksum in found.items() if checksum is not None and checksum in written[name]}


def write_files(folder: Path, files: dict[str, bytes], overwrite: bool) -> None:
    """An earlier report's files that this one lacks are removed."""
    ours, new = _ours(folder), {name: zlib.crc32(content) for name, content in files.items()}
    taken = [n for n in files if n not in ours and os.path.lexists(folder / n) and _checksum(folder / n) != new[n]]
    if taken and not overwrite:
        raise UserError(
            f"The report would replace {some(taken)} in {folder}, which it has no record of writing as they are now. "
            "Nothing was written. Move them, give another --out, or give --overwrite."
        )
    WrittenFiles(checksums={name: [c[name] for c in (ours, new) if name in c] for name in ours | new}).write(
        folder / INDEX
    )
    for name, content in files.items():
        with replacing(folder / name) as partial:
            partial.write_bytes(content)
    for name in ours.keys() - files:
        (folder / name).unlink()
