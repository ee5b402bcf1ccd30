"""A run's folder. run.json is written last, so a folder that has it is complete."""

import platform
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from pydantic import Field
from safetensors.numpy import load_file, save_file

from tmask_cache.errors import UserError, some
from tmask_cache.runs.metrics import Scores
from tmask_cache.runs.predictions import LeftOut, Results
from tmask_cache.runs.stored import Record
from tmask_cache.system.files import PathLike, replacing, user_path
from tmask_cache.workspace import Workspace

RECORD = "run.json"
WEIGHTS = "weights.safetensors"
CURVE = "curve.csv"
PREDICTIONS = "predictions.parquet"
MASKS = "masks.safetensors"
CHECKPOINT = "checkpoint.safetensors"


def now() -> str:
    return datetime.now(UTC).isoformat()


def versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("tmask-cache", "torch", "numpy")}
    return {**libraries, "python": platform.python_version()}


class Run(Record):
    folder: Path = Field(default=Path(), exclude=True)
    kind: Literal["probe", "calibrated", "external"] = "probe"
    status: Literal["done", "diverged"] = "done"
    settings: dict[str, Any]
    """Resolved. Every kind has `probe` (the method's name), `mask`, `task`, `split`, `train_view` and `seed`."""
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
    token_rms: float | None = None
    clip_seconds: float | None = None
    """The median length of the training clips."""
    parameters: int | None = None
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

    @property
    def name(self) -> str:
        return self.folder.name

    def save(self, predictions: pa.Table | None = None, mask_frequency: np.ndarray | None = None) -> None:
        """`mask_frequency` is [views, patches], in the order of `test.views`."""
        if predictions is not None:
            with replacing(self.folder / PREDICTIONS) as partial:
                pq.write_table(predictions, partial, use_dictionary=False, write_page_checksum=True)
        if mask_frequency is not None:
            with replacing(self.folder / MASKS) as partial:
                save_file({"frequency": mask_frequency}, partial)
        self.write(self.folder / RECORD)

    def predictions(self) -> pa.Table:
        """One row per validation and test clip."""
        path = self.folder / PREDICTIONS
        try:
            return pq.ParquetFile(path, page_checksum_verification=True).read()
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{path} is missing or damaged. Run `tmask-cache evaluate {self.name}`.") from error

    def mask_frequency(self) -> dict[str, np.ndarray]:
        """By view: how often each patch of the test clips was masked, [patches]. Empty for a run without a mask."""
        if self.test is None or not (self.folder / MASKS).exists():
            return {}
        return dict(zip(self.test.views, load_file(self.folder / MASKS)["frequency"], strict=True))


def write_curve(folder: Path, curve: list[dict[str, Any]]) -> None:
    with replacing(folder / CURVE) as partial:
        pyarrow.csv.write_csv(pa.Table.from_pylist(curve), partial)


def read_run(folder: Path) -> Run:
    return Run.read(folder / RECORD).model_copy(update={"folder": folder})


def list_runs(workspace: Workspace) -> list[Run]:
    """The finished runs, oldest first."""
    return sorted((read_run(file.parent) for file in workspace.runs.glob(f"*/{RECORD}")), key=lambda run: run.finished)


def load_run(run: PathLike, workspace: PathLike | None = None) -> Run:
    """A run by its folder, or by its name in the workspace."""
    runs = Workspace(workspace).runs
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
