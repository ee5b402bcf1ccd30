import sys

import pytest

import tmask_cache as tc
from tests.train.boards import recorded, shown
from tmask_cache.train import trainer
from tmask_cache.train.learner import Learner

CPU = tc.Compute(device="cpu")
SETTINGS = tc.ProbeSettings(probe="linear", epochs=5)


def test_curves_come_epoch_by_epoch_and_a_resumed_run_has_each_once(world, monkeypatch):
    save, seen = Learner.save_checkpoint, []

    def interrupt(learner):
        """The checkpoint is of epoch 2, and epoch 4 is the last to be shown."""
        (folder,) = world.workspace.glob("runs/*")
        seen.append(len(shown(folder)["train_loss"]))
        if len(learner.curve) == 2:
            save(learner)
        if len(learner.curve) == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
        patch.setattr(trainer, "_TRAINING_PER_CHECKPOINT_TIME", 0)
        patch.setattr(Learner, "save_checkpoint", interrupt)
        tc.train_probe(SETTINGS, world.workspace, CPU, tensorboard=True)
    assert seen == [1, 2, 3, 4]
    run = tc.train_probe(SETTINGS, world.workspace, CPU, tensorboard=True)
    assert shown(run.folder) == recorded(run) and len(run.curve()) == 5
    assert not tc.verify_workspace(None, world.workspace).faults


def test_a_finished_run_gets_its_curve_afterwards(world):
    run = tc.train_probe(SETTINGS, world.workspace, CPU)
    assert not (run.folder / "tensorboard").exists()
    assert tc.train_probe(SETTINGS, world.workspace, CPU, tensorboard=True) == run
    assert shown(run.folder) == recorded(run)


def test_without_the_package_nothing_is_trained(world, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(tc.UserError, match="pip install tensorboard"):
        tc.train_probe(SETTINGS, world.workspace, CPU, tensorboard=True)
    assert not list(world.workspace.glob("runs/*"))
