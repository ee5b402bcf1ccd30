"""What can be checked of the GPU path without a GPU."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tmask_cache.data.batches import clip_source
from tmask_cache.data.clips import CachedClips
from tmask_cache.probes.base import Shape
from tmask_cache.probes.catalogue import BUILT_IN, build_probe
from tmask_cache.probes.step import StepProbe
from tmask_cache.runs.predictions import vectors
from tmask_cache.settings import DataSettings
from tmask_cache.system.memory import Budget
from tmask_cache.tmask.rules import Mask
from tmask_cache.train import scoring
from tmask_cache.train.learner import Learner, Recipe
from tmask_cache.train.loading import load_probe
from tmask_cache.train.memory import Pace, plan_pace
from tmask_cache.train.model import Model, needs_of
from tmask_cache.train.probe_plan import data_shape
from tmask_cache.train.scoring import apply_models
from tmask_cache.train.trainer import Lesson, Trainer
from tmask_cache.workspace import Workspace

META = torch.device("meta")
_COPIES = (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)


class OneDevice(TorchDispatchMode):
    """Refuses tensors on mixed devices, as CUDA does. Many meta kernels let them pass."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim}
        assert len(devices) < 2 or func in _COPIES, func
        return func(*args, **kwargs or {})


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


def trainer_on_meta(world, ways, budget):
    """The meta device takes the forms that a GPU does. It holds no values, so any wait for one raises."""
    data = CachedClips(Workspace(world.workspace), DataSettings())
    shape, labels = data_shape(data), data.labels(data.train.clips)
    models = [Model(build_probe(name, shape), *way, precision="bfloat16") for name, *way in ways]
    recipes = [Recipe(0, 2, 10, 1e-3 / (1 + number), 0.05, balance=True) for number in range(len(models))]
    learners = [Learner(*pair, np.bincount(labels), META) for pair in zip(models, recipes, strict=True)]
    source = clip_source(data.cache, data.train.clips, needs_of(models), torch.bfloat16, META, budget)
    return Trainer(learners, Lesson(source, labels, Pace(10)), META), learners


@pytest.mark.parametrize("budget", [Budget(META, 2**30), None], ids=["device", "disk"])
@pytest.mark.parametrize("probes", [["linear"], [name for name in BUILT_IN if name != "linear"]])
def test_an_epoch_stays_on_its_device_and_waits_for_it_only_at_the_end(world, probes, budget):
    masks = [Mask("tmask", {}, 0.1), Mask("random", {}, 0.1), Mask("topk", {"k": 3}, None)] * (probes != ["linear"])
    ways = [(name, mask, 8 if mask and mask.rule == "random" else None) for name in probes for mask in [None, *masks]]
    (trainer, learners), done = trainer_on_meta(world, ways, budget), []
    with OneDevice(), pytest.raises((RuntimeError, NotImplementedError), match="meta"):
        trainer.train_epoch(learners, 0, done.append)
    assert done == [10, 8]


@pytest.mark.parametrize("probe", ["linear", "attn", "tempo"])
def test_more_small_probes_take_no_more_operations(world, probe):
    def operations(count):
        masks = [None if probe == "linear" else Mask("tmask", {}, 0.1 + n / 100) for n in range(count)]
        trainer, learners = trainer_on_meta(world, [(probe, mask) for mask in masks], Budget(META, 2**30))
        with Counting() as counting, pytest.raises((RuntimeError, NotImplementedError), match="meta"):
            trainer.train_epoch(learners, 0, lambda clips: seen.append(counting.calls))
        return seen[-1] - seen[-2]

    seen = []
    assert operations(12) == operations(2) < 600


@pytest.mark.parametrize("card_gb", [12, 24, 80])
@pytest.mark.parametrize("patches", [256, 196])
@pytest.mark.parametrize(("probe", "count", "most_gb"), [("step", 1, 4), ("self-attn", 1, 7), ("attn", 20, 5.5)])
def test_a_usual_card_takes_whole_batches_and_has_the_rest_for_tokens(card_gb, patches, probe, count, most_gb):
    shape, free = Shape(16, patches, 768, 34), int(0.85 * card_gb * 1e9)
    with META:
        models = [Model(BUILT_IN[probe](shape), Mask("tmask", {}, 0.2), precision="bfloat16") for _ in range(count)]
    budget = Budget(torch.device("cuda", 0), 2**34, free)
    assert plan_pace(models, shape, 32, budget).clips_at_once == 32
    assert 1e9 < free - budget.on_device < most_gb * 1e9


def test_exact_step_on_a_cpu_keeps_its_attention_matrix_only_where_memory_allows():
    shape = Shape(16, 256, 768, 34)
    with META:
        models = [Model(StepProbe(shape), Mask("tmask", {}, 0.2))]
    for free, scratch in ((2.5e9, True), (0.8e9, False)):
        budget = Budget(torch.device("cpu"), int(free))
        assert plan_pace(models, shape, 32, budget).scratch == scratch and budget.host >= 0


def test_a_pass_that_ran_out_of_memory_is_freed_before_the_next(world, monkeypatch):
    embed, failed, held = StepProbe.embed, [], []

    def refuse(gradient):
        raise torch.OutOfMemoryError

    def tight(self, clips):
        held.extend(reference() is not None for reference in failed)
        embeddings = embed(self, clips)
        if self.training and not failed:
            embeddings.register_hook(refuse)
            failed.append(weakref.ref(embeddings))
        return embeddings

    monkeypatch.setattr(StepProbe, "embed", tight)
    world.train(epochs=1)
    assert held and not any(held)


def test_scoring_passes_shrink_when_the_device_runs_out_of_memory(world, monkeypatch):
    run, embed = world.train(epochs=1), StepProbe.embed

    def tight(self, clips):
        if len(clips) > 2:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GB)")
        return embed(self, clips)

    monkeypatch.setattr(StepProbe, "embed", tight)
    data, budget = CachedClips(Workspace(world.workspace), DataSettings()), Budget.measure(torch.device("cpu"), None)
    (outputs,) = apply_models(run, [load_probe(run, budget.device)], data, data.val.clips, budget)
    np.testing.assert_allclose(outputs.logits, vectors(run.predictions(), "logits")[: len(data.val.clips)], atol=1e-5)


def test_a_sweep_scores_only_as_many_runs_at_once_as_it_can_hold(world, monkeypatch):
    runs = [world.train(probe="tempo", epochs=1, lr=lr) for lr in (0.001, 0.002, 0.003)]
    data, cpu, together = CachedClips(Workspace(world.workspace), DataSettings()), torch.device("cpu"), []
    monkeypatch.setattr(scoring, "apply_models", lambda *given: together.append(len(given[1])) or apply_models(*given))
    # Four rows of 640 channels and 16 patches for each of 30 clips: 0.3 MB a run.
    trained = [scoring.Trained(run, load_probe(run, cpu), data) for run in runs]
    scored = scoring.score_runs(trained, data.scored("test"), Budget(cpu, 1_500_000))
    assert together == [1, 1, 2, 2]
    assert [run.validation_loss for run in scored] == pytest.approx([run.validation_loss for run in runs], abs=1e-5)
