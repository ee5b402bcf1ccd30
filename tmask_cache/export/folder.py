"""A folder of many outputs, with a record of which we wrote and from what."""

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tmask_cache.errors import UserError
from tmask_cache.system.destinations import destination, protect
from tmask_cache.system.files import PathLike, replacing, user_path

_RECORD = ".written.jsonl"


class Folder:
    def __init__(self, typed: PathLike, names: Sequence[str], inputs: Sequence[Path], overwrite: bool) -> None:
        """Checks all `names` before any is written."""
        self.path, self._names = user_path(typed), names
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The output {self.path} is a file. Give a folder.")
        record = destination(self.path / _RECORD, (".jsonl",), inputs, lambda path: True, overwrite)
        written: dict[str, dict[int, str]] = defaultdict(dict)
        for line in record.read_bytes().splitlines() if record.exists() else ():
            with suppress(ValueError, TypeError):  # A line that was cut short; its file was not written.
                name, checksum, recipe = json.loads(line)
                written[name][checksum] = recipe
        self._recipes: dict[str, str | None] = {}
        sources = {path.resolve() for path in inputs}
        for path in (path for name in names if (path := self.path / name).exists()):
            if path.is_dir() or path.resolve() in sources:
                raise UserError(f"{path} is a folder or an input, and cannot be replaced. Give another --out.")
            self._recipes[path.name] = written[path.name].get(zlib.crc32(path.read_bytes()))
            if not overwrite:
                protect(path, lambda path: self._recipes[path.name] is not None)

    def has(self, name: str, recipe: str) -> bool:
        """Whether the file is as it was written from this recipe."""
        return self._recipes.get(name) == recipe

    def write(self, name: str, content: bytes, recipe: str = "") -> None:
        with replacing(self.path / name) as partial, (self.path / _RECORD).open("a") as record:
            partial.write_bytes(content)
            record.write(f"\n{json.dumps([name, zlib.crc32(content), recipe])}")

    def size(self) -> int:
        return sum((self.path / name).stat().st_size for name in self._names)
