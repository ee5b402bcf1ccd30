"""`report`: the page and its files, from a workspace's saved runs."""

from collections.abc import Sequence
from pathlib import Path

from tmask_cache.commands.report_strips import make_strips
from tmask_cache.report.contents import write_records
from tmask_cache.report.sections.masks import illustrated
from tmask_cache.report.study import read_records
from tmask_cache.system.files import PathLike, user_path
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace

_SYNTHETIC_MARKER = "synthetic-cabin.json"
_SYNTHETIC = "This data is synthetic: a drawn figure in a drawn cabin. Accuracy on it says nothing about Drive&Act."


@result
class Report:
    page: Path
    files: list[Path]
    unused_runs: dict[str, str]
    """Why each of these is in no table."""


def build_report(
    workspace: PathLike | None = None,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
    runs: str | Sequence[str] = (),
) -> Report:
    """Write the report on a workspace's saved runs into `out`, by default its `report` folder.

    `runs` keeps to those that fit a pattern, or any of several.
    Without `overwrite`, it replaces only files that an earlier report wrote and that are unchanged since.
    """
    workspace, patterns = Workspace(workspace), [runs] if isinstance(runs, str) else list(runs)
    records = read_records(workspace, patterns)
    for experiment in records.with_chapters:
        for method in illustrated(experiment).values():
            make_strips(workspace, records.manifest, method.first)
    notices = [_SYNTHETIC] if (records.manifest.root / _SYNTHETIC_MARKER).exists() else []
    notices += [f"Only the runs that fit {' or '.join(patterns)} are shown."] * bool(patterns)
    files = write_records(records, user_path(out) if out else workspace.report, notices, overwrite)
    return Report(files[0], files, records.unused)
