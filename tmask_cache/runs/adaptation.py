"""The footage that an adapted run was trained on. It is kept, since a later import may make test clips of it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tmask_cache.cache.videos import Video
from tmask_cache.data.pair_leaks import PairLeaks
from tmask_cache.manifest.clips import Manifest
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.record import Run
from tmask_cache.system.files import replacing

PAIRS = "pairs.parquet"
_COLUMNS = (
    *("video", "view", "event", "subject", "start_frame", "end_frame", "start_seconds", "end_seconds"),
    *("label", "confidence", "content", "size"),
)


def name_of_adapted(identity: RunIdentity, base: Run, code: str | None) -> str:
    """The code is in it, since a user's probe may have been edited after the base was trained."""
    return identity.adapted_name(f"{base.name} {code or ''}")


def base_of(run: Run, among: Iterable[Run]) -> Run | None:
    """The run that was adapted. Only the name tells, since `adapt` changes some settings, such as the epoch to keep."""
    alike = (base for base in among if (base.training_data, base.tau) == (run.training_data, run.tau))
    return next((base for base in alike if name_of_adapted(run.identity, base, run.code) == run.name), None)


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
