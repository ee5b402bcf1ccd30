import shutil
from dataclasses import replace

import pytest
import torch

import tmask_cache as tc
from tests.processes import Job
from tests.worlds import tiny_backbone
from tmask_cache.cache.reader import TokenCache
from tmask_cache.report.records import sound_runs
from tmask_cache.runs.current import Present
from tmask_cache.runs.predictions import vectors
from tmask_cache.train import execution
from tmask_cache.train.probe_plan import ProbePlan
from tmask_cache.workspace import Workspace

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
STACKED = 1e-4
"""A product's last bits depend on how many probes share it."""
CPU = tc.Compute(device="cpu")


def pipeline(world, text):
    path = world.root / "pipeline.toml"
    path.write_text(text)
    return path


def sweep(world, grids=MIXED, **options):
    return tc.run_sweep(pipeline(world, BASE + grids), world.workspace, CPU, **options)


def logits(swept):
    return {run.run.name: torch.tensor(vectors(tc.load_run(run.run).predictions(), "logits")) for run in swept.runs}


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", STACKED), ("bfloat16", 0.02)])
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
        lambda self, array, rows, *rest: (counts.append(len(rows)), read(self, array, rows, *rest))[1],
    )
    sweep(world, '[grid]\nprobe = "step"\ntau = 0.1')
    one = sum(counts)
    sweep(world, '[grid]\nprobe = ["attn", "step"]\ntau = [0.2, 0.3]')
    assert sum(counts) == 2 * one


def test_a_sweep_too_wide_for_memory_runs_in_groups_to_the_same_result(world, monkeypatch):
    expected = logits(sweep(world))
    shutil.rmtree(world.workspace / "runs")
    train, groups = execution._train, []
    monkeypatch.setattr(ProbePlan, "model_bytes", lambda *arguments: 2**60)
    monkeypatch.setattr(execution, "_train", lambda plans, *rest: (groups.append(len(plans)), train(plans, *rest)))
    torch.testing.assert_close(logits(sweep(world)), expected, atol=STACKED, rtol=0)
    assert groups == [1] * 9


def test_a_killed_sweep_resumes_and_a_finished_one_is_reused(world):
    arguments = {"pipeline": pipeline(world, BASE + MIXED), "workspace": world.workspace, "compute": CPU}
    expected = logits(Job(tc.run_sweep, **arguments).result())
    shutil.rmtree(world.workspace / "runs")
    assert Job(tc.run_sweep, "kill", after_writes=23, **arguments).result() is None
    torch.testing.assert_close(logits(Job(tc.run_sweep, **arguments).result()), expected, atol=STACKED, rtol=0)
    assert {run.status for run in sweep(world).runs} == {"reused"}


