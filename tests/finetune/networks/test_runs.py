import numpy as np
import pytest
import torch

import tmask_cache as tc
from tests.finetune.training import finetune
from tmask_cache.finetune.networks.methods import METHODS
from tmask_cache.runs.predictions import vectors


@pytest.mark.parametrize("method", ["vita-clip", "m2-clip", "video-swin", "i3d"])
def test_each_kind_of_network_trains_is_calibrated_and_loads_again(method, pixel_world, libraries, shallow, device):
    """18 training clips at a batch of 17 leave one over."""
    described = METHODS[method]
    start = {"backbone": libraries["clip"][0]} if described.frozen else {"backbone": described.backbones[-1]}
    start |= {} if described.frozen else {"weights": "random"}
    run = finetune(pixel_world, device, method=method, epochs=1, batch_size=17, precision="auto", **start)
    few, compute = tc.CalibrationSettings(epochs=1, rare_samples=2, common_samples=2), tc.Compute(device=device)
    calibrated = tc.calibrate_run(run, few, compute=compute)
    saved = vectors(calibrated.predictions(), "logits")
    tc.evaluate_run(calibrated, compute=compute)
    np.testing.assert_allclose(vectors(calibrated.predictions(), "logits"), saved, atol=1e-3 * np.abs(saved).max())


def test_wrong_weights_and_a_batch_of_one_are_refused_before_any_work(pixel_world, shallow, tmp_path):
    torch.save({"conv1.weight": torch.zeros(3, 3)}, tmp_path / "other.pt")
    for words, message in (([tmp_path / "other.pt"], "other.pt"), (["random", "--batch-size", 1], "2 or more")):
        result = pixel_world.cli("finetune", "--method", "tsm", "--weights", *words)
        assert result.exit_code == 1 and message in result.stderr
    assert not list(pixel_world.workspace.glob("runs/*"))
