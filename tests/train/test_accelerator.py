"""What can be checked of the GPU path without a GPU."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tmask_cache as tc
from tmask_cache.cache.index import make_keys
from tmask_cache.data.batches import Batches
from tmask_cache.data.clips import Data
from tmask_cache.extract import encoder
from tmask_cache.extract.feed import Feed
from tmask_cache.extract.sources import identify
from tmask_cache.probes.catalogue import BUILT_IN, build_probe
from tmask_cache.probes.step import StepProbe
from tmask_cache.runs.metrics import label_numbers
from tmask_cache.runs.predictions import vectors
from tmask_cache.settings import DataSettings, ProbeSettings
from tmask_cache.system.memory import Budget
from tmask_cache.train.execution import data_shape
from tmask_cache.train.heads import TOKENS_PER_PASS, Head, needs_of
from tmask_cache.train.learner import Learner
from tmask_cache.train.scoring import apply_heads, load_head
from tmask_cache.train.trainer import Trainer
from tmask_cache.workspace import Workspace

META = torch.device("meta")
_COPIES = (torch.ops.aten.copy_.default, torch.ops.aten._to_copy.default)


class OneDevice(TorchDispatchMode):
    """Refuses tensors on mixed devices, as CUDA does. Many meta kernels let them pass."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim}
        assert len(devices) < 2 or func in _COPIES, func
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("home", [META, torch.device("cpu"), None], ids=["device", "ram", "disk"])
def test_an_epoch_stays_on_its_device_and_waits_for_it_only_at_the_end(world, home, monkeypatch):
    """The meta device takes the forms that a GPU does. It holds no values, so any wait for one raises."""
    monkeypatch.setitem(TOKENS_PER_PASS, "meta", 256)
    monkeypatch.setattr(Budget, "take", lambda self, size, host_will_do=False: home if host_will_do else META)
    data = Data(Workspace(world.workspace), DataSettings())
    shape, labels = data_shape(data), label_numbers(data.train.clips.labels, data.classes)
    ways = [("none", None, None), ("tmask", 0.1, None), ("random", 0.1, 8)]
    heads = [Head(build_probe(name, shape), *way) for name in BUILT_IN for way in ways]
    settings = ProbeSettings(lr=1e-3, batch_size=10, balance=True)
    learners = [Learner(head, settings, np.bincount(labels), META) for head in heads]
    batches = Batches(data.cache, data.train.clips, needs_of(heads), torch.bfloat16, META, Budget(META, 2**30))
    done = []
    with OneDevice(), pytest.raises(RuntimeError, match=r"item\(\) cannot be called on meta"):
        Trainer(learners, batches, labels, 10, META).train_epoch(learners, 0, done.append)
    assert done == [10, 8]


def test_only_the_encoding_thread_touches_a_device_that_is_not_cuda(world, monkeypatch):
    monkeypatch.setitem(encoder._TOKENS_PER_BATCH, "meta", 64)
    cache = tc.open_cache(world.cache)
    video = identify("front/s0.mp4", world.data / "front/s0.mp4")
    feed = Feed({video.id: (world.data / video.name, video)}, cache.identity.encoding, META)
    pixels = feed.decode(make_keys(video.id, 0, np.arange(3))).pixels
    feed.close()
    assert pixels.is_cpu

    half = encoder.Encoder.matching(replace(cache.identity, precision="float16"), META)
    with OneDevice():
        rows = half._encode(pixels.to(META))
    assert {name: (own.device, own.shape) for name, own in rows.items()} == {
        name: (META, (3, *array.row_shape)) for name, array in cache.layout.arrays.items()
    }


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
            raise torch.OutOfMemoryError
        return embed(self, clips)

    monkeypatch.setattr(StepProbe, "embed", tight)
    data, budget = Data(Workspace(world.workspace), DataSettings()), Budget.measure(torch.device("cpu"), None)
    (outputs,) = apply_heads([run], [load_head(run, budget.device)], data, data.val.clips, budget)
    np.testing.assert_allclose(outputs.logits, vectors(run.predictions(), "logits")[: len(data.val.clips)], atol=1e-5)
