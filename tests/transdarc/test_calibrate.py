import json
import shutil

import numpy as np
import pyarrow.csv
import pytest
import torch

import tmask_cache as tc
from tests.processes import Job
from tmask_cache.predict.model import load_model
from tmask_cache.runs.predictions import vectors
from tmask_cache.train import scoring
from tmask_cache.transdarc.record import read_calibration, read_embedding_sample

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
    assert getattr(load_model(run, torch.device(device)).mask, "tau", None) == base.tau
    assert tc.evaluate_run(run.folder, compute=compute) == run.test
    np.testing.assert_allclose(vectors(run.predictions(), "logits"), vectors(recorded, "logits"), atol=1e-5)


def test_the_record_holds_the_base_settings_and_only_the_seed_tells_repeats_apart(world):
    first, second = (world.train(probe="linear", seed=seed) for seed in (0, 1))
    runs = [calibrate(world, base) for base in (first, second)]
    assert runs[0].folder != runs[1].folder
    assert runs[1].settings == {**runs[0].settings, "seed": 1}
    assert runs[0].kind == "calibrated"
    assert runs[0].settings.items() >= {**first.settings, "probe": "transdarc", "base_probe": "linear"}.items()
    assert runs[0].settings["calibration_rare_samples"] == 20
    assert read_calibration(runs[1]).base_run == second.name
    # The gate on 256 channels, for 3 classes. The linear probe has nothing but its classifier.
    assert runs[0].parameters == 257 * 256 + 257 * 128 + 129 * 256 + 257 * 3


def test_a_seed_repeats_bit_for_bit_and_leaves_the_global_generator_alone(world):
    base = world.train(probe="linear")
    run = calibrate(world, base)
    before = weights(run)
    shutil.rmtree(run.folder)
    state = torch.manual_seed(99).get_state()
    assert weights(calibrate(world, base)) == before
    assert torch.equal(torch.get_rng_state(), state)
    assert weights(calibrate(world, base, seed=1)) != before


def test_a_finished_run_is_reused_and_the_base_embeds_its_training_clips_once(world, monkeypatch):
    base = world.train(probe="attn", epochs=1)
    run = calibrate(world, base)
    plain = calibrate(world, base, head="plain")
    expected = weights(plain)
    shutil.rmtree(plain.folder)
    with monkeypatch.context() as patch:
        patch.setattr(scoring, "infer", None)
        assert calibrate(world, base, seed=0).finished == run.finished
        assert weights(calibrate(world, base, head="plain")) == expected
    shutil.rmtree(plain.folder)
    (kept,) = base.folder.glob("train_embeddings.*")
    kept.write_bytes(kept.read_bytes()[:-8] + bytes(8))
    assert weights(calibrate(world, base, head="plain")) == expected


def test_changed_test_labels_are_scored_again_without_training(world):
    base = world.train(probe="linear")
    run = calibrate(world, base)
    trained = (run.folder / "weights.safetensors").stat().st_mtime_ns
    world.edit_manifest(lambda text: text.replace("s5.mp4,blink", "s5.mp4,left"))
    again = calibrate(world, base)
    assert again.predictions()["label"].to_pylist().count("blink") == 6
    assert again.test_data != run.test_data
    assert (again.folder / "weights.safetensors").stat().st_mtime_ns == trained


def test_the_kept_epoch_is_the_best_on_validation_clips_and_mining_keeps_its_rhythm(world):
    run = calibrate(world, world.train(probe="linear", keep_epoch="best"), epochs=7, mine_every=3, hard_ratio=1.0)
    curve = pyarrow.csv.read_csv(run.folder / "curve.csv").to_pylist()
    best = max(curve, key=lambda row: (round(row["val_balanced"], 6), -row["val_loss"]))
    assert run.best_epoch == best["epoch"]
    assert run.validation_loss == pytest.approx(best["val_loss"], rel=1e-4)
    assert [row["epoch"] for row in curve if row["hard_samples"]] == [3, 6]


