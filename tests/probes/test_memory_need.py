"""What STEP and the self-attention probe say that they need, against traced peaks."""

import weakref

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tmask_cache.probes import fused
from tmask_cache.probes.base import Clips, Shape
from tmask_cache.probes.self_attention import SelfAttentionProbe
from tmask_cache.probes.step import StepProbe

PAPER = Shape(16, 256, 768, 34)
SMALL = Shape(16, 32, 128, 5)
CPU = torch.device("cpu")


class Peak(TorchDispatchMode):
    """The most bytes that were held at once by tensors made inside it, besides `known` ones."""

    def __init__(self, known):
        super().__init__()
        self.seen = weakref.WeakSet(tensor.untyped_storage() for tensor in known)
        self.held = self.peak = 0

    def release(self, size):
        self.held -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        # On CUDA torch 2.14 sends an outer product to Triton, which needs a C compiler.
        assert not (func is torch.ops.aten.bmm.default and args[0].is_meta and args[0].shape[2] == 1)
        result = func(*args, **kwargs or {})
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if storage not in self.seen:
                self.seen.add(storage)
                self.held += storage.nbytes()
                weakref.finalize(storage, self.release, storage.nbytes())
        self.peak = max(self.peak, self.held)
        return result


def traced_peak(probe, shape, count, dtype, device, queries, masked=True, scratch=False):
    tokens = torch.zeros(count, shape.frames, shape.patches, shape.dim, dtype=dtype, device=device)
    keep = torch.ones(tokens.shape[:3], dtype=torch.bool, device=device) if masked else None
    chosen = queries and torch.arange(queries, device=device).expand(count, -1)
    probe.to(device)
    with Peak([tokens, *probe.parameters()]) as trace:
        probe(Clips(tokens, keep, chosen, scratch=scratch)).sum().backward()
    return trace.peak


def weights_bytes(probe):
    """The gradients of the weights and their converted copies, for which a trainer plans apart."""
    return 3 * sum(parameter.nbytes for parameter in probe.parameters())


def efficient_attention(query, key, value, mask):
    bias = None if mask is None else mask.to(query.dtype).expand(*query.shape[:3], -1)
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]


@pytest.mark.parametrize("queries", [None, 256])
@pytest.mark.parametrize("kind", [StepProbe, SelfAttentionProbe])
@pytest.mark.parametrize(
    ("name", "dtype", "packed"),
    [
        ("cuda", torch.bfloat16, True),
        ("cuda", torch.bfloat16, False),
        ("cuda", torch.float32, False),
        ("mps", torch.float32, False),
    ],
)
def test_the_need_on_a_gpu_covers_the_peak(name, dtype, packed, kind, queries, monkeypatch):
    """The meta device computes attention as MPS does, unless it is given CUDA's kernels."""
    if name == "cuda":
        monkeypatch.setattr(F, "scaled_dot_product_attention", efficient_attention)
    if packed:
        monkeypatch.setattr(fused, "attend", fused.attend_packed)
    probe, device = kind(PAPER), torch.device(name)
    count = probe.clips_per_pass(PAPER.frames * PAPER.patches, device, queries)
    stated = count * probe.clip_bytes(PAPER, dtype, device, queries)
    peak = traced_peak(probe, PAPER, count, dtype, "meta", queries)
    assert peak <= stated <= 1.7 * peak
    assert probe.scratch_bytes(PAPER, dtype, device, queries) == 0


@pytest.mark.parametrize(("queries", "masked"), [(None, True), (64, True), (64, False)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [StepProbe, SelfAttentionProbe])
def test_the_need_on_a_cpu_covers_the_peak(kind, dtype, queries, masked):
    probe = kind(SMALL)
    stated = probe.clip_bytes(SMALL, dtype, CPU, queries)
    one, two = (traced_peak(probe, SMALL, count, dtype, "cpu", queries, masked) for count in (1, 2))
    assert stated / 1.7 <= one <= stated + weights_bytes(probe)
    assert two - one <= stated


@pytest.mark.parametrize("queries", [None, 64])
def test_scratch_bytes_is_what_scratch_adds(queries):
    shape = Shape(16, 64, 128, 5) if queries is None else Shape(16, 256, 128, 5)
    probe = StepProbe(shape).eval()
    count = probe.clips_per_pass(shape.frames * shape.patches, CPU, queries)
    plain, kept = (traced_peak(probe, shape, count, torch.float32, "cpu", queries, scratch=on) for on in (False, True))
    assert 0.8 <= (kept - plain) / probe.scratch_bytes(shape, torch.float32, CPU, queries) <= 1


def test_exact_step_keeps_one_clips_matrix_at_the_papers_shape():
    assert StepProbe(PAPER).scratch_bytes(PAPER, torch.float32, CPU, None) == 12 * 4097 * 4112 * 4
