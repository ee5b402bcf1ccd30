"""`export model`: a run as one file that needs no workspace."""

import torch

from tmask_cache.export.result import Exported
from tmask_cache.predict.backbone_names import backbone_of, is_ours, remember
from tmask_cache.predict.earlier_runs import completed
from tmask_cache.predict.model import Predictor
from tmask_cache.predict.model_file import SUFFIX, is_model_file, write_model_file
from tmask_cache.runs.record import load_run, run_workspace
from tmask_cache.system.destinations import destination
from tmask_cache.system.files import PathLike
from tmask_cache.system.progress import log


def export_model(
    run: PathLike, out: PathLike, workspace: PathLike | None = None, *, overwrite: bool = False
) -> Exported:
    """Write a run's trained weights and all that `predict` and `load_model` need besides its backbone."""
    found = load_run(run, workspace)
    path = destination(out, (SUFFIX,), [found.folder], is_model_file, overwrite)
    predictor = completed(Predictor.of(found), found, run_workspace(found, workspace))
    predictor.model(torch.device("cpu"))  # What could not be loaded is not written.
    write_model_file(path, predictor)
    if not is_ours(predictor.card):
        remember(predictor.card)
        log.info(f"On another machine, the file needs the backbone {backbone_of(predictor.card)} as --backbone.")
    return Exported(path, len(found.classes), path.stat().st_size)
