"""Damage to any stored file is found by `verify`, and gives no command a traceback."""

import itertools
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tmask_cache as tc
from tmask_cache.data.clips import CachedClips
from tmask_cache.runs.thresholds import latest_threshold
from tmask_cache.system.command_line import suggested
from tmask_cache.system.tensors import save_tensors
from tmask_cache.workspace import Workspace


def zero(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + bytes(len(content) // 4) + content[-len(content) // 4 :])


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.fixture(scope="module")
def _studied(_extracted, tmp_path_factory):
    world = _extracted.copy(tmp_path_factory.mktemp("studied") / "world")
    tc.fit_threshold(None, world.workspace)
    run = world.train(probe="attn", epochs=1)
    tc.calibrate_run(run, tc.CalibrationSettings(epochs=1, rare_samples=4, common_samples=4))
    save_tensors(world.workspace / "strips" / "0.safetensors", {"pixels": np.ones(500)})
    return world


@pytest.fixture
def studied(_studied, tmp_path):
    return _studied.copy(tmp_path / "world")


def stored_files(world):
    """Without sources.json, which only saves time and is made anew wherever it fails its checksum."""
    files = set(world.workspace.rglob("*")) - {world.workspace / "sources.json"}
    return sorted(path for path in files if path.is_file() and path.stat().st_size)


def test_damage_to_any_file_is_found_and_named(studied, tmp_path):
    files, runs = stored_files(studied), sorted(studied.workspace.glob("runs/*"))
    sound = studied.json("verify")
    assert sound["files"] == sum("caches" not in path.parts for path in files) and not sound["without_checksum"]
    for path, damage in zip(files, itertools.cycle([zero, truncate, Path.unlink])):
        content = path.read_bytes()
        damage(path)
        result = studied.cli("verify")
        needed = path.suffix != ".png" and "train_embeddings" not in path.name
        if path.exists() or (needed and {"runs", "caches"} & set(path.relative_to(studied.workspace).parts)):
            assert result.exit_code == 1 and path.name in result.stdout, path
        assert studied.cli("info").exit_code == studied.cli("list").exit_code == 0
        run = path.parent if path.parent in runs else runs[0]
        studied.cli("export", "predictions", run, "--out", tmp_path / "p.parquet")
        path.write_bytes(content)


def test_repair_drops_what_is_made_again_and_never_a_run(studied):
    shutil.rmtree(studied.cache)
    (run,) = studied.workspace.glob("runs/attn-*")
    (picture,) = studied.workspace.glob("thresholds/*.png")
    spare = [*studied.workspace.glob("strips/*"), *run.glob("train_embeddings*"), run / "checkpoint.safetensors"]
    shutil.copy(run / "weights.safetensors", spare[-1])
    for path in (*spare, picture):
        truncate(path)
    assert len(spare) == 3 and len(studied.json("verify", "--repair")["faults"]) == 4
    assert not any(path.exists() for path in spare) and Image.open(picture).convert("L").width == 960

    zero(run / "weights.safetensors")
    before = stored_files(studied)
    result = studied.cli("verify", "--repair")
    assert result.exit_code == 1 and stored_files(studied) == before
    studied.json(*shlex.split(suggested(result.stdout)[0])[1:], "--yes")
    assert studied.json("verify")["faults"] == []


def test_released_files_are_counted_and_must_at_least_be_readable(tmp_path):
    workspace = shutil.copytree(Path(__file__).parents[1] / "release/v1/stored", tmp_path / "workspace")
    shutil.rmtree(workspace / "caches")
    files = [*workspace.glob("runs/*/*.*"), *workspace.glob("thresholds/*.json")]
    assert tc.verify_workspace(None, workspace).without_checksum == len(files)
    for path in [*workspace.glob("runs/transdarc-attn-*/*.*"), *workspace.glob("thresholds/*")]:
        content = path.read_bytes()
        path.write_bytes(bytes(len(content)))
        (fault,) = tc.verify_workspace(None, workspace).faults
        assert path.name in fault
        path.write_bytes(content)


def test_no_other_threshold_stands_in_for_a_damaged_one(world):
    def latest(**settings):
        data = CachedClips(Workspace(world.workspace), tc.DataSettings(**settings))
        return latest_threshold(data.workspace, data.cache.identity.fingerprint, data.threshold_digest)

    other = tc.fit_threshold(tc.ThresholdSettings(min_frames=20), world.workspace)
    tc.fit_threshold(None, world.workspace)
    last = tc.fit_threshold(tc.ThresholdSettings(delta=0.3), world.workspace)
    zero(last.record)
    assert latest(min_frames=20).tau == other.tau
    with pytest.raises(tc.UserError, match="damaged") as refused:
        latest()
    world.json(*shlex.split(suggested(str(refused.value))[0])[1:])
    assert latest().tau == last.tau


def test_a_sweep_goes_on_beside_a_damaged_record_and_anothers_damaged_threshold(world):
    pipeline = {"base": {"probe": "attn", "epochs": 1}, "grid": {"seed": [0, 1]}}
    first = tc.run_sweep(pipeline, world.workspace).runs
    zero(first[0].folder / "run.json")
    zero(tc.fit_threshold(tc.ThresholdSettings(min_frames=20), world.workspace).record)
    again = tc.run_sweep(pipeline, world.workspace).runs
    assert [(run.folder, run.status) for run in again] == [(first[0].folder, "done"), (first[1].folder, "reused")]
    zero(world.workspace / "thresholds" / f"{tc.load_run(first[0]).threshold}.json")
    assert "threshold of these clips cannot be told" in world.cli("train-probe").stderr


def test_a_picture_of_the_users_is_not_replaced_by_the_thresholds(world):
    picture = tc.fit_threshold(None, world.workspace).histogram
    Image.new("RGB", (960, 540)).save(picture)
    assert "--overwrite" in world.cli("fit-threshold").stderr
    world.json("fit-threshold", "--overwrite")
    world.json("fit-threshold")
