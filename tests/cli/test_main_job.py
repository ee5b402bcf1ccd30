"""The three commands, as a user types them."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from tests.worlds import SIZE
from tmask_cache.cli.main import app


def test_from_videos_to_accuracy_per_view(fresh_world):
    world = fresh_world
    assert {"clips": 48, "classes": 3, "views": ["front", "side"]}.items() <= world.json(
        "import", "csv", world.csv
    ).items()
    assert world.json("info")["next"] == f"tmask-cache extract --workspace {world.workspace}"
    first = world.json("extract", "--backbone", world.backbone, "--image-size", SIZE, "--frames", 4)
    again = world.json("extract")
    assert first["frames_encoded"] == again["frames_reused"] > 0 == again["frames_encoded"] == first["frames_reused"]
    assert again["cache"] == first["cache"]
    on_disk = sum(file.stat().st_size for file in Path(first["cache"]).rglob("c.*"))
    assert first["bytes"] == pytest.approx(on_disk, rel=0.05)

    shutil.rmtree(world.data)
    fitted = world.json("fit-threshold", "--delta", 0.02)
    assert fitted["tau"] == fitted["mode"] + 0.02
    assert Image.open(fitted["histogram"]).width > 500
    trained = world.json("train-probe", "--probe", "step", "--batch-size", 6, "--lr", 0.003)
    assert trained["tau"] == fitted["tau"]
    test = trained["test"]
    assert test["trained_view"]["top1"] > 80  # Without the order of frames, 67 is the most that can be expected.
    assert test["cross_view"]["views"] == ["side"]
    assert test["views"]["front"]["masked_fraction"] == pytest.approx(fitted["masked_fraction"], abs=0.1)
    assert world.json("evaluate", trained["run"])["test"] == test
    assert list(world.json("evaluate", Path(trained["run"]).name, "--view", "side")["test"]["views"]) == ["side"]


@pytest.mark.parametrize(
    "words", [["info"], ["verify"], ["extract"], ["fit-threshold"], ["train-probe", "--epochs", "1"]]
)
def test_without_json_a_command_ends_with_the_next_step_or_its_verdict(world, words):
    result = world.cli(*words)
    assert result.exit_code == 0
    assert result.stdout.splitlines()[-1].startswith("Next: tmask-cache ") or "Faults found: 0." in result.stdout


@pytest.mark.parametrize(("other", "frames"), [(["--storage", "float16", "--frames", "4"], 4), (["--frames", "2"], 2)])
def test_the_next_step_works_as_printed_beside_another_cache_or_sampling(world, tmp_path, other, frames):
    world = world.copy(tmp_path / "with a space")
    result = world.cli("extract", *other)
    for step in ("fit-threshold", "train-probe"):
        words = shlex.split(result.stdout.splitlines()[-1].removeprefix("Next: tmask-cache "))
        assert step in words
        result = CliRunner().invoke(app, words + ["--epochs", "1"] * (step == "train-probe"))
        assert result.exit_code == 0, result.stderr
    (run,) = world.json("info")["runs"]
    assert run["settings"]["frames"] == frames
    assert run["settings"]["cache"] == Path(world.json("extract", "--dry-run", *other)["cache"]).name


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["train-probe", "--probe", "stap"], "no probe 'stap'"),
        (["train-probe", "--mask", "some"], "one of tmask, random, topk, none"),
        (["train-probe", "--tau", "1", "--delta", "1"], "Give one of them"),
        (["train-probe", "--lr", "nan"], "finite"),
        (["train-probe", "--train-view", "side"], "no training clips for side"),
        (["train-probe", "--frames", "8"], "not extracted for this sampling"),
        (["train-probe", "--backbone", "clip-vit-b16"], "No cache was made with"),
        (["train-probe", "--probe", "attn", "--train-queries", "4"], "step and self-attn"),
        (["train-probe", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["extract", "--frames", "100000"], "less than or equal to 512"),
        (["extract", "--view", "back"], "no view 'back'"),
        (["extract", "--image-size", "60"], "Try --image-size 70"),
        (["extract", "--backbone", "dino"], "no backbone 'dino'"),
        (["evaluate", "nothing"], "no run 'nothing'"),
        (["sweep", "nothing.toml"], "no pipeline"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(world, words, cause):
    result = world.cli(*words, "--json")
    assert result.exit_code == 1
    assert cause in result.stderr
    assert cause in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("name", "on_hub"),
    [("dinov2-small", "facebook/dinov2-small"), ("clip-vit-b16", "timm/vit_base_patch16_clip_224.openai")],
)
def test_offline_without_the_weights_the_error_says_how_to_bring_them(fresh_world, tmp_path, name, on_hub):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HOME": str(tmp_path / "empty")}
    command = [sys.executable, "-m", "tmask_cache", "extract", "--backbone", name, "--workspace", fresh_world.workspace]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | offline)
    assert done.returncode == 1
    assert f"hf download {on_hub} --local-dir FOLDER" in done.stderr


@pytest.mark.parametrize("damage", [Path.unlink, lambda weights: os.truncate(weights, 5000)])
def test_a_half_copied_backbone_folder_is_named(fresh_world, tmp_path, damage):
    folder = shutil.copytree(fresh_world.backbone, tmp_path / "copied")
    damage(folder / "model.safetensors")
    result = fresh_world.cli("extract", "--backbone", folder, "--image-size", SIZE)
    assert result.exit_code == 1
    assert str(folder) in result.stderr and "whole copy" in result.stderr


@pytest.mark.parametrize("group", [[], ["import"], ["export"]])
def test_help_cuts_no_description_short(group):
    commands = CliRunner().invoke(app, [*group, "--help"]).stdout.split("Commands:")[1]
    assert "..." not in commands


@pytest.mark.parametrize("text", ["", "# probe = 'attn'\n"])
def test_an_empty_pipeline_does_not_train_the_defaults(world, tmp_path, text):
    (tmp_path / "empty.toml").write_text(text)
    result = world.cli("sweep", tmp_path / "empty.toml", "--dry-run")
    assert result.exit_code == 1
    assert "empty.toml has no settings" in result.stderr


def loaded_by(*words):
    script = (
        "import sys, atexit; atexit.register(lambda: print(*sys.modules)); import tmask_cache.cli.main as m; m.main()"
    )
    done = subprocess.run([sys.executable, "-c", script, *map(str, words)], capture_output=True, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


def test_help_loads_no_heavy_library():
    assert not loaded_by("--help") & {"torch", "numpy", "pyarrow", "matplotlib"}


def test_stage_two_loads_no_decoder_and_no_model_library(world):
    loaded = loaded_by("--workspace", world.workspace, "train-probe", "--epochs", 1)
    assert "torch" in loaded
    assert not loaded & {"av", "transformers", "open_clip"}
