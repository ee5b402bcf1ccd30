"""Any run as a model that takes tokens."""

from dataclasses import replace

import torch

from tmask_cache.runs.record import Run
from tmask_cache.train.loading import load_probe
from tmask_cache.train.model import Model
from tmask_cache.transdarc.head import stored_classifier
from tmask_cache.transdarc.record import read_calibration


def load_model(run: Run, device: torch.device) -> Model:
    if run.kind != "calibrated":
        return load_probe(run, device)
    model = load_probe(run, device, lambda weights: stored_classifier(run, weights))
    # A random mask belongs to the probe, whichever seed its head was calibrated with.
    return replace(model, seed=read_calibration(run).base_seed)
