import json
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tmask_cache as tc
from tests.parallel.checks import assert_same_runs, sweep
from tests.train.boards import recorded, shown
from tmask_cache.sweep.distribute import SavedEpochs, describe, rebuild
from tmask_cache.train.execution import _sharing_tests, execute, share_out
from tmask_cache.train.learner import Learner
from tmask_cache.train.planner import Planner
from tmask_cache.workspace import Workspace

CPU = torch.device("cpu")


def planner(world):
    return Planner(Workspace(world.workspace), CPU)


def plan(world, **settings):
    return planner(world).plan(tc.ProbeSettings(**{"probe": "attn", "epochs": 3, "precision": "float32", **settings}))


def test_any_workers_give_the_same_runs(world, tmp_path, local_slurm):
    copies = [world.copy(tmp_path / name) for name in ("devices", "slurm")]
    expected = sweep(world, tc.Compute(device="cpu"))
    clusters = tc.Cluster(devices="cpu,cpu"), tc.Cluster(slurm=True, jobs=3, gpus=0)
    for copy, cluster in zip(copies, clusters, strict=True):
        assert_same_runs(sweep(copy, cluster), expected)
        assert {run.status for run in sweep(copy, cluster)} == {"reused"}
        assert len(list(copy.workspace.glob("jobs/*"))) == 1


def test_a_slurm_job_trains_and_calibrates_a_network_as_one_process_does(world, tmp_path, local_slurm):
    world.extract(backbone="pixels")
    network = {"method": "aim", "backbone": world.backbone, "epochs": 2, "precision": "float32", "test_windows": 2}
    pipeline = {"base": network, "calibrate": {"epochs": 1, "rare_samples": 2, "common_samples": 2}}
    places = (world.copy(tmp_path / "slurm"), tc.Cluster(slurm=True, jobs=1, gpus=0)), (world, tc.Compute(device="cpu"))
    found, expected = (tc.run_sweep(pipeline, one.workspace, compute).runs for one, compute in places)
    assert [run.status for run in found] == ["done", "done"]
    assert_same_runs(found, expected)


def test_workers_draw_the_same_shots_write_curves_and_are_followed_by_name(world, caplog):
    grid = {"base": {"probe": "linear", "epochs": 3, "shots": 2}, "grid": {"seed": [0, 1]}}
    with caplog.at_level("INFO"):
        runs = tc.run_sweep(grid, world.workspace, tc.Cluster(devices="cpu,cpu"), tensorboard=True).runs
    for seed, run in enumerate(runs):
        assert shown(run.folder) == recorded(run) and tc.load_run(run).class_counts == [2, 2, 2]
        assert f"Finished {run.name} (seed {seed})" in caplog.text


@pytest.mark.gpu
def test_gpu_workers_give_the_same_runs(world, tmp_path):
    copy = world.copy(tmp_path / "copy")
    assert_same_runs(sweep(copy, tc.Cluster(devices="0,0")), sweep(world, tc.Compute(device="cuda")), 1e-3)


def sketch(group, heavy):
    return SimpleNamespace(batch_key=group, score_key=group, heavy=heavy)


@given(st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1), st.integers(1, 9))
def test_every_run_is_in_one_piece_and_light_ones_keep_sharing_their_batches(kinds, workers):
    plans = [sketch(*kind) for kind in kinds]
    pieces = share_out(plans, workers)
    assert sorted(id(plan) for piece in pieces for plan in piece) == sorted(map(id, plans))
    assert all(len({plan.batch_key for plan in piece}) == 1 for piece in pieces)
    if workers == 1 or (len(set(kinds)) >= workers and not any(heavy for _, heavy in kinds)):
        assert len(pieces) == len({group for group, _ in kinds})


def test_heavy_runs_are_spread_over_the_workers_and_come_first():
    pieces = share_out([sketch(0, False)] * 10 + [sketch(0, True)] * 6, 4)
    assert [(len(piece), piece[0].heavy) for piece in pieces] == [(2, True)] * 2 + [(1, True)] * 2 + [(5, False)] * 2


def test_heavy_runs_of_every_cache_come_before_the_light_ones_that_have_their_test_clips():
    pieces = share_out([sketch(cache, heavy) for cache in (0, 1) for heavy in (False, True)], 2)
    assert [piece[0].heavy for alike in _sharing_tests(pieces, 2) for piece in alike] == [True, True, False, False]


def test_a_threshold_fitted_meanwhile_does_not_change_a_planned_run(world):
    planned = plan(world)
    sent = json.loads(json.dumps([[describe(planned)], {planned.threshold.name: planned.threshold.model_dump()}]))
    tc.fit_threshold(tc.ThresholdSettings(videos=1, seed=5), world.workspace)
    assert plan(world).folder != planned.folder
    (rebuilt,) = rebuild(*sent, planner(world))
    assert (rebuilt.folder, rebuilt.tau, rebuilt.threshold) == (planned.folder, planned.tau, planned.threshold)


def test_a_manifest_changed_meanwhile_is_refused(world):
    described = describe(plan(world, mask="none"))
    world.edit_manifest(lambda text: text.replace("s0.mp4,left", "s0.mp4,right"))
    with pytest.raises(tc.UserError, match="changed since the sweep began"):
        rebuild([described], {}, planner(world))


@pytest.mark.parametrize("code", ["probe", "mask"])
def test_code_that_workers_cannot_import_is_refused_before_they_start(code):
    with pytest.raises(tc.UserError, match="module of its own"):
        describe(SimpleNamespace(identity=tc.ProbeSettings(**{code: "__main__:mine"})))


def test_progress_follows_checkpoints_and_finished_runs(world, monkeypatch):
    planned = plan(world, epochs=4)
    epochs, seen, end_epoch = SavedEpochs([planned]), [], Learner.end_epoch

    def checkpointing(learner, *given):
        end_epoch(learner, *given)
        learner.save_checkpoint()
        seen.append((epochs.gained(), SavedEpochs([planned]).left))

    monkeypatch.setattr(Learner, "end_epoch", checkpointing)
    execute([planned], CPU, None)
    assert seen == [(1, 3), (2, 2), (3, 1), (3, 1)]
    assert epochs.gained() == epochs.left == 4
