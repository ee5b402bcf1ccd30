"""What a user names as the model to predict with."""

from dataclasses import dataclass
from pathlib import Path

from tmask_cache.predict.model import Predictor
from tmask_cache.runs.record import CURVE, RECORD, load_run, run_workspace
from tmask_cache.system.files import PathLike
from tmask_cache.workspace import Workspace


@dataclass(frozen=True)
class Opened:
    predictor: Predictor
    workspace: Workspace
    """Where cached tokens are looked for. It need not exist."""
    inputs: tuple[Path, ...]
    """The model's files, which no output may replace."""


def open_model(model: PathLike, workspace: PathLike | None) -> Opened:
    run = load_run(model, workspace)
    return Opened(Predictor.of(run), run_workspace(run, workspace), (run.folder / RECORD, run.folder / CURVE))
