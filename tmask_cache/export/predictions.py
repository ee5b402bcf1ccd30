"""`export predictions`: a run's saved predictions, to Parquet."""

import json
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import softmax

from tmask_cache.cache.choice import cache_paths
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import Video
from tmask_cache.errors import CacheError, UserError
from tmask_cache.export.result import Exported
from tmask_cache.export.tables import FORMAT_VERSION, with_seconds
from tmask_cache.runs.current import Present
from tmask_cache.runs.predictions import vectors
from tmask_cache.runs.record import PREDICTIONS, load_run, run_workspace
from tmask_cache.system.destinations import destination
from tmask_cache.system.files import PathLike, replacing
from tmask_cache.system.progress import log


def export_predictions(
    run: PathLike, out: PathLike, workspace: PathLike | None = None, *, overwrite: bool = False
) -> Exported:
    """Write a run's saved prediction for each validation and test clip."""
    found = load_run(run, workspace)
    workspace = run_workspace(found, workspace)
    inputs = [found.folder / PREDICTIONS, workspace.manifest, workspace.caches]
    path = destination(out, (".parquet",), inputs, _is_our_parquet, overwrite)
    if not (found.validation or found.test):
        raise UserError(f"The run {found.name} has scored no clips, so it has no predictions to export.")
    if workspace.manifest.exists():
        Present(workspace).require(found)
    else:
        log.info(
            f"{workspace.root} has no manifest to check {found.name} against. Its labels are those of its scoring."
        )
    table = found.predictions()
    logits = vectors(table, "logits")
    table = table.select([name for name in table.column_names if name != "embedding"])
    table = table.append_column("predicted", pa.array(found.classes).take(logits.argmax(1)))
    table = table.append_column("confidence", pa.array(softmax(logits, axis=1).max(1)))

    videos: dict[str, Video] = {}
    for cache in cache_paths(workspace):
        with suppress(CacheError):  # The seconds are null then, and the note below says so.
            if found.cache_fingerprint in (None, (opened := TokenCache(cache)).identity.fingerprint):
                videos.update(opened.videos)
    table = with_seconds(table, videos)
    if untimed := table["end_seconds"].null_count:
        log.info(f"The frame times of {untimed:,} clips are in no cache of {workspace.root}: their seconds are null.")
    about = {"format_version": FORMAT_VERSION, "run": found.name, "classes": found.classes, "settings": found.settings}
    about["columns"] = table.column_names
    with replacing(path) as partial, partial.open("wb") as file:
        pq.write_table(table.replace_schema_metadata({"tmask_cache": json.dumps(about)}), file)
    return Exported(path, len(table), path.stat().st_size)


def _is_our_parquet(path: Path) -> bool:
    schema = pq.read_schema(path)
    about = json.loads(schema.metadata[b"tmask_cache"])
    return "run" in about and about.get("columns", schema.names) == schema.names
