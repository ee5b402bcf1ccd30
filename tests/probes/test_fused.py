"""Attention over packed keys: on a CPU with a stand-in for the kernel, and on CUDA at the paper's shapes."""

import itertools
import logging

import pytest
import torch
from torch.nn import functional as F

from tests.probes.samples import batch, logits_and_gradients, trained_looking
from tmask_cache.bench import textbook
from tmask_cache.probes import fused
from tmask_cache.probes.base import Clips, Shape

TEXTBOOK = {"step": textbook.textbook_step, "self-attn": textbook.textbook_self_attn}
both_probes = pytest.mark.parametrize("name", TEXTBOOK)
NOTE = "is not used here"


def fused_logits(probe, clips):
    return probe.classifier(
        probe.embed_fused(clips) if hasattr(probe, "embed_fused") else probe.embed_block(clips, drop_keys=False)
    )


def stand_in(query, key, value, query_starts, key_starts, most_queries, most_keys):
    """FlashAttention's contract, with NaN where it leaves gradients uninitialised."""
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query_starts[-1] == len(query) and query_starts.diff().max() <= most_queries
    assert 0 < key_starts.diff().min() <= key_starts.diff().max() <= most_keys
    assert query.is_contiguous() and key.is_contiguous() and value.is_contiguous()
    key, value = key.clone(), value.clone()
    for rows in (key, value):
        if rows.requires_grad:
            rows.register_hook(
                lambda gradient: gradient.index_fill(0, torch.arange(key_starts[-1], len(key)), torch.nan)
            )
    attended = []
    for (first, last), (start, end) in zip(*map(itertools.pairwise, (query_starts, key_starts)), strict=True):
        inputs = (rows.transpose(0, 1) for rows in (query[first:last], key[start:end], value[start:end]))
        attended.append(F.scaled_dot_product_attention(*inputs).transpose(0, 1))
    return torch.cat(attended)


@pytest.fixture(autouse=True)
def _no_verdict_yet(caplog):
    caplog.set_level(logging.INFO, "tmask_cache")
    fused._packing.cache_clear()
    yield
    fused._packing.cache_clear()


@pytest.fixture
def use_kernel(monkeypatch):
    """Packs on a CPU, with the given kernel. Returns the list of its calls."""

    def use(kernel):
        calls = []
        monkeypatch.setattr(fused, "_can_pack", lambda tokens: True)
        monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", lambda *args: calls.append(1) or kernel(*args))
        return calls

    return use


def assert_equals_textbook(name, keep=None):
    probe, (tokens, usual) = trained_looking(name), batch(True)
    keep = usual if keep is None else keep
    ours = logits_and_gradients(probe, fused_logits(probe, Clips(tokens, keep)))
    expected = logits_and_gradients(probe, TEXTBOOK[name](probe, tokens, keep))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@both_probes
def test_packed_attention_is_checked_once_and_equals_the_textbook(name, use_kernel, caplog):
    calls, keep = use_kernel(stand_in), batch(True)[1]
    lonely = torch.zeros_like(keep)
    lonely[:, 2, 3] = True
    for mask in (keep, keep.flip(0, 1), lonely, torch.ones_like(keep)):
        assert_equals_textbook(name, mask)
    assert len(calls) == 1 + 4 and NOTE not in caplog.text


