import csv
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tmask_cache as tc
from tmask_cache.commands.paper_settings import PIPELINES
from tmask_cache.commands.report_strips import make_strips
from tmask_cache.manifest.store import load_manifest
from tmask_cache.report.sections.accuracy import accuracy_section
from tmask_cache.report.sections.transdarc import transdarc_section
from tmask_cache.report.strips import load_strips
from tmask_cache.report.study import read_records
from tmask_cache.sweep.pipeline import Pipeline, shipped_pipelines
from tmask_cache.workspace import Workspace


def options(world):
    return ["--backbone", world.backbone, "--image-size", 56, "--frames", 4, "--epochs", 1, "--device", "cpu"]


@pytest.mark.parametrize(("name", "runs"), list(zip(PIPELINES, (7, 6, 6, 3), strict=True)))
def test_each_pipeline_opens_with_its_command_and_runs_by_itself(world, name, runs):
    text = shipped_pipelines()[name].read_text()
    assert text.startswith(f"# tmask-cache sweep {name}\n") and f"{runs} runs" in text
    assert len(Pipeline.read(name).expand(load_manifest(Workspace(world.workspace)))) == runs
    assert len(world.json("sweep", name, "--dry-run")["runs"]) == runs


def test_paper_extracts_what_it_announced_shares_runs_and_reports(fresh_world, tmp_path):
    world = fresh_world
    # The training clips of an unseen view are not needed, so their video need not even be readable.
    shutil.copy(world.csv, world.data / "side/unneeded.mp4")
    world.edit_manifest(lambda text: text + "side/unneeded.mp4,left,side,s0,train,0,30,s0-0\n")
    words = ["paper", *options(world), "--train-view", "front", "--quick"]
    plan = world.json(*words, "--dry-run")
    assert not list(world.workspace.glob("caches/*")) and plan["page"] is None

    study = world.json(*words, "--out", tmp_path / "out")
    cache = tc.open_cache(world.cache)
    assert sum(len(cache.frames(video)) for video in cache.videos) == plan["frames"] == study["frames"]
    assert len(plan["runs"]) == len(study["runs"]) == len(list(world.workspace.glob("runs/*"))) == 17
    assert {run["settings"]["train_queries"] for run in study["runs"]} == {None, 256}
    assert {run["settings"]["epochs"] for run in study["runs"]} == {1}
    assert {"convergence-1.pdf", "mask-strips-1.pdf", "thresholds.tex", "masking.csv"} <= {
        file.name for file in (tmp_path / "out").glob("*/*")
    }
    with (tmp_path / "out/tables/accuracy.csv").open() as file:
        linear, *others = csv.DictReader(file)
    assert len(others) == 6
    assert float(linear["Cross-view: Balanced"]) == pytest.approx(study["runs"][0]["test"]["cross_view"]["balanced"])
    again = world.json(*words, "--dry-run")
    assert (again["frames"], {run["status"] for run in again["runs"]}) == (0, {"reused"})


def test_paper_chooses_among_caches_by_region(world):
    world.extract(region="side=0,0,0.5,1")
    words = ["paper", *options(world), "--train-view", "front", "--pipeline", "masking", "--dry-run"]
    assert "several caches" in world.cli(*words).stderr
    frames = [world.json(*words, "--region", f"side=0,0,{width},1")["frames"] for width in (1, 0.5, 0.25)]
    assert frames[:2] == [0, 0] and frames[2] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--pipeline", "nothing"], "no pipeline 'nothing'"), (["--all-splits", "--split", 0], "Give one of them")],
)
def test_a_mistake_is_refused_before_anything_is_extracted(fresh_world, words, message):
    result = fresh_world.cli("paper", *options(fresh_world), *words)
    assert result.exit_code == 1 and message in result.stderr
    assert not list(fresh_world.workspace.glob("caches/*"))


def test_a_report_without_runs_says_what_to_do(world):
    result = world.cli("report")
    assert result.exit_code == 1 and "train-probe" in result.stderr


def test_strips_show_the_runs_mask_on_its_frames_and_outlive_the_videos(world):
    run, workspace = world.train(probe="attn", epochs=1), Workspace(world.workspace)
    (world.data / "side").rename(world.data / "away")
    make_strips(workspace, load_manifest(workspace), run)
    assert [strip.view for strip in load_strips(workspace, run)] == ["front"]
    (world.data / "away").rename(world.data / "side")
    shutil.rmtree(world.data / "front")
    make_strips(workspace, load_manifest(workspace), run)
    front, side = load_strips(workspace, run)
    for strip in (front, side):
        tokens = tc.open_cache(world.cache).tokens(strip.video, strip.frames)
        assert strip.keep[0].all() and (strip.keep[1:] == (np.abs(np.diff(tokens, axis=0)).mean(-1) >= run.tau)).all()
        assert strip.pixels.shape == (4, 56, 56, 3) and strip.pixels.max() > 240


def test_a_replaced_video_gets_no_strip(world):
    run, workspace = world.train(probe="attn", epochs=1), Workspace(world.workspace)
    for subject in ("s4", "s5"):
        shutil.copy(world.data / "front/s0.mp4", world.data / f"side/{subject}.mp4")
    make_strips(workspace, load_manifest(workspace), run)
    assert [strip.view for strip in load_strips(workspace, run)] == ["front"]


def test_a_report_needs_neither_videos_nor_cache_nor_pytorch(world):
    world.train(probe="attn", epochs=1)
    shutil.rmtree(world.data)
    world.without_caches()
    code = "import sys, tmask_cache as tc; tc.build_report(sys.argv[1]); assert not {'av', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, world.workspace], check=True)
    assert "no frame strip for front, side" in (world.workspace / "report/report.html").read_text(encoding="utf-8")


def test_calibrated_runs_are_methods_named_after_their_base(world):
    base = world.train(probe="linear")
    settings = tc.CalibrationSettings(epochs=1, rare_samples=5, common_samples=5)
    runs = [tc.calibrate_run(base.folder, settings.changed(head=h), world.workspace) for h in ("attention", "plain")]
    (experiment,) = read_records(Workspace(world.workspace)).experiments
    names = [row[1] for row in next(accuracy_section(experiment)).rows]
    assert names == ["Linear", "Linear + TransDARC"]
    blocks = {block.name: block for block in transdarc_section(experiment) if not isinstance(block, str)}
    before, after, _ = blocks["transdarc"].rows
    assert [row[2].value for row in (before, after)] == [base.validation.balanced, runs[0].validation.balanced]
    assert [row[-1].value for row in blocks["transdarc-heads"].rows[:2]] == [r.test.cross_view.top1 for r in runs[::-1]]
    assert "transdarc-tsne-1" in blocks
