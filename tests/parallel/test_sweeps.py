import json
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import tmask_cache as tc
from tests.parallel.checks import assert_same_runs, sweep
from tmask_cache.parallel.worker import Worker
from tmask_cache.sweep import distribute
from tmask_cache.sweep.distribute import SavedEpochs, deal, describe, rebuild, train_share
from tmask_cache.train.execution import execute
from tmask_cache.train.learner import Learner
from tmask_cache.train.planning import Planner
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


@pytest.mark.gpu
def test_gpu_workers_give_the_same_runs(world, tmp_path):
    copy = world.copy(tmp_path / "copy")
    assert_same_runs(sweep(copy, tc.Cluster(devices="0,0")), sweep(world, tc.Compute(device="cuda")), 1e-3)


def sketch(probe, group):
    settings = tc.ProbeSettings(probe=probe)
    return SimpleNamespace(settings=settings, group=group, data=SimpleNamespace(train=SimpleNamespace(clips="..")))


@given(st.lists(st.lists(st.sampled_from(["linear", "attn", "step"]), min_size=1), min_size=1), st.integers(1, 9))
def test_every_worker_is_dealt_runs_and_few_groups_are_cut(probes, workers):
    groups = [[sketch(probe, number) for probe in group] for number, group in enumerate(probes)]
    runs, hands = [id(run) for group in groups for run in group], deal(groups, workers)
    assert len(hands) == workers and [id(run) for hand in hands for run in hand] == runs
    assert sum(map(bool, hands)) == min(workers, len(runs))
    assert sum(len({run.group for run in hand}) for hand in hands) < len(groups) + workers


def test_hands_are_equal_in_cost_not_in_number():
    seeds = [[sketch("attn", seed)] * 5 for seed in range(4)]
    assert [{run.group for run in hand} for hand in deal(seeds, 2)] == [{0, 1}, {2, 3}]
    assert [len(hand) for hand in deal([[sketch("step", 0)] * 4, [sketch("linear", 1)] * 10], 2)] == [2, 12]


def test_a_worker_trains_its_hand_and_then_what_no_one_has_begun(world, tmp_path, monkeypatch):
    own, busy, free = (plan(world, lr=lr, mask="none") for lr in (0.1, 0.2, 0.3))
    calls = []
    monkeypatch.setattr(distribute, "execute", lambda plans, *_: calls.append([p.settings.lr for p in plans]))
    hands = [[describe(busy), describe(free)], [describe(own)]]
    with FileLock(busy.folder / ".lock"):
        train_share(Worker(tmp_path, "worker-1", 1, "cpu", 1), str(world.workspace), hands, {})
    assert calls == [[0.1], [0.3], [0.1, 0.2, 0.3]]


def test_a_threshold_fitted_meanwhile_does_not_change_a_planned_run(world):
    planned = plan(world)
    sent = json.loads(json.dumps([describe(planned), {planned.threshold.name: planned.threshold.model_dump()}]))
    tc.fit_threshold(tc.ThresholdSettings(videos=1, seed=5), world.workspace)
    assert plan(world).folder != planned.folder
    rebuilt = rebuild(*sent, planner(world))
    assert (rebuilt.folder, rebuilt.tau, rebuilt.threshold) == (planned.folder, planned.tau, planned.threshold)


def test_a_manifest_changed_meanwhile_is_refused(world):
    described = describe(plan(world, mask="none"))
    world.edit_manifest(lambda text: text.replace("s0.mp4,left", "s0.mp4,right"))
    with pytest.raises(tc.UserError, match="changed since the sweep began"):
        rebuild(described, {}, planner(world))


def test_a_probe_that_workers_cannot_import_is_refused_before_they_start():
    with pytest.raises(tc.UserError, match="module of its own"):
        describe(sketch("__main__:Mine", 0))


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