@both_probes
def test_packing_serves_sampled_queries(name, use_kernel):
    probe, queries = trained_looking(name), torch.arange(0, 36, 3).view(4, 3)
    clips = Clips(*batch(True), queries)
    expected, calls = logits_and_gradients(probe, probe(clips)), use_kernel(stand_in)
    torch.testing.assert_close(logits_and_gradients(probe, fused_logits(probe, clips)), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == 2


@both_probes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_passes_and_disturbs_nothing_while_scoring(name, dtype, use_kernel, caplog):
    probe, calls, random = trained_looking(name), use_kernel(stand_in), torch.get_rng_state()
    with torch.inference_mode():
        tokens, keep = batch(True)
        fused_logits(probe, Clips(tokens.to(dtype), keep))
    assert len(calls) == 2 and NOTE not in caplog.text
    assert all(parameter.grad is None for parameter in probe.parameters())
    assert torch.equal(random, torch.get_rng_state())


def wrong_output(query, *rest):
    return stand_in(2 * query, *rest)


def wrong_gradient(query, *rest):
    return stand_in(query.detach() + 2 * (query - query.detach()), *rest)


def nan_gradient(query, *rest):
    query.register_hook(lambda gradient: gradient * torch.nan)
    return stand_in(query, *rest)


def missing(*args):
    raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")


@pytest.mark.parametrize("kernel", [wrong_output, wrong_gradient, nan_gradient, missing])
def test_a_faulty_kernel_steps_aside_with_one_note(kernel, use_kernel, caplog):
    calls = use_kernel(kernel)
    for name in TEXTBOOK:
        assert_equals_textbook(name)
    assert len(calls) == caplog.text.count(NOTE) == 1


def test_running_out_of_memory_is_no_verdict(use_kernel, caplog):
    def full(*args):
        raise torch.OutOfMemoryError

    use_kernel(full)
    assert_equals_textbook("step")
    calls = use_kernel(stand_in)
    assert_equals_textbook("step")
    assert len(calls) == 2 and NOTE not in caplog.text


def test_masked_attention_keeps_away_from_cudnn(monkeypatch):
    attention, allowed = F.scaled_dot_product_attention, []
    monkeypatch.setattr(
        F,
        "scaled_dot_product_attention",
        lambda *args: allowed.append(torch.backends.cuda.cudnn_sdp_enabled()) or attention(*args),
    )
    for masked in (True, False):
        fused_logits(trained_looking("step"), Clips(*batch(masked)))
    assert allowed == [False, True]


def on_cuda(name, patches):
    shape = Shape(16, patches, 768, 34)
    return shape, trained_looking(name, device="cuda", shape=shape), *batch(True, "cuda", shape)


@pytest.mark.gpu
@both_probes
@pytest.mark.parametrize("patches", [256, 196], ids=["dinov2", "clip"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 0.002), (torch.bfloat16, 0.05)])
def test_cuda_equals_the_textbook_at_the_papers_shapes(name, patches, dtype, tolerance, caplog):
    _, probe, tokens, keep = on_cuda(name, patches)
    for mask in (keep, None):
        # Freed memory full of NaN shows up a gradient that is left uninitialised.
        torch.full((2**27,), torch.nan, dtype=dtype, device="cuda")
        ours = logits_and_gradients(probe, probe(Clips(tokens.to(dtype), mask)))
        for value, exact in zip(ours, logits_and_gradients(probe, TEXTBOOK[name](probe, tokens, mask)), strict=True):
            assert (value - exact).norm() < tolerance * exact.norm()
    assert NOTE not in caplog.text or torch.cuda.get_device_capability() < (8, 0)


@pytest.mark.gpu
@both_probes
@pytest.mark.parametrize("patches", [256, 196], ids=["dinov2", "clip"])
@pytest.mark.parametrize("queries", [None, 256])
def test_a_cuda_pass_waits_for_nothing_and_stays_in_its_stated_memory(name, patches, queries):
    shape, probe, tokens, keep = on_cuda(name, patches)
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float32
    chosen = queries and torch.arange(queries, device="cuda").expand(16, -1)
    clips = Clips(tokens.to(dtype).repeat(4, 1, 1, 1), keep.repeat(4, 1, 1), chosen)
    probe(clips).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        probe(clips).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stated = len(clips) * probe.clip_bytes(shape, dtype, tokens.device, queries)
    assert torch.cuda.max_memory_allocated() - before <= stated


@pytest.mark.gpu
@pytest.mark.parametrize("way", [fused.attend_masked, fused.attend])
@pytest.mark.parametrize("kept", [3136, 3136 - 128])
def test_very_low_scores_give_finite_gradients_at_clips_length(way, kept):
    """cuDNN's fault needs a length of 64 modulo 128, and scores that are all below -89."""
    tokens = torch.randn(2, 3136, 64, device="cuda", dtype=torch.bfloat16)
    keep = (torch.arange(3136, device="cuda") < kept).repeat(2, 1)
    weights = [(0.01 * torch.eye(64).to(tokens)).requires_grad_() for _ in range(3)]
    biases = [tokens.new_full((64,), value) for value in (4, -4, 0)]
    attended = way(tokens, tokens, keep, list(zip(weights, biases, strict=True)), 1)
    assert all(
        gradient.isfinite().all() for gradient in torch.autograd.grad(attended, weights, torch.randn_like(tokens))
    )
