"""What a user names as the model to predict with."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from tmask_cache.data.clips import CachedClips
from tmask_cache.predict.backbone_names import trusted_backbone, with_backbone
from tmask_cache.predict.earlier_runs import completed
from tmask_cache.predict.model import Predictor
from tmask_cache.predict.model_file import SUFFIX, read_model_file
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.runs.record import CURVE, RECORD, Run, load_run, run_workspace
from tmask_cache.system.files import PathLike, user_path
from tmask_cache.workspace import Workspace


@dataclass(frozen=True)
class Opened:
    predictor: Predictor
    workspace: Workspace
    """Where cached tokens are looked for. It need not exist."""
    inputs: tuple[Path, ...]
    """The model's files, which no output may replace."""
    path: Path
    """What opens it again, from any folder."""
    run: Run | None
    """None for a model file."""


def open_model(model: PathLike, workspace: PathLike | None, settings: PredictSettings | None = None) -> Opened:
    """A run or a model file. Its card names the backbone as it is to be loaded here."""
    settings, inputs = settings or PredictSettings(), tuple[Path, ...]()
    backbone, run = settings.backbone, None
    if _names_a_file(model):
        path = user_path(model)
        predictor, home, inputs = read_model_file(path, settings.trust_code), Workspace(workspace), (path,)
        backbone = backbone or trusted_backbone(predictor.card, path, settings.trust_code)
    else:
        run = load_run(model, workspace)
        predictor, home = Predictor.of(run), run_workspace(run, workspace)
        inputs = (run.folder / RECORD, run.folder / CURVE)
        path = run.folder
    card = with_backbone(predictor.card, backbone) if backbone else predictor.card
    return Opened(replace(predictor, card=card), home, inputs, path, run)


def open_to_label(
    model: PathLike, workspace: PathLike | None, settings: PredictSettings, clips: CachedClips | None = None
) -> Opened:
    """With all that a search goes by. `clips` are the run's, if they are at hand."""
    opened = open_model(model, workspace, settings)
    if opened.run is None or settings.sliding or settings.whole:
        return opened
    return replace(opened, predictor=completed(opened.predictor, opened.run, clips or opened.workspace))


def _names_a_file(model: PathLike) -> bool:
    if not isinstance(model, str | os.PathLike):
        return False
    return os.fspath(model).lower().endswith(SUFFIX) or os.path.isfile(user_path(model))  # noqa: PTH113 (any length)
