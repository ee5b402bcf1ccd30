"""Each fast probe against its textbook form, on the same parameters."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dct

from tests.probes.samples import SHAPE, batch, logits_and_gradients, trained_looking
from tmask_cache.bench import textbook
from tmask_cache.probes import blocked, self_attention
from tmask_cache.probes.base import Clips, Shape
from tmask_cache.probes.catalogue import build_probe

FORMS = {
    "attn": ("attn", textbook.textbook_attn, lambda probe, clips: probe.embed(clips)),
    "tempo": ("tempo", textbook.textbook_tempo, lambda probe, clips: probe.embed(clips)),
    "flow": ("flow", textbook.textbook_flow, lambda probe, clips: probe.embed(clips)),
    "step, pooling first": ("step", textbook.textbook_step, lambda probe, clips: probe.embed_pooling_first(clips)),
    "step, fused": ("step", textbook.textbook_step, lambda probe, clips: probe.embed_fused(clips)),
    "self-attn, dropping": ("self-attn", textbook.textbook_self_attn, lambda p, clips: p.embed_block(clips, True)),
    "self-attn, masking": ("self-attn", textbook.textbook_self_attn, lambda p, clips: p.embed_block(clips, False)),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_logits_and_gradients_equal_the_textbook(form, masked, device):
    name, plain, fast = FORMS[form]
    probe, (tokens, keep) = trained_looking(name, device=device), batch(masked, device)
    ours = logits_and_gradients(probe, probe.classifier(fast(probe, Clips(tokens, keep))))
    torch.testing.assert_close(ours, logits_and_gradients(probe, plain(probe, tokens, keep)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_bfloat16_stays_near_float32(form, device):
    name, plain, fast = FORMS[form]
    probe, (tokens, keep) = trained_looking(name, device=device), batch(True, device)
    ours = logits_and_gradients(probe, probe.classifier(fast(probe, Clips(tokens.bfloat16(), keep))))
    for value, exact in zip(ours, logits_and_gradients(probe, plain(probe, tokens, keep)), strict=True):
        assert (value - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize("form", FORMS)
def test_a_wholly_static_clip_gives_finite_values(form):
    name, _, fast = FORMS[form]
    probe, tokens = trained_looking(name), torch.zeros(1, SHAPE.frames, SHAPE.patches, SHAPE.dim)
    clips = Clips(tokens, textbook.textbook_mask(tokens, 0.2))
    assert all(value.isfinite().all() for value in logits_and_gradients(probe, probe.classifier(fast(probe, clips))))


@pytest.mark.parametrize("form", list(FORMS)[3:])
def test_sampled_queries_average_to_the_exact_embedding(form):
    name, _, fast = FORMS[form]
    probe, (tokens, keep) = trained_looking(name), batch(True)
    order = torch.stack([torch.randperm(SHAPE.frames * SHAPE.patches + probe.own_tokens) for _ in tokens])
    pieces = [fast(probe, Clips(tokens, keep, some)) * some.shape[1] for some in order.split(10, dim=1)]
    torch.testing.assert_close(sum(pieces) / order.shape[1], fast(probe, Clips(tokens, keep)), atol=1e-4, rtol=1e-4)


def test_the_linear_probe_equals_pooling_the_patches():
    probe, (tokens, _) = trained_looking("linear"), batch(False)
    cls = torch.randn(4, SHAPE.frames, SHAPE.dim)
    pooled = torch.stack([cls, tokens.mean(2)], dim=2).mean(1, keepdim=True)
    torch.testing.assert_close(probe(Clips(pooled)), textbook.textbook_linear(probe, tokens, cls))


@pytest.mark.parametrize("name", ["attn", "self-attn", "step", "tempo"])
def test_only_step_and_tempo_see_the_order_of_frames(name):
    probe, (tokens, _) = trained_looking(name), batch(False)
    assert torch.allclose(probe(Clips(tokens)), probe(Clips(tokens.flip(1))), atol=1e-4) != (name in ("step", "tempo"))


@pytest.mark.parametrize("frames", [2, 3, 16])
def test_tempo_finds_no_motion_in_a_still_scene(frames):
    probe = build_probe("tempo", Shape(frames, SHAPE.patches, SHAPE.dim, SHAPE.classes))
    embedding = probe.embed(Clips(batch(False)[0][:, :1].repeat(1, frames, 1, 1)))
    assert embedding[:, SHAPE.dim :].abs().max() < 1e-4 < 0.9 < embedding[:, : SHAPE.dim].square().mean()


def test_tempos_terms_are_the_discrete_cosine_transform():
    signal, cosines = torch.randn(16), build_probe("tempo", Shape(16, 4, 64, 2)).cosines
    torch.testing.assert_close(cosines @ signal, torch.from_numpy(dct(signal.numpy(), norm="ortho")[:5]) / 4)


@pytest.mark.parametrize("shape", [Shape(16, 256, 768, 34), Shape(16, 64, 384, 200), Shape(16, 256, 768, 400)])
def test_tempo_has_fewer_parameters_than_step(shape):
    tempo, step = (sum(p.numel() for p in build_probe(name, shape).parameters()) for name in ("tempo", "step"))
    assert tempo < step


def test_step_has_the_expected_size_at_vit_b():
    probe = build_probe("step", Shape(16, 256, 768, 34))
    assert round(sum(parameter.numel() for parameter in probe.parameters()) / 1e6, 2) == 2.40


@given(st.integers(1, 6), st.integers(1, 70), st.integers(1, 40), st.sampled_from([16, 700, 5000]), st.integers(1, 7))
def test_blocked_attention_does_not_depend_on_the_blocks(heads, queries, keys, block, threads):
    torch.manual_seed(0)
    q, k, v = (torch.randn(heads, count, 8, requires_grad=True) for count in (queries, keys, keys))
    upstream = torch.randn_like(q)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocked, "_BLOCK_BYTES", 4 * block)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        ways = (blocked.attention(q, k, v), (q @ k.mT).softmax(-1) @ v)
        torch.testing.assert_close(
            *[(y, *torch.autograd.grad(y, (q, k, v), upstream)) for y in ways], atol=1e-4, rtol=1e-4
        )


@pytest.mark.parametrize("form", list(FORMS)[3:])
def test_a_mask_may_keep_any_tokens(form, monkeypatch):
    monkeypatch.setattr(self_attention, "_MLP_ROWS_ON_CPU", 40)
    name, plain, fast = FORMS[form]
    probe, (tokens, keep) = trained_looking(name), batch(True)
    keep[:, 0] = False
    keep[3, 2, 5] = True
    ours = logits_and_gradients(probe, probe.classifier(fast(probe, Clips(tokens, keep))))
    torch.testing.assert_close(ours, logits_and_gradients(probe, plain(probe, tokens, keep)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["step", "self-attn"])
def test_gradients_reach_what_a_subclass_puts_in_front(name):
    probe, (tokens, keep) = trained_looking(name), batch(True)
    plain = textbook.textbook_step if name == "step" else textbook.textbook_self_attn
    tokens.requires_grad_()
    ways = (probe(Clips(tokens, keep)), plain(probe, tokens, keep))
    torch.testing.assert_close(*[torch.autograd.grad(y.square().sum(), tokens) for y in ways], atol=1e-4, rtol=1e-4)
