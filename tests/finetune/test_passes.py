import copy
import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import tmask_cache as tc
from tmask_cache.data.vectors import Vectors
from tmask_cache.data.windows import Windows
from tmask_cache.finetune.networks.base import Network
from tmask_cache.finetune.networks.catalogue import build_network, check_network
from tmask_cache.finetune.networks.methods import METHODS
from tmask_cache.finetune.passes import pass_bytes, plan_passes
from tmask_cache.system.hardware import CLUSTER_GPU, training_precision
from tmask_cache.system.memory import Budget
from tmask_cache.train.learner import Learner, Recipe
from tmask_cache.train.memory import Pace
from tmask_cache.train.model import Model
from tmask_cache.train.optimiser import schedule
from tmask_cache.train.trainer import Lesson, Trainer

CLASSES, BATCH = [f"class {number}" for number in range(34)], 32
AT_PAPERS_SHAPE = [*((method, 16) for method in METHODS), ("video-swin", 32)]


class Small(Network):
    """It has all that a network can have: BatchNorm, two rates and a loss of its own."""

    def __init__(self, norm):
        super().__init__(SimpleNamespace(frames=1, image_size=1, family=""), [])
        self.body, self.classifier = nn.Sequential(nn.Linear(5, 4), norm(4)), nn.Linear(4, 3)

    def features(self, pixels):
        self.last = self.body(pixels).tanh()
        return self.last

    def extra_loss(self, labels):
        return self.last[:, 0].square() * labels

    def rate_factor(self, name):
        return 0.1 if name.startswith("body") else 1.0


@pytest.mark.parametrize("optimiser", ["adamw", "sgd"])
@pytest.mark.parametrize(("norm", "pace"), [(nn.LayerNorm, Pace(3)), (nn.BatchNorm1d, Pace(4, never_alone=True))])
def test_training_is_pytorchs_plain_loop(optimiser, norm, pace, device):
    """Nine clips at a batch of 4. Accumulation changes nothing, and BatchNorm's last clip joins the batch before."""
    torch.manual_seed(0)
    rows, labels, ours = torch.randn(9, 5, device=device), np.arange(9) % 3, Small(norm).to(device)
    ours.body[0].bias.requires_grad = False  # BatchNorm leaves it a gradient of rounding errors, which Adam magnifies.
    plain, source = copy.deepcopy(ours), Vectors(rows)
    learner = Learner(Model(ours), Recipe(0, 3, 4, 0.05, 0.1, optimiser=optimiser), np.ones(3), rows.device)
    Trainer([learner], Lesson(source, labels, pace), rows.device).fit("it")

    groups = [
        {"params": value, "lr": 0.05 * (0.1 if "body" in name else 1), "weight_decay": 0.1 * (value.ndim > 1)}
        for name, value in plain.named_parameters()
    ]
    steps = torch.optim.AdamW(groups) if optimiser == "adamw" else torch.optim.SGD(groups, momentum=0.9)
    cuts = [4] if pace.never_alone else [4, 8]
    rates = torch.optim.lr_scheduler.LambdaLR(steps, lambda update: schedule(update, 3 * (len(cuts) + 1)))
    for clips in (some for epoch in range(3) for some in np.split(source.epoch(0, epoch).clips, cuts)):
        wanted = torch.tensor(labels[clips], device=device)
        (F.cross_entropy(plain(rows[clips]), wanted) + plain.extra_loss(wanted).mean()).backward()
        steps.step(), steps.zero_grad(), rates.step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


@given(st.integers(2, 40), st.integers(2, 12))
def test_no_clip_is_left_alone_or_left_out(count, size):
    pieces = Windows(*[np.arange(count)] * 3).split(size, never_alone=True)
    assert np.concatenate([piece.clips for piece in pieces]).tolist() == list(range(count))
    assert all(2 <= len(piece) <= size + 1 for piece in pieces)


@functools.cache
def without_memory(method, frames):
    with torch.device("meta"):
        return build_network(check_network(method, None, "random", frames, 224), CLASSES)


def card(gigabytes):
    """What `Budget.measure` finds on an idle card, whose context takes half a gigabyte."""
    return Budget(CLUSTER_GPU, 0, int(0.85 * (gigabytes - 0.5) * 1e9))


@pytest.mark.parametrize("gigabytes", [12, 24, 80])
@pytest.mark.parametrize(("method", "frames"), AT_PAPERS_SHAPE)
def test_every_plan_fits_and_checkpoints_only_where_needed(method, frames, gigabytes):
    network, budget = without_memory(method, frames), card(gigabytes)
    model = Model(network, precision="bfloat16")
    pace = plan_passes(model, BATCH, budget)
    assert pass_bytes(model, pace.clips_at_once + pace.never_alone, budget) <= budget.on_device
    if network.couples_clips and gigabytes >= 24:
        assert pace.clips_at_once == BATCH
    if network.checkpointing:
        network.checkpointing = False
        assert gigabytes < 80
        assert pass_bytes(model, pace.clips_at_once + 1 if network.couples_clips else 1, budget) > budget.on_device


def test_a_card_that_is_too_small_is_an_error():
    with pytest.raises(tc.UserError, match="takes at least"):
        plan_passes(Model(without_memory("video-swin", 32)), BATCH, card(2))


@pytest.mark.gpu
@pytest.mark.parametrize(("method", "frames"), AT_PAPERS_SHAPE)
def test_real_steps_stay_within_their_plan_on_24_gb(method, frames):
    device = torch.device("cuda", 0)
    torch.cuda.empty_cache()
    before, total = torch.cuda.memory_allocated(device), torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, 23.5e9 / total), device)
    try:
        network = build_network(check_network(method, None, "random", frames, 224), CLASSES)
        model, budget = Model(network, precision=training_precision("auto", device)), Budget.measure(device, None)
        pace = plan_passes(model, BATCH, budget)
        clips, planned = pace.clips_at_once, pass_bytes(model, pace.clips_at_once, budget)
        pixels = torch.randint(256, (BATCH, frames, 224, 224, 3), dtype=torch.uint8, device=device)
        recipe = Recipe(0, 2, BATCH, 1e-5, 0.05, optimiser=next(iter(METHODS[method].defaults.values())).optimiser)
        torch.cuda.reset_peak_memory_stats(device)
        learner = Learner(model, recipe, np.ones(len(CLASSES)), device)
        Trainer([learner], Lesson(Vectors(pixels), np.arange(BATCH), pace), device).fit(method)
        peak = torch.cuda.max_memory_allocated(device) - before - pixels.nbytes
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)
    found = f"{clips} clips, checkpointing {network.checkpointing}: {peak / 1e9:.2f} GB of {planned / 1e9:.2f} planned"
    print(method, frames, found)
    assert pace.clips_at_once == clips and not learner.diverged, found
    assert 0.5 * planned < peak < 1.1 * planned, found
