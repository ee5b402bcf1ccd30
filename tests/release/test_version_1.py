"""A synthetic workspace that commit 4688877 stored (see make.py) opens whole, and none of its work is done again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tmask_cache as tc
from tests.worlds import World
from tmask_cache.predict.model_file import read_model_file
from tmask_cache.runs.predictions import vectors

RELEASED = Path(__file__).parent / "v1"
RECORDS = {file.parent.name: json.loads(file.read_bytes()) for file in sorted(RELEASED.glob("stored/runs/*/run.json"))}
UNFINISHED = "tempo-tmask-f28d5d4a7675"
CPU = tc.Compute(device="cpu")


@pytest.fixture
def released(tmp_path, monkeypatch):
    root = shutil.copytree(RELEASED, tmp_path / "study")
    (root / "stored").rename(root / "workspace")
    monkeypatch.chdir(root)
    monkeypatch.syspath_prepend(RELEASED)
    return World(root, "hf:backbone")


def train(**settings):
    return tc.train_probe(tc.ProbeSettings(epochs=4, batch_size=8, precision="float32", **settings), None, CPU)


def weights_of_all_runs():
    return {file: file.stat().st_mtime_ns for file in Path("workspace/runs").glob("*/weights.safetensors")}


def test_everything_is_listed_sound_and_reported(released):
    statuses = {item.name: item.status for item in tc.list_stored()}
    assert statuses.pop(UNFINISHED) == "unfinished"
    assert len(statuses) == len(RECORDS) + 2 == 13 and set(statuses.values()) == {"done"}
    assert tc.verify_workspace().faults == []
    assert tc.build_report().unused_runs == {}


@pytest.mark.parametrize("settings", [{}, {"backbone": "hf:backbone", "image_size": 56, "frames": 4}])
def test_nothing_is_encoded_again(released, settings):
    before = released.cache
    tc.import_csv(released.csv)
    done = tc.extract_tokens(tc.ExtractSettings(**settings), None, CPU)
    assert (done.cache, done.frames_encoded) == (before, 0)


def test_the_backbone_still_gives_the_cached_tokens(released):
    video, old = "front/s4.mp4", tc.open_cache(released.cache)
    new = tc.open_cache(World(released.root, "hf:backbone").extract(fit="crop", storage="float16").cache)
    frames = old.frames(video)
    np.testing.assert_allclose(new.pooled(video, frames), old.pooled(video, frames), atol=2e-3)


@pytest.mark.parametrize("name", RECORDS)
def test_every_run_keeps_its_scores(released, name):
    before = vectors(tc.load_run(name).predictions(), "logits")
    scores = tc.evaluate_run(name, None, CPU)
    for scope in ("trained_view", "cross_view"):
        assert getattr(scores, scope).model_dump().items() >= RECORDS[name]["test"][scope].items()
    np.testing.assert_allclose(vectors(tc.load_run(name).predictions(), "logits"), before, atol=1e-4)


def test_the_same_commands_find_the_same_runs(released):
    before = weights_of_all_runs()
    tc.import_csv(released.csv)
    runs = [train(probe=name) for name in ("linear", "attn", "self-attn", "step", "tempo", "release_probe:Mean")]
    runs += [train(probe="attn", mask="random"), train(probe="step", mask="none", train_queries=8)]
    calibration = tc.CalibrationSettings(epochs=3, rare_samples=20, common_samples=20, precision="float32")
    runs.append(tc.calibrate_run(runs[1].folder, calibration, None, CPU))
    tc.export_predictions(runs[4].folder, "predictions.parquet")
    runs.append(tc.score_predictions("predictions.parquet", name="other"))
    assert {run.name for run in runs} < set(RECORDS)
    assert weights_of_all_runs() == before


def test_an_interrupted_run_resumes(released, caplog):
    with caplog.at_level("INFO", "tmask_cache"):
        assert train(probe="tempo", seed=1).name == UNFINISHED
    assert f"Resuming {UNFINISHED} after epoch 2" in caplog.text


def test_a_run_still_predicts(released):
    (name,) = (name for name in RECORDS if name.startswith("tempo"))
    predicted = tc.predict_video(name, "data/front/s4.mp4", device="cpu")
    assert predicted.segments[-1].end_frame == 148


@pytest.mark.parametrize("probe", ["step", "self-attn"])
def test_an_exported_run_has_what_a_new_one_records_for_the_search(released, probe):
    old, new = train(probe=probe), train(probe=probe, seed=1)
    card = read_model_file(tc.export_model(old.folder, "model.safetensors").file, trust_code=False).card
    assert (old.typical_motion, old.clip_range) == ("", None) and new.typical_motion
    assert (card.typical_motion, card.clip_range) == (new.typical_motion, new.clip_range)


def test_new_runs_keep_their_epoch_as_the_released_ones_did_unless_told_otherwise(released):
    assert train(probe="linear", seed=1).settings["keep_epoch"] == "best"
    assert train(probe="linear", keep_epoch="last").name not in RECORDS
