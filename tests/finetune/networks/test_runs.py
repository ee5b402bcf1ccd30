import contextlib
import csv

import numpy as np
import pytest
import torch

import tmask_cache as tc
from tests.finetune.training import finetune, paper
from tests.train.test_accelerator import META, OneDevice
from tmask_cache.data.clips import CachedClips
from tmask_cache.data.pixel_batches import Augmentation, PixelBatches
from tmask_cache.finetune.networks.methods import METHODS
from tmask_cache.runs.predictions import vectors
from tmask_cache.settings import DataSettings
from tmask_cache.system.memory import Budget
from tmask_cache.train.learner import Learner, Recipe
from tmask_cache.train.memory import Pace
from tmask_cache.train.model import Model
from tmask_cache.train.trainer import Lesson, Trainer
from tmask_cache.workspace import Workspace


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


@pytest.mark.parametrize("method", METHODS)
def test_an_epoch_stays_on_its_device_and_waits_for_it_only_at_the_end(method, _with_pixels, tiny, monkeypatch):
    monkeypatch.setattr(Model, "autocast", lambda *given: contextlib.nullcontext())  # The meta device has none.
    data, done = CachedClips(Workspace(_with_pixels.workspace), DataSettings(backbone="pixels")), []
    clips = data.train.clips.take(np.arange(3))
    learner = Learner(Model(tiny(method, size=56)), Recipe(0, 1, 3, 1e-3, 0.05), np.ones(3), META)
    source = PixelBatches(data.cache, clips, Augmentation(flip=True), META, Budget(META, 2**30))
    trainer = Trainer([learner], Lesson(source, data.labels(clips), Pace(3)), META)
    with OneDevice(), pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        trainer.train_epoch([learner], 0, done.append)
    assert done == [3]


def test_paper_trains_every_baseline_on_the_probes_clips_and_reports_it(fresh_world, libraries, shallow):
    world, clip = fresh_world, libraries["clip"][0]
    words = paper(world, "--image-size", 56, "--baselines", "--device", "cpu")
    refused = world.cli(*words, "--method", "i3d")
    assert "--weights i3d=FILE" in refused.stderr and not list(world.workspace.glob("caches/*"))
    for method, described in METHODS.items():
        words += ["--method", f"{method}={clip if described.frozen else described.backbones[-1]}"]
        words += [] if described.frozen else ["--weights", f"{method}=random"]
    runs = [tc.load_run(run["run"]) for run in world.json(*words)["runs"]]
    assert len({(run.training_data, run.test_data) for run in runs}) == 1
    (table,) = world.workspace.glob("**/tables/accuracy.csv")
    with table.open() as file:
        assert {row["Method"] for row in csv.DictReader(file)} >= {method.title for method in METHODS.values()}
    again = world.json(*words, "--dry-run")
    assert (again["baselines"]["flops"], again["bytes"]) == (0, 0)
