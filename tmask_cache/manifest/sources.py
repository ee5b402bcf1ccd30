"""The files that a manifest was made from, so that a later edit is noticed."""

import hashlib
from pathlib import Path
from typing import NamedTuple


class SourceFile(NamedTuple):
    path: Path
    size: int
    modified_ns: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "SourceFile":
        status = path.stat()
        with path.open("rb") as file:
            return cls(path, status.st_size, status.st_mtime_ns, hashlib.file_digest(file, "sha256").hexdigest())

    def edited(self) -> bool:
        """The content is read only where the size is the same and the time is not, as after copying."""
        try:
            status = self.path.stat()
            if status.st_size != self.size or status.st_mtime_ns == self.modified_ns:
                return status.st_size != self.size
            return SourceFile.of(self.path).sha256 != self.sha256
        except OSError:
            return False
