import csv
import shutil

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tmask_cache as tc
from tests import worlds
from tests.finetune.training import finetune
from tests.train.boards import recorded, shown
from tmask_cache.data.clips import CachedClips
from tmask_cache.finetune.loading import load_network
from tmask_cache.runs.predictions import vectors
from tmask_cache.runs.scores import part_of
from tmask_cache.settings import DataSettings
from tmask_cache.system.command_line import suggested
from tmask_cache.train import trainer
from tmask_cache.train.learner import Learner
from tmask_cache.workspace import Workspace

CPU = torch.device("cpu")


def logits(run):
    return vectors(run.predictions(), "logits")


def test_a_network_is_a_run_like_a_probes(pixel_world, tmp_path, device):
    world, words = pixel_world, ["--epochs", 2, "--device", device]
    found = world.json("finetune", "--method", "st-adapter", "--backbone", world.backbone, *words)
    assert found.keys() == world.json("train-probe", "--probe", "linear", *words).keys() | {"trainable_parameters"}
    run = tc.load_run(found["run"])
    stored = load_file(run.folder / "weights.safetensors")
    # Two adapters of 128 to 64 to 128 with a kernel of 3, and a head for three classes.
    assert found["trainable_parameters"] == sum(map(torch.numel, stored.values())) < 2 * (2 * 128 * 64 + 1000)
    backbone = sum(map(torch.numel, load_file(f"{world.backbone}/model.safetensors").values()))
    assert found["parameters"] - found["trainable_parameters"] == pytest.approx(backbone, rel=0.01)
    assert {name.partition(".")[0] for name in stored} == {"adapters", "classifier"}
    assert world.json("finetune", "--backbone", world.backbone, *words) == found

    shutil.rmtree(world.data)
    assert world.json("evaluate", run.name, "--device", device)["test"] == found["test"]
    tc.export_embeddings(run, tmp_path / "out.h5", compute=tc.Compute(device=device))
    with h5py.File(tmp_path / "out.h5") as file:
        saved = vectors(part_of(run.predictions(), "test"), "embedding")
        np.testing.assert_allclose(file["embeddings"][-len(saved) :], saved, atol=1e-5 if device == "cpu" else 0.05)
    assert tc.export_predictions(run, tmp_path / "out.parquet").rows == 30
    assert world.cli("verify").exit_code == 0


def test_a_network_takes_all_splits_shots_and_tensorboard_and_is_among_the_results(pixel_world):
    world, words = pixel_world, ["--split", "all", "--shots", 1, "--tensorboard", "--epochs", 2, "--device", "cpu"]
    (listed,) = world.json("finetune", "--backbone", world.backbone, *words)["runs"]
    run = tc.load_run(listed["run"])
    assert (run.class_counts, run.settings["keep_epoch"]) == ([1, 1, 1], "last") and shown(run.folder) == recorded(run)
    rows = [(row["kind"], row["probe"], row["view"], row["shots"]) for row in tc.results(world.workspace)]
    assert rows == [("finetuned", "st-adapter", view, 1) for view in ("front", "side")]


def test_an_interrupted_run_resumes_to_the_same_result(pixel_world, monkeypatch):
    clean = finetune(pixel_world, epochs=3, flip=True)
    expected = logits(clean), (clean.folder / "curve.csv").read_text()
    shutil.rmtree(clean.folder)
    save, epochs = Learner.save_checkpoint, []

    def save_and_stop(learner):
        save(learner)
        epochs.append(len(learner.curve))
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Learner, "save_checkpoint", save_and_stop)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            finetune(pixel_world, epochs=3, flip=True)
    resumed = finetune(pixel_world, epochs=3, flip=True)
    assert epochs == [1, 2, 3] and (resumed.folder / "curve.csv").read_text() == expected[1]
    np.testing.assert_array_equal(logits(resumed), expected[0])


def test_other_starting_weights_make_another_run_and_cannot_serve_the_old_one(pixel_world, tmp_path):
    folder = worlds.tiny_backbone(tmp_path / "mine", seed=1)
    first = finetune(pixel_world, backbone=folder, epochs=1)
    worlds.tiny_backbone(folder, seed=2)
    with pytest.raises(tc.UserError, match="other weights"):
        tc.evaluate_run(first)
    assert finetune(pixel_world, backbone=folder, epochs=1).name != first.name