def test_a_run_that_ctrl_c_leaves_without_scores_is_unfinished_and_is_not_trained_again(world, monkeypatch):
    train, seeds, grid = execution._train, [], '[grid]\nprobe = "linear"\nseed = [0, 1]'

    def interrupted_once(plans, *rest):
        seeds.append(plans[0].identity.seed)
        if len(seeds) == 2:
            raise KeyboardInterrupt
        train(plans, *rest)

    monkeypatch.setattr(execution, "_train", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        sweep(world, grid)
    trained, _ = listed = tc.list_runs(world.workspace)
    assert [run.status for run in listed] == ["unfinished"] * 2
    sound, unused = sound_runs(Present(Workspace(world.workspace)))
    assert not sound and "not yet scored" in unused[trained.name]
    with pytest.raises(tc.UserError, match="not yet scored"):
        tc.export_model(trained, world.root / "model.safetensors")
    assert all(run.test for run in sweep(world, grid).runs) and seeds == [0, 1, 1]


def test_few_runs_are_locked_at_once_though_many_share_their_batches(world, monkeypatch):
    train, locked = execution._train, []

    def counting(*given):
        locked.append(sum(run.status == "in use" for run in tc.list_runs(world.workspace)))
        train(*given)

    monkeypatch.setattr(ProbePlan, "model_bytes", lambda *arguments: 2**60)
    monkeypatch.setattr(execution, "_MOST_HELD", 2)
    monkeypatch.setattr(execution, "_train", counting)
    swept = sweep(world, '[grid]\nprobe = "linear"\nlr = [1e-3, 2e-3, 3e-3, 4e-3, 5e-3]')
    assert locked == [1, 2, 1, 2, 1] and all(run.test for run in swept.runs)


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
        world.workspace / "sources.json",  # What is known of the videos, so that they are not hashed again.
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


def test_a_dictionary_is_a_pipeline_and_its_result_serves_as_a_run(world):
    grid = {"base": {"probe": "linear", "epochs": 2}, "grid": {"lr": (1e-7, 1e-2)}}
    swept = tc.run_sweep(grid, world.workspace, CPU)
    best, quick = swept.runs[1], tc.CalibrationSettings(epochs=1, rare_samples=2, common_samples=2)
    run = tc.load_run(best.name, world.workspace)
    for name in ("run", "folder", "name", "settings", "status", "validation", "test"):
        assert getattr(best, name) == getattr(run, name)
    for stand_in in (swept, best, run, run.folder, str(run.folder)):
        assert tc.load_run(stand_in) == run
    assert tc.calibrate_run(swept, quick, compute=CPU).settings["lr"] == 1e-2
    predicted = tc.predict_video(run, world.data / "front/s4.mp4", device="cpu")
    assert max(len(repr(result)) for result in (swept, best, run, run.test, predicted)) < 400
    assert tc.remove_stored(best, world.workspace, dry_run=True).removed[0].name == run.name
    with pytest.raises(tc.UserError, match="2 chosen runs"):
        tc.evaluate_run(tc.run_sweep(grid, world.workspace, CPU, seeds=[0, 1]))
    with pytest.raises(tc.UserError, match="A Results is not a run"):
        tc.evaluate_run(run.test)


def test_options_are_swept_and_reach_only_what_takes_them(world):
    swept = sweep(world, '[grid]\nprobe = "attn"\nmask = ["none", "topk"]\nmask_option.k = [2, 4]')
    assert [(run.settings["mask"], run.settings["mask_option"]) for run in swept.runs] == [
        ("none", {}),
        ("topk", {"k": 2}),
        ("topk", {"k": 4}),
    ]
    typed = sweep(world, '[grid]\nprobe = "attn"\nmask = "topk"\nmask_option = ["k=2", {k = 4}]')
    assert [run.run for run in typed.runs] == [run.run for run in swept.runs[1:]]
    replaced = sweep(
        world,
        '[grid]\nprobe = "attn"\nmask = "topk"\nmask_option.k = [1, 3]',
        overrides=tc.ProbeSettings(mask_option="k=4"),
    )
    assert [run.run for run in replaced.runs] == [swept.runs[2].run]
    with pytest.raises(tc.UserError, match="unexpected keyword argument 'kk'"):
        sweep(world, '[grid]\nmask = ["none", "topk"]\nmask_option.kk = 2')


def test_layers_are_chosen_between_on_validation_clips(fresh_world):
    world = replace(fresh_world, backbone=str(tiny_backbone(fresh_world.root / "deep", blocks=3)))
    world.extract(layer=[1, 2, 3])
    swept = world.json("sweep", "layers", "--epochs", 2, "--device", "cpu")["runs"]
    assert [run["settings"]["layer"] for run in swept] == [1, 2, 3]
    (chosen,) = (tc.load_run(run["run"]) for run in swept if run["chosen"])
    merits = [(run.validation.balanced, -run.validation_loss) for run in (tc.load_run(run["run"]) for run in swept)]
    assert (chosen.validation.balanced, -chosen.validation_loss) == max(merits)
    for layer, run in ((2, swept[1]), (None, swept[2])):
        assert str(world.train(probe="tempo", epochs=2, batch_size=32, layer=layer).folder) == run["run"]