def test_a_diverged_head_is_reported_and_has_no_scores(world):
    base = world.train(probe="linear")
    with pytest.raises(tc.UserError, match=r"diverged.*lower --lr"):
        calibrate(world, base, lr=1e20)
    (folder,) = world.workspace.glob("runs/transdarc-*")
    run = tc.load_run(folder)
    assert (run.status, run.test, run.validation, run.best_epoch) == ("diverged", None, None, None)
    assert "diverged" in world.cli("evaluate", folder).stderr


def test_the_augmented_branch_takes_the_cached_variants(world):
    base = world.train(probe="linear")
    with pytest.raises(tc.UserError, match=r"tmask-cache extract .* --augment 2"):
        calibrate(world, base, augment=2)
    assert calibrate(world, base).settings["calibration_augment"] == 0
    world.extract(augment=2)
    run = calibrate(world, base)
    about, sample = read_calibration(run), read_embedding_sample(run)
    assert run.settings["calibration_augment"] == 2
    assert (about.real_samples, about.generated_samples) == (3 * 18, 2 * 3 * 20)
    assert len(np.unique(sample.after[~sample.after_generated], axis=0)) == 3 * 18
    np.testing.assert_array_equal(sample.before, sample.after[:18])
    assert [run.classes[label] for label in sample.before_labels] == ["left", "right", "blink"] * 6


def test_the_command_says_how_the_classes_were_split_and_takes_only_a_probe(world):
    base = world.train(probe="linear")
    result = world.cli("calibrate", base.name, "--epochs", 1, "--json")
    assert "No class has 100 training clips" in result.stderr
    printed = json.loads(result.stdout)
    assert printed["test"]["cross_view"]["views"] == ["side"]
    assert world.json("evaluate", printed["run"])["test"] == printed["test"]
    assert "is calibrated" in world.cli("calibrate", printed["run"]).stderr
    assert "Give a run" in world.cli("calibrate").stderr
    assert "Give a run" in world.cli("calibrate", base.name, "--split", 0).stderr


def test_samples_that_cannot_fit_are_refused(world, monkeypatch):
    base = world.train(probe="linear")
    monkeypatch.setattr("tmask_cache.system.memory.free_memory", lambda limit: 10**8)
    with pytest.raises(tc.UserError, match="Lower --rare-samples"):
        calibrate(world, base, common_samples=100_000)


def test_a_pass_over_the_hard_samples_lowers_the_next_epochs_loss(world):
    base = world.train(probe="linear")
    how = {"head": "plain", "batch_size": 8, "hard_ratio": 0.5}
    without, mined = (
        pyarrow.csv.read_csv(calibrate(world, base, mine_every=every, **how).folder / "curve.csv")["train_loss"]
        for every in (0, 2)
    )
    assert mined[:2] == without[:2]
    assert mined[2].as_py() < without[2].as_py()


@pytest.mark.parametrize(("every", "noted"), [(5, True), (1, False), (0, False)])
def test_mining_that_came_after_the_kept_epoch_is_noted(world, caplog, every, noted):
    with caplog.at_level("INFO", "tmask_cache"):
        calibrate(world, world.train(probe="linear"), mine_every=every)
    assert ("Mining had no effect" in caplog.text) == noted


def test_a_killed_calibration_resumes_to_the_same_head(world):
    arguments = {"run": world.train(probe="linear").folder, "settings": tc.CalibrationSettings(**QUICK), "compute": CPU}
    run = Job(tc.calibrate_run, **arguments).result()
    expected = weights(run)
    shutil.rmtree(run.folder)
    assert Job(tc.calibrate_run, "kill", after_writes=9, **arguments).result() is None
    assert (run.folder / "checkpoint.safetensors").exists()
    assert weights(Job(tc.calibrate_run, **arguments).result()) == expected
