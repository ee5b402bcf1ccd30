"""The quick forms of a backbone against the plain ones."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tests.backbones import tiny
from tmask_cache.backbones import forward, fused
from tmask_cache.backbones.catalogue import load_backbone
from tmask_cache.backbones.precision import LowPrecision
from tmask_cache.backbones.products import Packed, Strassen, ThreadBuffers, unfused_attention

ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}
EVEN = st.integers(1, 20).map(lambda half: 2 * half)


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dinov2")
    tiny.from_transformers(folder, "Dinov2Model", mlp_ratio=1)
    return folder


@pytest.fixture(scope="module")
def expected(dinov2):
    import transformers

    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(dinov2)(tiny.normalised(tiny.pixels(3))).last_hidden_state[:, 1:]


def distance(encoder, expected):
    return tiny.error(tiny.patches(encoder, tiny.pixels(3))[0], expected)


@given(EVEN, EVEN, EVEN, st.sampled_from(list(ACTIVATIONS)))
def test_products_are_linear_layers(rows, inputs, outputs, activation):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(3, rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)
    expected = ACTIVATIONS[activation](x @ weight.T + bias)
    torch.testing.assert_close(Strassen(weight, bias, activation, ThreadBuffers())(x), expected, atol=1e-4, rtol=1e-4)
    if torch.backends.mkldnn.is_available():
        torch.testing.assert_close(Packed(weight, bias, activation)(x), expected, atol=1e-4, rtol=1e-4)


def test_unfused_attention_is_attention():
    query, key, value = torch.randn(3, 2, 4, 9, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(unfused_attention(query, key, value), F.scaled_dot_product_attention(query, key, value))


@torch.no_grad()
def test_torchs_own_attention_module_runs_in_low_precision():
    attention, x = nn.MultiheadAttention(16, 2, batch_first=True).eval(), torch.ones(2, 5, 16).cumsum(1) / 5
    with LowPrecision(torch.bfloat16, tiny.CPU):
        found, _ = attention(x, x, x, need_weights=False)
    assert found.dtype == torch.bfloat16
    assert tiny.error(found, attention(x, x, x)[0]) < 0.03


@pytest.mark.parametrize(("strassen", "precision"), [(True, "float32"), (False, "float32"), (False, "bfloat16")])
def test_a_frames_tokens_do_not_depend_on_its_neighbours(dinov2, expected, monkeypatch, notes, strassen, precision):
    monkeypatch.setattr(fused, "strassen_pays", lambda *case: strassen)
    encoder, pixels = tiny.encoder_of(dinov2, precision=precision), tiny.pixels(150, seed=1)
    assert distance(encoder, expected) < (0.001 if precision == "float32" else 0.02)
    order = np.random.default_rng(0).permutation(150)[:77]
    assert torch.equal(tiny.patches(encoder, pixels)[0][order], tiny.patches(encoder, pixels[order])[0])
    assert not notes.text


def test_patches_are_embedded_in_float32_at_every_precision(dinov2):
    backbone, images = load_backbone(str(dinov2), tiny.SIZE), tiny.normalised(tiny.pixels(1))
    exact, half = (
        fused.Fused(backbone, [1], tiny.SIZE, dtype).run(images, lambda block, stream, tokens: stream)[0]
        for dtype in (torch.float32, torch.float16)
    )
    assert torch.equal(half, exact)


def test_two_lanes_give_the_same_tokens_and_leave_the_thread_count_alone(dinov2):
    pixels, before = tiny.pixels(150), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        (single,) = tiny.patches(tiny.encoder_of(dinov2), pixels)
        torch.set_num_threads(2)
        assert torch.equal(tiny.patches(tiny.encoder_of(dinov2), pixels)[0], single)
        with ThreadPoolExecutor(1) as later:
            assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("family", ["Dinov2Model", "DINOv3ViTModel"])
def test_no_block_past_the_deepest_layer_runs(tmp_path, family, monkeypatch):
    tiny.from_transformers(tmp_path, family)
    encoder = tiny.encoder_of(tmp_path, (1, 2))
    encoder.start(tiny.pixels(1))
    monkeypatch.setattr(F, "layer_norm", counted := Mock(wraps=F.layer_norm))
    encoder.start(tiny.pixels(1))
    assert counted.call_count == (2 * 2 + 2) * encoder._forward.lanes


def test_a_wrong_fused_form_steps_aside(dinov2, expected, monkeypatch, notes):
    monkeypatch.setattr(fused, "attention_for", lambda *case: lambda query, key, value: query)
    assert distance(tiny.encoder_of(dinov2), expected) < 0.001
    assert notes.text.count("The fused backbone is not used here") == 1


def no_compiler(graph, inputs):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("step", "note"),
    [
        (lambda: torch.compile(fused.Block.apply, backend="aot_eager", fullgraph=True, dynamic=False), None),
        (lambda: torch.compile(fused.Block.apply, backend=no_compiler), "BackendCompilerFailed"),
        (lambda: lambda block, stream, tokens: stream, "differs"),
    ],
    ids=["one graph", "no compiler", "wrong"],
)
def test_compiled_code_is_used_only_where_it_agrees(dinov2, expected, monkeypatch, notes, step, note):
    torch.compiler.reset()
    monkeypatch.setattr(forward, "_COMPILED_ON", {"cpu"})
    monkeypatch.setattr(forward, "compiled_step", Mock(return_value=step()))
    with torch._dynamo.config.patch(recompile_limit=1):
        assert distance(tiny.encoder_of(dinov2, precision="float16"), expected) < 0.005
    assert note in notes.text if note else not notes.text


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float16", "float32"])
@pytest.mark.parametrize("model", ["DINOv2-B/14", "CLIP B/16"])
@torch.no_grad()
def test_cuda_gives_the_librarys_tokens_at_the_papers_shapes(tmp_path, model, precision, notes):
    """Six blocks of the twelve, which are all alike."""
    pixels, device = tiny.pixels(300, 224), torch.device("cuda:0")
    images = tiny.normalised(pixels[-4:])
    if model == "CLIP B/16":
        shape = {"image_size": 224, "patch_size": 16, "width": 768, "head_width": 64, "layers": 6}
        library = tiny.from_open_clip(tmp_path, quick_gelu=True, **shape)
        states = library.forward_intermediates(images, normalize_intermediates=True, output_fmt="NLC")
        plain = [states["image_intermediates"][layer - 1] for layer in (3, 6)]
    else:
        shape = {"image_size": 518, "patch_size": 14, "hidden_size": 768, "num_attention_heads": 12}
        library = tiny.from_transformers(tmp_path, "Dinov2Model", num_hidden_layers=6, **shape)
        states = library(images, output_hidden_states=True).hidden_states
        plain = [library.layernorm(states[layer])[:, 1:] for layer in (3, 6)]
    encoder = tiny.encoder_of(tmp_path, (3, 6), precision, 224, device)
    for found, alone, expected in zip(*(tiny.patches(encoder, p) for p in (pixels, pixels[-4:])), plain, strict=True):
        assert tiny.error(alone, expected) < (0.001 if precision == "float32" else 0.01)
        assert torch.equal(found[-4:], alone)
    assert not notes.text
