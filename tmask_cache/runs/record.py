"""A run's folder. run.json is written after the files that it names: once after training, and again with the scores."""

import contextlib
import functools
import json
import os
import platform
import shlex
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from pydantic import Field

from tmask_cache.data.selection import LeftOut
from tmask_cache.errors import DamagedFile, UserError, some
from tmask_cache.runs.identity import Kind, RunIdentity
from tmask_cache.runs.metrics import Scores
from tmask_cache.runs.predictions import Results
from tmask_cache.system.files import PathLike, replacing, user_path
from tmask_cache.system.records import Record, brief
from tmask_cache.system.tensors import load_tensors, save_tensors
from tmask_cache.workspace import Workspace

RECORD = "run.json"
WEIGHTS = "weights.safetensors"
CURVE = "curve.csv"
PREDICTIONS = "predictions.parquet"
MASKS = "masks.safetensors"
CHECKPOINT = "checkpoint.safetensors"
LOCK = ".lock"
SCORE_FILES = (PREDICTIONS, MASKS)
"""What scoring writes, and so what scoring again mends."""


def now() -> str:
    return datetime.now(UTC).isoformat()


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("tmask-cache", "torch", "numpy")}
    return {**libraries, "python": platform.python_version()}


class Run(Record):
    folder: Path = Field(default=Path(), exclude=True)
    kind: Kind = "probe"
    status: Literal["done", "diverged"] = "done"
    settings: dict[str, Any]
    """Resolved. Every kind has `probe` (the method's name), `mask`, `task`, `split`, `train_view` and `seed`.

    `identity` has the same, typed.
    """
    classes: list[str]
    class_counts: list[int]
    """Training clips per class."""
    manifest: dict[str, str]
    """A digest of the annotations of each view that was trained on or scored."""
    cache_fingerprint: str | None = None
    cache_identity: dict[str, Any] | None = None
    training_data: str | None = None
    """A digest of the training and validation clips: their videos' content, spans and labels."""
    test_data: str | None = None
    tau: float | None = None
    threshold: str | None = None
    """The name of the threshold record that gave tau."""
    code: str | None = None
    """Stands for the code of the probe and the mask: a digest of a user's, the version of a built-in one past 1."""
    token_rms: float | None = None
    clip_seconds: float | None = None
    """The median length of the training clips."""
    clip_range: tuple[float, float] | None = None
    """How long the training clips last, without the shortest and longest 2%. Early runs lack it."""
    typical_motion: str = ""
    """The direction of the training clips' mean motion, as int8 in hexadecimal. `predict` searches by it."""
    parameters: int | None = None
    frozen_parameters: int = 0
    """Those of `parameters` that an adapter's backbone has, which the run does not store."""
    usual: tuple[float, float] | None = None
    """Of a network: the learning rate and weight decay that its method has by default."""
    best_epoch: int | None = None
    train_clips_per_second: float | None = None
    left_out: dict[str, LeftOut] = {}
    """For the parts `train` and `val`. The test clips' counts are in `test`, by view."""
    validation: Scores | None = None
    validation_loss: float | None = None
    test: Results | None = None
    device: str | None = None
    versions: dict[str, str] = Field(default_factory=versions)
    finished: str = Field(default_factory=now)
    checksums: dict[str, int] = {}
    """The CRC-32 of the run's other files, by name. The first release recorded none."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def run(self) -> Path:
        return self.folder

    @property
    def trainable_parameters(self) -> int | None:
        return self.parameters and self.parameters - self.frozen_parameters

    @property
    def awaits_scores(self) -> bool:
        """Trained by a command that stopped before scoring, or that is still training other runs."""
        scored = self.test_data or self.validation or self.test
        return self.status == "done" and self.cache_identity is not None and not scored

    @property
    def identity(self) -> RunIdentity:
        return _identity(self.kind, self.cache_fingerprint, json.dumps(self.settings))

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        shown = {"name": self.name, "status": self.status, "test": self.test}
        return brief(self, [*shown.items(), ("validation.balanced", self.validation and self.validation.balanced)])

    __str__ = __repr__

    def save(
        self, predictions: pa.Table | None = None, mask_frequency: np.ndarray | None = None, written: Iterable[str] = ()
    ) -> "Run":
        """`mask_frequency` is [views, patches], in the order of `test.views`. `written` names its other new files."""
        written = list(written)
        if predictions is not None:
            written.append(PREDICTIONS)
            with replacing(self.folder / PREDICTIONS) as partial, partial.open("wb") as file:
                pq.write_table(predictions, file, use_dictionary=False, write_page_checksum=True)
        if mask_frequency is not None:
            written.append(MASKS)
            save_tensors(self.folder / MASKS, {"frequency": mask_frequency})
        checksums = self.checksums | {name: zlib.crc32((self.folder / name).read_bytes()) for name in written}
        saved = self.model_copy(update={"checksums": checksums})
        saved.write(self.folder / RECORD)
        return saved

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        """One of the run's files, checked. A failure to read it names the remedy."""
        path = self.folder / name
        try:
            if name in self.checksums and (found := zlib.crc32(path.read_bytes())) != self.checksums[name]:  # noqa: SIM102
                # The run may have been scored again since this record was read.
                if found != read_run(self.folder).checksums.get(name):
                    raise DamagedFile
            yield path
        except (DamagedFile, OSError, KeyError, pa.ArrowException) as error:
            mendable, run = name in SCORE_FILES and self.cache_fingerprint, shlex.quote(str(self.folder))
            remedy = (
                f"`tmask-cache evaluate {run}`" if mendable else f"`tmask-cache remove {run}`, and make the run again"
            )
            raise DamagedFile(f"{path} is missing or damaged. Run {remedy}.") from error

    def damage(self, names: Iterable[str] | None = None) -> list[str]:
        """What is wrong with these of the run's files; by default with all."""
        scored = [PREDICTIONS] * bool(self.validation or self.test)
        faults = []
        for name in dict.fromkeys([*self.checksums, *scored]):
            try:
                if names is None or name in names:
                    with self.reading(name) as path:
                        path.stat()
            except DamagedFile as error:
                faults.append(str(error))
        return faults

    def predictions(self, columns: list[str] | None = None) -> pa.Table:
        """One row per validation and test clip, with all columns or with those of `columns` that it has."""
        with self.reading(PREDICTIONS) as path:
            return pq.ParquetFile(path, page_checksum_verification=True).read(columns)

    def curve(self) -> list[dict[str, Any]]:
        """By `epoch`, from 1: `train_loss`, and with validation clips `val_loss`, `val_balanced` and `val_top1`."""
        with self.reading(CURVE) as path:
            return pyarrow.csv.read_csv(path, convert_options=pyarrow.csv.ConvertOptions(null_values=[])).to_pylist()

    def mask_frequency(self) -> dict[str, np.ndarray]:
        """By view: how often each patch of the test clips was masked, [patches]. Empty for a run without a mask."""
        if self.test is None or not (MASKS in self.checksums or (self.folder / MASKS).exists()):
            return {}
        with self.reading(MASKS) as path:
            return dict(zip(self.test.views, load_tensors(path, "np")[0]["frequency"], strict=True))


