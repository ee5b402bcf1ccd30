"""The footage that an adapted run was trained on. It is kept, since a later import may make test clips of it."""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tmask_cache.cache.videos import Video
from tmask_cache.data.pair_leaks import PairLeaks
from tmask_cache.manifest.clips import Manifest
from tmask_cache.runs.record import Run
from tmask_cache.system.files import replacing

PAIRS = "pairs.parquet"
_COLUMNS = (
    *("video", "view", "event", "subject", "start_frame", "end_frame", "start_seconds", "end_seconds"),
    *("label", "confidence", "content", "size"),
)


def write_pairs(folder: Path, windows: pa.Table) -> None:
    with replacing(folder / PAIRS) as partial, partial.open("wb") as file:
        pq.write_table(windows.select(_COLUMNS).replace_schema_metadata({"format_version": "1"}), file)


def tested_pair(run: Run, manifest: Manifest, known: Mapping[str, Video]) -> str | None:
    """What the run's unlabelled footage shares with the test part as that is now."""
    if run.kind != "adapted" or run.status == "diverged":
        return None
    with run.reading(PAIRS) as path:
        windows = pq.ParquetFile(path).read()
    task, split = run.identity.task, run.identity.split
    assert task is not None and split is not None
    found = PairLeaks(windows, manifest, known).shared(task, split, "test")
    return found and f"its unlabelled footage in {windows['video'][found[0]]} now {found[1]}"
