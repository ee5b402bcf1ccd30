"""Suggested commands run as they are printed, and results say what is wrong with them."""

import shlex
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import tmask_cache as tc
from tests import worlds
from tmask_cache.cli.main import app
from tmask_cache.system.command_line import command_line, suggested, with_workspace

VIEW = "driver's `side` $HOME"


def paste(line):
    """A real shell splits the line."""
    program, *words = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {line}"], text=True).split("\0")[:-1]
    assert program == "tmask-cache"
    quick = ["--epochs", "1"] * (words[0] == "train-probe")
    result = CliRunner().invoke(app, words + quick, catch_exceptions=False)
    assert result.exit_code == 0, (line, result.stderr)
    return result


def follow_info(world):
    steps = []
    while len(steps) < 6 and not (line := world.json("info")["next"]).startswith("tmask-cache report"):
        assert world.cli("info").stdout.splitlines()[-1] == f"Next: {line}"
        paste(line)
        steps.append(line.split()[1])
    return steps


@pytest.fixture
def awkward(world, tmp_path, monkeypatch):
    """Two training views, two caches and two samplings, away from the default workspace."""
    monkeypatch.chdir(tmp_path)
    world = world.copy(tmp_path / 'Bob\'s "study" `1`')
    world.edit_manifest(lambda text: text.replace(",front,s0,", f",{VIEW},s0,").replace(",front,s3,", f",{VIEW},s3,"))
    world.extract(frames=2)
    world.extract(storage="float16")
    return world


@given(st.text("a '\"`$\\-\n", min_size=1), st.text("a '\"`$\\\n", min_size=1))
def test_the_workspace_joins_each_command_whatever_the_names(view, workspace):
    message = with_workspace(f"Run `{command_line('extract', view=view)}`. It's `tmask-cache info`.", workspace)
    assert [shlex.split(line)[1:] for line in suggested(with_workspace(message, "another"))] == [
        ["extract", "--view", view, "--workspace", workspace],
        ["info", "--workspace", workspace],
    ]


def test_info_leads_to_a_report_and_back_to_it_after_each_change(awkward):
    world = awkward
    assert follow_info(world) == ["fit-threshold", "train-probe"]
    (run,) = world.json("info")["runs"]

    world.csv.write_text(world.csv.read_text().replace("mp4,blink,side,s4", "mp4,left,side,s4"))
    assert "clips.csv has been edited" in world.cli("info").stdout
    assert follow_info(world) == ["import", "evaluate"]

    noise = np.random.default_rng(1).integers(0, 255, (148, 56, 56, 3), np.uint8)
    worlds.write_video(world.data / "front/s0.mp4", list(noise))
    for command in ("info", "list"):
        assert f"{run['name']} is outdated: " in world.cli(command).stdout
    assert follow_info(world) == ["extract", "train-probe"]
    old, new = world.json("info")["runs"]
    assert (old["status"], new["status"], new["settings"]) == ("outdated", "done", old["settings"])

    next(world.workspace.glob("caches/*/index/c.0.0")).write_text("lost")
    assert world.json("info")["next"].startswith("tmask-cache verify --repair")
    for line in paste(world.json("info")["next"]).stdout.split("Next: ")[1:]:
        paste(line.strip())
    assert world.json("verify")["faults"] == []


def test_errors_name_the_workspace_also_where_a_run_brought_it(awkward):
    world, cache = awkward, min(awkward.workspace.glob("caches/[!.]*")).name
    words = ["train-probe", "--cache", cache, "--frames", 4, "--train-view", VIEW, "--probe", "attn", "--epochs", 1]
    (line,) = suggested(world.cli(*words, "--augment", 1).stderr)
    paste(line)
    run = world.json(*words, "--augment", 1)["run"]
    world.edit_manifest(lambda text: text.replace(f"mp4,blink,{VIEW},s0", f"mp4,left,{VIEW},s0"))
    (line,) = suggested(CliRunner().invoke(app, ["export", "predictions", run, "--out", "p.parquet"]).stderr)
    assert paste(line).stdout.splitlines()[-1].endswith(f"report --workspace {shlex.quote(str(world.workspace))}")


def test_info_says_which_device_and_why(world, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    device = world.json("info")["device"]
    assert device.startswith(("cpu, because", "mps")) and f"Device: {device}" in world.cli("info").stdout


def test_a_result_that_is_not_above_guessing_says_so(world, tmp_path):
    good = world.json("train-probe", "--probe", "step", "--batch-size", 6, "--lr", 0.003)
    assert good["above_guessing"]["trained_view"]
    (tmp_path / "idle.toml").write_text("[base]\nprobe = 'linear'\nlr = 1e-12\nepochs = 1\n")
    idle = world.train(probe="linear", lr=1e-12, epochs=1)
    for words in (
        ["train-probe", "--probe", "linear", "--lr", 1e-12, "--epochs", 1],
        ["evaluate", idle.name],
        ["evaluate", idle.name, "--view", "front"],
        ["calibrate", idle.name, "--epochs", 1, "--lr", 1e-12],
        ["sweep", tmp_path / "idle.toml"],
    ):
        printed = world.json(*words)
        assert printed.get("runs", [printed])[0]["above_guessing"]["trained_view"] is False
        assert "not above guessing" in world.cli(*words).stdout
    assert len(repr(tc.workspace_info(None, world.workspace))) < 1000
