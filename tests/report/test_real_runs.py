"""The report on small runs that were really trained: stale and damaged ones, strips, and the commands it suggests."""

import errno
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import tmask_cache as tc
from tests import worlds
from tmask_cache.cli.main import app
from tmask_cache.commands.report_strips import make_strips
from tmask_cache.report import contents
from tmask_cache.report.contents import SECTIONS
from tmask_cache.report.sections import embeddings, transdarc
from tmask_cache.report.strips import load_strips
from tmask_cache.report.study import read_records
from tmask_cache.workspace import Workspace

RULE = "import torch\ndef rule(tokens, distances, k):\n    return (torch.arange(16) < k).expand(tokens.shape[:3])\n"


def records(world):
    return read_records(Workspace(world.workspace))


def replace_video(world, name):
    worlds.write_video(world.data / name, list(np.random.default_rng(1).integers(0, 255, (148, 56, 56, 3), np.uint8)))


def follow(text):
    """Run each command of a text as a shell would read it."""
    commands = re.findall(r"`tmask-cache ([^`]*)`", text)
    for command in commands:
        result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == 0, (command, result.stderr)
    return len(commands)


def test_runs_from_before_and_after_a_test_video_was_replaced_are_compared_only_once_scored_alike(world):
    world.extract(storage="float16")
    cache = {"cache": str(world.extract(storage="uint8").cache)}
    old = world.train(probe="attn", mask="none", epochs=1, **cache)
    replace_video(world, "side/s4.mp4")
    with pytest.raises(tc.UserError, match="has been replaced") as refusal:
        records(world)
    assert follow(str(refusal.value)) == 2
    world.train(probe="attn", epochs=1, **cache)
    found = records(world)
    assert list(found.unused) == [old.name] and not found.experiments[0].pairs
    assert "test clips have changed" in found.unused[old.name] and follow(found.unused[old.name]) == 1
    found = records(world)
    assert not found.unused and len(found.experiments[0].pairs) == 1


def test_a_run_whose_training_video_was_replaced_is_in_no_table(world):
    old = world.train(probe="linear")
    replace_video(world, "front/s0.mp4")
    world.extract()
    world.train(probe="attn", mask="none", epochs=1)
    found = records(world)
    assert "training or validation clips have changed" in found.unused[old.name]
    assert [method.name for method in found.experiments[0].methods] == ["Attention"]


@pytest.mark.parametrize("released", [False, True])
def test_damaged_runs_are_listed_with_a_remedy_and_the_others_are_reported(world, released):
    world.train(probe="linear")
    run = world.train(probe="attn", epochs=1)
    if released:  # The first release wrote no checksums.
        record = run.folder / "run.json"
        record.write_text(json.dumps({k: v for k, v in json.loads(record.read_text()).items() if "checksum" not in k}))
    for name in ("masks.safetensors", "predictions.parquet", "run.json"):
        (run.folder / name).write_bytes(b"\xff" * 99)
        found = records(world)
        assert name in found.unused[run.name] and [m.name for m in found.experiments[0].methods] == ["Linear"]
        if name != "run.json":
            assert follow(found.unused[run.name]) == 1 and not records(world).unused


def test_a_users_rule_gets_its_strip_made_again_if_damaged_and_none_if_its_code_is_gone(world, monkeypatch):
    (world.root / "stripes.py").write_text(RULE)
    monkeypatch.syspath_prepend(world.root)
    run = world.train(probe="attn", mask="stripes:rule", mask_option={"k": 3}, epochs=1)
    workspace, manifest = Workspace(world.workspace), records(world).manifest
    for source, strips in ((RULE, 2), (RULE, 2), (RULE + "# edited\n", 0), ("not Python", 0)):
        (world.root / "stripes.py").write_text(source)
        sys.modules.pop("stripes", None)
        make_strips(workspace, manifest, run)
        assert [strip.keep.tolist() for strip in load_strips(workspace, run)] == [
            [[True] * 3 + [False] * 13] * 4
        ] * strips
        (saved,) = workspace.strips.iterdir()
        saved.write_bytes(saved.read_bytes()[:-64] + b"\1" * 64)


def test_a_users_table_and_a_full_disk_give_errors_with_a_remedy(world, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(contents, "SECTIONS", {"Accuracy": SECTIONS["Accuracy"]})
    world.train(probe="attn", epochs=1)
    with monkeypatch.context() as patched:
        patched.setattr(Path, "write_bytes", full)
        assert "Free some space" in world.cli("report").stderr
    mine = world.root / "paper/tables/accuracy.tex"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert "--overwrite" in world.cli("report", "--out", world.root / "paper").stderr and mine.read_text() == "mine"
    assert (
        world.cli("report", "--out", world.root / "paper", "--overwrite").exit_code == 0 and mine.read_text() != "mine"
    )


def test_every_suggested_command_runs_as_printed_and_adds_what_was_missing(world, monkeypatch):
    """Among two views to train on, two caches and two samplings, with names that a shell would split."""
    for module in (embeddings, transdarc):
        monkeypatch.setattr(module, "FEWEST_POINTS", 10**6)  # t-SNE is slow, and suggests nothing.
    world = world.copy(world.root.parent / "Bob's $study")
    header, *rows = world.csv.read_text().replace(",front,", ",driver's cam,").splitlines()
    for subject in ("s0", "s1"):
        frames = [np.full((56, 56, 3), n + 50 * (subject == "s0"), np.uint8) for n in range(148)]
        worlds.write_video(world.data / f"side/{subject}.mp4", frames)
        rows += [
            row.replace("front/", "side/").replace("driver's cam", "side") for row in rows if f"/{subject}." in row
        ]
    world.edit_manifest(lambda _: "\n".join([header, *rows, ""]))
    world.extract(storage="float16")
    world.extract(storage="uint8", sampling="spread", frames=2)
    cache = world.extract(storage="uint8", sampling="spread", frames=3).cache
    settings = {"cache": str(cache), "sampling": "spread", "frames": 3, "train_view": "driver's cam"}
    run = world.train(probe="attn", epochs=1, **settings)
    tc.calibrate_run(run, tc.CalibrationSettings(epochs=1, rare_samples=5, common_samples=5), world.workspace)

    def advice():
        (experiment,) = records(world).experiments
        return " ".join(text for section in SECTIONS.values() for text in section(experiment) if isinstance(text, str))

    stored = sorted(world.workspace.glob("caches/**/*"))
    assert follow(advice()) == 6
    follow(advice())  # The threshold that is now chosen may have one seed.
    assert "`" not in advice()
    assert sorted(world.workspace.glob("caches/**/*")) == stored and not records(world).unused

    for other in world.workspace.glob("runs/*"):
        shutil.rmtree(other)
    world.train(probe="linear", epochs=1, **settings)
    assert "sweep probes" in advice() and follow(advice()) == 2 and len(records(world).experiments[0].pairs) == 3


def test_with_its_strips_saved_a_report_checks_its_runs_against_the_cache_without_pytorch(world):
    run = world.train(probe="attn", mask="topk", epochs=1)
    make_strips(Workspace(world.workspace), records(world).manifest, run)
    code = "import sys, tmask_cache as tc; tc.build_report(sys.argv[1]); assert not {'av', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, world.workspace], check=True)
    assert (world.workspace / "report/figures/mask-strips-1.pdf").exists()
