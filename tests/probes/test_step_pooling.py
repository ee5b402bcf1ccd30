"""STEP on a CPU, with its attention matrix kept between the forward and the backward pass."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.probes.samples import batch, logits_and_gradients, trained_looking
from tmask_cache.bench.textbook import textbook_step
from tmask_cache.probes import blocked
from tmask_cache.probes.base import Clips, Shape
from tmask_cache.probes.scratch import SCRATCH


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@given(st.integers(1, 5), st.integers(1, 20), st.sampled_from([16, 192, 256]), st.booleans(), st.integers(1, 4))
def test_any_shape_and_thread_count_gives_the_textbooks_gradients(frames, patches, dim, masked, threads):
    shape = Shape(frames, patches, dim, 5)
    probe, (tokens, keep) = trained_looking("step", shape=shape), batch(masked, shape=shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocked, "_BLOCK_BYTES", 6000)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        kept, recomputed = (logits_and_gradients(probe, probe(Clips(tokens, keep, scratch=on))) for on in (True, False))
    assert_same_bits(kept, recomputed)
    expected = logits_and_gradients(probe, textbook_step(probe, tokens, keep))
    torch.testing.assert_close(kept, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("count", [1, 10, 50])
def test_sampled_queries_give_the_gradients_of_autograd(count, masked):
    probe, (tokens, keep) = trained_looking("step"), batch(masked)
    queries = torch.randint(37, (4, count), generator=torch.Generator().manual_seed(0))
    queries[0, 0] = 36
    clips = Clips(tokens, keep, queries, scratch=True)
    ways = (probe.embed_pooling_first, probe.embed_fused)
    both = [logits_and_gradients(probe, probe.classifier(embed(clips))) for embed in ways]
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)


def test_scoring_gives_the_bits_of_training():
    probe, clips = trained_looking("step"), Clips(*batch(True), scratch=True)
    with torch.inference_mode():
        scored = probe(clips)
    assert_same_bits(scored, probe(clips).detach())


def test_passes_out_of_order_give_the_same_gradients():
    probe, clips = trained_looking("step"), Clips(*batch(True), scratch=True)
    expected = [logits_and_gradients(probe, probe(part)) for part in (clips[:2], clips[2:])]
    first, second = probe(clips[:2]), probe(clips[2:])
    assert_same_bits([logits_and_gradients(probe, logits) for logits in (first, second)], expected)


def test_a_retained_graph_outlives_the_next_pass():
    probe, clips = trained_looking("step"), Clips(*batch(True), scratch=True)
    loss, parameters = probe(clips[:2]).square().sum(), list(probe.parameters())
    expected = torch.autograd.grad(loss, parameters, retain_graph=True)
    probe(clips[2:]).sum().backward()
    assert_same_bits(torch.autograd.grad(loss, parameters), expected)


def shared_buffers():
    buffers = SCRATCH.borrow()
    SCRATCH.give_back(buffers)
    return weakref.ref(buffers)


def test_probes_share_one_buffer_until_training_ends():
    probes, clips = [trained_looking("step", seed) for seed in range(2)], Clips(*batch(True), scratch=True)
    gc.collect()
    buffers = shared_buffers()
    for probe in probes:
        loss = probe(clips).sum()
        assert SCRATCH.borrow() is None
        loss.backward()
        assert shared_buffers()() is buffers()
    probes[0].eval()
    assert buffers() is None


def test_a_deleted_probe_frees_the_buffer():
    probe, buffers = trained_looking("step"), shared_buffers()
    del probe
    assert buffers() is None


def test_a_dropped_graph_does_not_hold_the_buffer():
    probe = trained_looking("step")
    probe(Clips(*batch(True), scratch=True))
    assert SCRATCH.borrow() is not None
