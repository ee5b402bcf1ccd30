import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import tmask_cache as tc
from tests.transdarc.test_calibrate import CPU
from tests.worlds import SIZE
from tmask_cache.demo.cabin import render_cabin
from tmask_cache.manifest.importers.driveact import NIR_VIEWS, TASKS
from tmask_cache.sweep.pipeline import Pipeline

PIPELINE = """
[base]
probe = "linear"
epochs = 2
[grid]
lr = [0.01, 0.001]
[calibrate]
epochs = 2
common_samples = 10
head = ["attention", "plain"]
"""


def write(world, text):
    path = world.root / "own.toml"
    path.write_text(text)
    return path


def test_a_sweep_calibrates_each_run_as_the_command_would(world):
    path = write(world, PIPELINE)
    planned = world.json("sweep", path, "--seeds", 2, "--dry-run", "--device", "cpu")["runs"]
    runs = world.json("sweep", path, "--seeds", 2, "--device", "cpu")["runs"]
    assert [(run["run"], run["settings"]) for run in runs] == [(run["run"], run["settings"]) for run in planned]
    assert [run["settings"]["probe"] for run in runs] == ["linear"] * 4 + ["transdarc"] * 8
    # One learning rate, with both its seeds, for the probe and for each head.
    assert sum(run["chosen"] for run in runs) == 6
    settings = tc.CalibrationSettings(epochs=2, common_samples=10)
    assert str(tc.calibrate_run(runs[0]["run"], settings, compute=CPU).folder) == runs[4]["run"]
    again = world.cli("sweep", path, "--seeds", 2, "--device", "cpu").stdout
    assert again.count("4 reused") == 3
    assert "cal. head" in again and again.count("cal. ") == again.count("cal. head")


def test_missing_variants_stop_a_sweep_before_it_trains(world):
    path = write(world, PIPELINE + "augment = [0, 1]")
    planned = tc.run_sweep(path, world.workspace, CPU, dry_run=True)
    assert [run.status for run in planned.runs] == ["to train"] * 6 + ["needs extraction"] * 4
    assert "--augment 1" in world.cli("sweep", path).stderr
    assert not list(world.workspace.glob("runs/*"))


def test_a_diverged_head_does_not_stop_a_sweep_and_a_diverged_probe_is_not_calibrated(world):
    text = PIPELINE.replace("0.001", "1e30").replace('head = ["attention", "plain"]', "lr = [1e20, 0.001]")
    swept = tc.run_sweep(write(world, text), world.workspace, CPU)
    assert [run.status for run in swept.runs] == ["done", "diverged", "diverged", "done"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[calibrate]\nheads = 2", r"under \[calibrate\]: There is no setting 'heads'"),
        ("[calibrate]\neta = []", "empty list"),
        ("calibrate = true", "must be tables"),
        (f"[grid]\nseed = {list(range(200))}\n[calibrate]\neta = {list(range(1, 200))}", "40,000 runs"),
    ],
)
def test_a_wrong_calibrate_table_is_refused(world, text, message):
    with pytest.raises(tc.UserError, match=message):
        tc.run_sweep(write(world, text), world.workspace, CPU)


@pytest.fixture(scope="module")
def cabin(tmp_path_factory, backbone):
    """The synthetic cabin, extracted as the pipelines ask. Of the unseen sensors only nir_back is extracted."""
    root = tmp_path_factory.mktemp("cabin")
    render_cabin(root / "data", drivers=3)
    tc.import_driveact(root / "data", root / "workspace")
    how = tc.ExtractSettings(backbone=backbone, image_size=SIZE, frames=2, sampling="spread", precision="float32")
    # Every level has the same clips here, and with three drivers the splits' training clips are all of them.
    for split in range(3):
        tc.extract_tokens(how.changed(view="nir_front_top", split=split, augment=1), root / "workspace", CPU)
    tc.extract_tokens(how.changed(view="nir_back"), root / "workspace", CPU)
    shutil.rmtree(root / "data")
    return root / "workspace"


@pytest.mark.parametrize(
    ("name", "runs_a_split"), [("components", 17), ("head", 3), ("common-rare", 2), ("sensors", 2), ("tasks", 10)]
)
def test_each_shipped_pipeline_makes_the_runs_that_it_announces(cabin, monkeypatch, name, runs_a_split):
    pipeline = Pipeline.read(f"transdarc-{name}")
    assert f"Expect {runs_a_split} runs a split" in Path(pipeline.source).read_text()
    shortened = replace(pipeline, calibrate=[grid | {"epochs": 1, "batch_size": 4096} for grid in pipeline.calibrate])
    monkeypatch.setattr(Pipeline, "read", lambda name: shortened)
    runs = tc.run_sweep(name, cabin, CPU, overrides=tc.ProbeSettings(epochs=1)).runs
    assert sorted(run.settings["split"] for run in runs) == sorted([0, 1, 2] * runs_a_split)
    assert {run.settings["task"] for run in runs} == (set(TASKS) if name == "tasks" else {"midlevel"})
    for run in runs:
        assert run.validation
        assert run.test.cross_view.views == ["nir_back"]
        assert set(run.test.skipped_views) == set(NIR_VIEWS) - {"nir_front_top", "nir_back"}


def test_sensors_that_are_not_imported_are_named_but_a_misspelt_one_is_refused(cabin, monkeypatch):
    notes = []
    monkeypatch.setattr("tmask_cache.sweep.pipeline.log.info", notes.append)
    tc.run_sweep("transdarc-sensors", cabin, CPU, dry_run=True)
    assert "Skipping kinect_color, kinect_depth: not imported." in notes
    with pytest.raises(tc.UserError, match="no view 'nir_bak'"):
        tc.run_sweep("transdarc-sensors", cabin, CPU, overrides=tc.ProbeSettings(test_view=["nir_back", "nir_bak"]))
