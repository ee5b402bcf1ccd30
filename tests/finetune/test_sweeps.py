import pytest

import tmask_cache as tc
from tests.finetune.training import finetune, paper
from tmask_cache.finetune.networks.methods import METHODS, forward_flops, training_flops
from tmask_cache.finetune.settings import SweepSettings
from tmask_cache.manifest.store import load_manifest
from tmask_cache.sweep.pipeline import Pipeline
from tmask_cache.workspace import Workspace


def expanded(world, pipeline, **overrides):
    return [
        run.given()
        for run in Pipeline.read(pipeline).expand(load_manifest(Workspace(world.workspace)), SweepSettings(**overrides))
    ]


def test_probes_and_networks_each_get_the_settings_that_they_have(_with_pixels):
    mixed = {"base": {"crop": 1, "epochs": 5}, "grid": {"probe": "attn", "method": "aim", "tau": [0.1, 0.2]}}
    assert expanded(_with_pixels, mixed) == [
        {"probe": "attn", "tau": 0.1, "epochs": 5},
        {"probe": "attn", "tau": 0.2, "epochs": 5},
        {"method": "aim", "crop": 1, "epochs": 5},
    ]
    probes = {"base": {"probe": "attn", "mask_option": {"k": 2}, "backbone": "mine"}}
    assert expanded(_with_pixels, probes, method="aim", cache="c") == [
        {"method": "aim", "backbone": "mine", "cache": "c"}
    ]
    for pipeline, given in (({"base": {"method": "aim"}}, {"tau": 0.1}), (probes, {"weights": "random"})):
        with pytest.raises(tc.UserError, match=next(iter(given))):
            expanded(_with_pixels, pipeline, **given)


def test_a_sweep_makes_the_runs_of_the_single_commands_and_keeps_the_methods_rate(pixel_world):
    usual = finetune(pixel_world, epochs=1)
    base = {"backbone": pixel_world.backbone, "epochs": 1, "precision": "float32"}
    grids = [{"probe": "linear"}, {"method": "st-adapter", "lr": [usual.identity.lr, usual.identity.lr * 1.01]}]
    swept = tc.run_sweep({"base": base, "grid": grids}, pixel_world.workspace, tc.Compute(device="cpu"))
    assert [(run.status, run.chosen) for run in swept.runs] == [("done", True), ("reused", True), ("done", False)]
    assert swept.runs[1].run == usual.folder


def test_the_transdarc_pipeline_asks_for_the_papers_frames(_with_pixels):
    found = _with_pixels.json("sweep", "transdarc-swin", "--dry-run")
    assert [run["settings"]["probe"] for run in found["runs"]] == ["video-swin", "transdarc"]
    assert "--frames 32 --fps 15" in found["missing"][0]
    assert Pipeline.read("transdarc-swin").base["test_windows"] == 2


def test_the_dry_run_of_the_baselines_counts_disk_and_operations(fresh_world):
    plain = fresh_world.json(*paper(fresh_world, "--dry-run"))
    found = fresh_world.json(*paper(fresh_world, "--dry-run", "--baselines", "--seeds", 2))
    cost = found["baselines"]
    assert cost["pixel_bytes"] == found["bytes"] - plain["bytes"] == pytest.approx(found["frames"] * 3 * 224**2, 1e-3)
    assert [(one["method"], one["runs"]) for one in cost["networks"]] == [(m, 2) for m in METHODS if m != "i3d"]
    # 18 training clips, 6 for validation, and three windows of those and of 24 test clips.
    shape = "st-adapter", "clip-vit-b16", 4, 224
    assert cost["networks"][0]["flops"] == 2 * (18 * training_flops(*shape) + (6 + 3 * 30) * forward_flops(*shape))
    assert "PFLOP" in fresh_world.cli(*paper(fresh_world, "--dry-run", "--baselines")).stdout
    assert not list(fresh_world.workspace.glob("caches/*"))
