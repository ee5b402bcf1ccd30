import shutil

import pytest
import torch

import tmask_cache as tc
from tests.processes import Job
from tmask_cache.cache.reader import TokenCache
from tmask_cache.runs.predictions import vectors
from tmask_cache.train import execution

BASE = '[base]\nepochs = 3\nbatch_size = 8\nprecision = "float32"\n'
MIXED = """
[[grid]]
probe = "attn"
lr = [1e-3, 3e-3]
mask = ["none", "tmask", "random"]
[[grid]]
probe = ["linear", "step", "self-attn"]
train_queries = 16
delta = 0.01
"""
CPU = tc.Compute(device="cpu")


def pipeline(world, text):
    path = world.root / "pipeline.toml"
    path.write_text(text)
    return path


def sweep(world, grids=MIXED, **options):
    return tc.run_sweep(pipeline(world, BASE + grids), world.workspace, CPU, **options)


def logits(swept):
    return {run.run.name: torch.tensor(vectors(tc.load_run(run.run).predictions(), "logits")) for run in swept.runs}


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0), ("bfloat16", 0.02)])
def test_a_probe_in_a_sweep_gives_what_it_gives_alone(world, precision, tolerance):
    swept = sweep(world, overrides=tc.ProbeSettings(precision=precision))
    together = logits(swept)
    assert len(together) == 9
    shutil.rmtree(world.workspace / "runs")
    for run in swept.runs:
        assert tc.train_probe(tc.ProbeSettings(**run.settings), world.workspace, CPU).folder == run.run
    torch.testing.assert_close(logits(swept), together, atol=tolerance, rtol=0)


def test_more_probes_cost_no_more_reading(world, monkeypatch):
    read, counts = TokenCache.read, []
    monkeypatch.setattr(
        TokenCache,
        "read",
        lambda self, array, rows, out=None: (counts.append(len(rows)), read(self, array, rows, out))[1],
    )
    sweep(world, '[grid]\nprobe = "attn"\ntau = 0.1')
    one = sum(counts)
    sweep(world, '[grid]\nprobe = ["attn", "step"]\ntau = [0.2, 0.3]')
    assert sum(counts) == 2 * one


def test_a_sweep_too_wide_for_memory_runs_in_groups_to_the_same_result(world, monkeypatch):
    expected = logits(sweep(world))
    shutil.rmtree(world.workspace / "runs")
    train, groups = execution._train, []
    monkeypatch.setattr(execution, "probe_bytes", lambda *arguments: 2**60)
    monkeypatch.setattr(execution, "_train", lambda plans, *rest: (groups.append(len(plans)), train(plans, *rest)))
    torch.testing.assert_close(logits(sweep(world)), expected, atol=0, rtol=0)
    assert groups == [1] * 9


def test_a_killed_sweep_resumes_and_a_finished_one_is_reused(world):
    arguments = {"pipeline": pipeline(world, BASE + MIXED), "workspace": world.workspace, "compute": CPU}
    expected = logits(Job(tc.run_sweep, **arguments).result())
    shutil.rmtree(world.workspace / "runs")
    assert Job(tc.run_sweep, "kill", after_writes=23, **arguments).result() is None
    torch.testing.assert_close(logits(Job(tc.run_sweep, **arguments).result()), expected, atol=0, rtol=0)
    assert {run.status for run in sweep(world).runs} == {"reused"}


def test_the_learning_rate_is_chosen_on_validation_and_a_diverged_probe_harms_no_other(world):
    swept = sweep(world, '[grid]\nprobe = "attn"\nlr = [1e-7, 3e-3, 1e30]', seeds=[0, 1])
    by_rate = {(run.settings["lr"], run.status, run.chosen) for run in swept.runs}
    assert by_rate == {(1e-7, "done", False), (3e-3, "done", True), (1e30, "diverged", False)}


def test_a_dry_run_lists_runs_and_missing_extraction_and_writes_nothing(world):
    before = set(world.workspace.rglob("*"))
    file = pipeline(world, f'[grid]\nprobe = ["linear", "attn"]\nbackbone = ["{world.backbone}", "clip-vit-b16"]')
    listed = world.json("sweep", file, "--dry-run", "--seeds", 2)
    assert sorted(run["status"] for run in listed["runs"]) == ["needs extraction"] * 4 + ["to train"] * 4
    assert "extract --backbone clip-vit-b16" in listed["missing"][0]
    assert world.cli("sweep", file).exit_code == 1
    assert set(world.workspace.rglob("*")) - before <= {
        *world.workspace.rglob("thresholds"),
        *world.workspace.glob("thresholds/*"),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[grid]\nlearning_rate = [1]", "no setting 'learning_rate'"),
        ("[grid]\nlr = []", "lr is an empty list"),
        ("[base]\nlr = [1, 2]", "Setting lr"),
        ("lr = 1", "top level"),
        ("[grid\n", "not TOML"),
        (f"[grid]\nseed = {list(range(200))}\nepochs = {list(range(1, 200))}", "limit is 10,000"),
    ],
)
def test_a_faulty_pipeline_names_the_cause(world, text, cause):
    with pytest.raises(tc.UserError, match=cause):
        tc.run_sweep(pipeline(world, text), world.workspace)
