import json
import shutil

import numpy as np
import pyarrow.csv
import pytest
import torch
from safetensors.numpy import load_file

import tmask_cache as tc
from tmask_cache.runs.calibration import read_calibration, read_embedding_sample
from tmask_cache.runs.predictions import vectors
from tmask_cache.train import bases
from tmask_cache.train.scoring import load_head

CPU = tc.Compute(device="cpu")
QUICK = {"epochs": 4, "rare_samples": 20, "common_samples": 20, "mine_every": 2, "precision": "float32"}


def calibrate(world, run, compute=CPU, **settings):
    return tc.calibrate_run(run.folder, tc.CalibrationSettings(**{**QUICK, **settings}), world.workspace, compute)


def weights(run):
    return (run.folder / "weights.safetensors").read_bytes()


@pytest.mark.parametrize(("probe", "mask"), [("linear", "none"), ("attn", "random"), ("step", "tmask")])
def test_scoring_from_the_cache_repeats_the_recorded_logits_without_the_base_run(world, probe, mask, device):
    compute = tc.Compute(device=device)
    base = world.train(compute, probe=probe, mask=mask, epochs=1)
    run = calibrate(world, base, compute, seed=5)
    recorded = run.predictions()
    assert recorded.column_names == base.predictions().column_names
    assert recorded["embedding"] == base.predictions()["embedding"]
    assert run.mask_frequency().keys() == base.mask_frequency().keys()
    shutil.rmtree(base.folder)
    assert load_head(run, torch.device(device)).tau == base.tau
    assert tc.evaluate_run(run.folder, compute=compute) == run.test
    np.testing.assert_allclose(vectors(run.predictions(), "logits"), vectors(recorded, "logits"), atol=1e-5)