@functools.lru_cache(maxsize=2**14)
def _identity(kind: Kind, cache_fingerprint: str | None, settings: str) -> RunIdentity:
    return RunIdentity.from_record(kind, cache_fingerprint, json.loads(settings))


def write_curve(folder: Path, curve: list[dict[str, Any]]) -> None:
    with replacing(folder / CURVE) as partial, partial.open("wb") as file:
        pyarrow.csv.write_csv(pa.Table.from_pylist(curve), file)


def read_run(folder: Path) -> Run:
    return Run.read(folder / RECORD).model_copy(update={"folder": folder})


def load_run(run: PathLike, workspace: PathLike | None = None) -> Run:
    """A run by its folder, by its name in the workspace, or by any result that stands for one run."""
    if not isinstance(run, str | os.PathLike):
        raise UserError(f"A {type(run).__name__} is not a run. Give a run's folder or name, or what training returned.")
    runs, run = Workspace(workspace).runs, os.fspath(run)
    for folder in (user_path(run), runs / run):
        if (folder / RECORD).exists():
            return read_run(folder)
        if (folder / CHECKPOINT).exists():
            raise UserError(f"The run {folder.name} is unfinished. Repeat the command that began it, and it resumes.")
    names = some(sorted(file.parent.name for file in runs.glob(f"*/{RECORD}"))) or "none"
    raise UserError(f"There is no run {str(run)!r}. Give a run's folder, or one of those in {runs}: {names}.")


def run_workspace(run: Run, workspace: PathLike | None) -> Workspace:
    """The given workspace, else the one that the run lies in, else the default."""
    beside = Workspace(run.folder.parent.parent)
    return beside if workspace is None and beside.manifest.exists() else Workspace(workspace)
