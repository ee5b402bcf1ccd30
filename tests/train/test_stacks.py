import pytest
import torch

from tests.probes.test_fast_forms import batch, trained_looking
from tmask_cache.bench import textbook
from tmask_cache.data.windows import Batch
from tmask_cache.probes import pooling
from tmask_cache.probes.base import Clips, Shape
from tmask_cache.probes.catalogue import build_probe
from tmask_cache.tmask.distance import token_distances
from tmask_cache.tmask.rules import Mask
from tmask_cache.train.inference import embed_batch
from tmask_cache.train.model import Model, Stack, group_models

MASKS = {
    "none": [None] * 3,
    "one": [Mask("tmask", {}, 1.1)] * 3,
    "thresholds": [Mask("tmask", {}, 1.1), None, Mask("tmask", {}, 1.2)],
    "rules": [Mask("topk", {"k": 2}, None), None, Mask("tmask", {}, 1.1)],
}


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize("name", ["attn", "tempo"])
def test_each_probe_of_a_stack_has_the_textbooks_logits_and_gradients(name, masks, device, monkeypatch):
    monkeypatch.setattr(pooling, "_ROWS_WORTH_A_COPY", 1)
    monkeypatch.setattr(pooling, "_CPU_VALUES_AT_ONCE", 500)
    tokens, _ = batch(False, device)
    given = Batch(None, tokens, token_distances(tokens))
    models = [Model(trained_looking(name, seed, device), mask) for seed, mask in enumerate(MASKS[masks])]
    stack = Stack(models)
    ((_, logits),) = stack.passes(given, stack.keep(given, {}), training=True)
    stack.backward(logits, 2 * logits)
    for number, model in enumerate(models):
        expected = getattr(textbook, f"textbook_{name}")(model.probe, tokens, model.keep(given, {}))
        expected.square().sum().backward()
        torch.testing.assert_close(logits[number], expected, atol=1e-4, rtol=1e-4)
        for key, parameter in model.probe.named_parameters():
            torch.testing.assert_close(stack.weights[key].grad[number], parameter.grad, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["tempo", "flow", "attn"])
def test_probes_of_other_training_clips_keep_their_own_unit_and_classes(name):
    tokens, _ = batch(False, "cpu")
    shapes = [Shape(*tokens.shape[1:], classes, rms) for classes, rms in ((3, 1.0), (3, 5.0), (4, 1.0), (3, 1.0))]
    models = [Model(build_probe(name, shape, seed)) for seed, shape in enumerate(shapes)]
    groups = group_models(models)
    assert any({models[0], models[3]} <= set(group.models) for group in groups)
    for group in groups:
        embeddings, _ = embed_batch(group, Batch(None, tokens), {})
        for number, model in enumerate(group.models):
            torch.testing.assert_close(embeddings[:, number], model.probe.embed(Clips(tokens)), atol=1e-5, rtol=1e-4)