def test_calibration_draws_its_variants_and_the_report_has_both_runs(pixel_world):
    base = finetune(pixel_world)
    calibrated = tc.calibrate_run(base, tc.CalibrationSettings(epochs=2, rare_samples=5, common_samples=5))
    plain, varied = (load_file(base.folder / f"train_embeddings.{n}.safetensors")["embeddings"] for n in (0, 1))
    assert calibrated.identity.calibration["augment"] == 1 and (plain != varied).any(1).all()
    expected = logits(calibrated)
    tc.evaluate_run(calibrated, compute=tc.Compute(device="cpu"))
    np.testing.assert_allclose(logits(calibrated), expected, atol=1e-4)

    pixel_world.train(probe="linear")
    report = tc.build_report(pixel_world.workspace).page.parent
    for table, column in (("accuracy", "Method"), ("common-rare", "Method"), ("silhouette", "Embedding")):
        with (report / f"tables/{table}.csv").open() as file:
            assert "ST-Adapter" in {row[column] for row in csv.DictReader(file)}


def test_calibration_augments_no_more_than_the_network_was(pixel_world):
    few = tc.CalibrationSettings(epochs=1, rare_samples=2, common_samples=2)
    # Too slight a gain to change a byte.
    base = finetune(pixel_world, epochs=1, crop=1, brightness=1e-4)
    tc.calibrate_run(base, few)
    plain, varied = (load_file(base.folder / f"train_embeddings.{n}.safetensors")["embeddings"] for n in (0, 1))
    torch.testing.assert_close(varied, plain)

    base = finetune(pixel_world, epochs=1, crop=1, brightness=0)
    assert tc.calibrate_run(base, few).identity.calibration["augment"] == 0
    with pytest.raises(tc.UserError, match="plain copies"):
        tc.calibrate_run(base, few.changed(augment=1))


@pytest.mark.parametrize("windows", [2, 3])
def test_predict_gives_a_clip_the_logits_of_evaluate_from_the_cache_or_the_video(pixel_world, windows, device):
    world, video = pixel_world, pixel_world.data / "front/s4.mp4"
    world.edit_manifest(lambda text: text + "front/s4.mp4,left,whole,s4,test,,,all\n")
    world.extract(backbone="pixels")
    run = finetune(world, device, epochs=1, test_windows=windows)
    expected = logits(run)[np.array(run.predictions()["view"].to_pylist()) == "whole"]
    for _ in ("cached", "decoded"):
        found = tc.predict_video(run, video, tc.PredictSettings(whole=True), device=device)
        np.testing.assert_allclose(found.logits, expected, atol=1e-4)
        shutil.rmtree(world.workspace / "caches", ignore_errors=True)
    segments = tc.predict_video(run, video, device=device).segments
    assert (segments[0].start_frame, segments[-1].end_frame) == (0, sum(worlds.CLIP_LENGTHS))


def test_two_test_windows_are_scored_where_asked(pixel_world):
    usual, run = finetune(pixel_world, epochs=1), finetune(pixel_world, epochs=1, test_windows=2)
    data, model = CachedClips(Workspace(pixel_world.workspace), DataSettings(backbone="pixels")), load_network(run, CPU)
    clips, expected = data.val.clips, []
    assert (clips.pools.sizes > clips.pools.window).any() and run.name != usual.name
    for starts in clips.pools.test_windows(2):
        rows = clips.rows[0, starts[:, None] + np.arange(clips.pools.window)]
        pixels = torch.from_numpy(data.cache.read("pixels", rows.ravel())).unflatten(0, rows.shape)
        expected.append(model.probe(pixels).mean(0).detach())
    np.testing.assert_allclose(logits(run)[: len(clips)], torch.stack(expected), atol=1e-5)
    assert np.abs(logits(run) - logits(usual)).max() > 1e-5


def test_without_pixels_the_command_that_is_suggested_makes_them(world):
    words = ["finetune", "--backbone", world.backbone, "--image-size", 28, "--epochs", 1, "--shots", 1, "--split", 0]
    refused = world.cli(*words)
    (command,) = suggested(refused.stderr)
    assert refused.exit_code == 1 and "--split 0" in command and not list(world.workspace.glob("runs/*"))
    world.json(*command.split()[1:])
    assert tc.load_run(world.json(*words)["run"]).class_counts == [1, 1, 1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--method", "swin"], "Give one of st-adapter, aim"),
        (["--method", "vita-clip", "--backbone", "dinov2-small"], "cannot use the backbone"),
        (["--backbone", "clip-vit-b16"], "no multiple"),
        (["--mask", "tmask"], "--mask does not apply"),
        (["--probe", "step"], "--probe does not apply"),
        (["--augment", 2], "--crop and --brightness"),
        (["--layer", 2], "--layer does not apply"),
        (["--image-size", 28], "extract --backbone pixels --image-size 28"),
        (["--frames", 8], "--frames 8"),
    ],
)
def test_a_mistake_is_refused_before_any_work(_with_pixels, words, message):
    result = _with_pixels.cli("finetune", *words)
    assert result.exit_code == 1 and message in result.stderr
    assert not list(_with_pixels.workspace.glob("runs/*"))
