"""The probe of a run that a user names, which may be of a kind that has none."""

import torch

from tmask_cache.errors import UserError
from tmask_cache.runs.record import Run
from tmask_cache.train.heads import Head
from tmask_cache.train.scoring import load_head


def trained_head(run: Run, device: torch.device) -> Head:
    if run.kind == "external" or run.cache_identity is None:
        raise UserError(
            f"The run {run.name} was made from another model's outputs, so it has no probe to apply to frames. "
            "Give a run that `train-probe` or `sweep` made; `tmask-cache list` shows them."
        )
    return load_head(run, device)
