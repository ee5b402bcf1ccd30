"""Where a study's state lives."""

import os
from pathlib import Path

from tmask_cache.system.files import PathLike, user_path


class Workspace(os.PathLike[str]):
    """One folder: the given path, else `TMASK_WORKSPACE`, else `./workspace`."""

    def __init__(self, path: PathLike | None = None) -> None:
        self.root = user_path(path or os.environ.get("TMASK_WORKSPACE") or "workspace")
        self.manifest: Path = self.root / "manifest.parquet"
        self.caches: Path = self.root / "caches"
        self.thresholds: Path = self.root / "thresholds"
        self.runs: Path = self.root / "runs"
        self.strips: Path = self.root / "strips"
        self.jobs: Path = self.root / "jobs"
        self.report: Path = self.root / "report"

    def __fspath__(self) -> str:
        return str(self.root)
