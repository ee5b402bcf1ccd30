"""Graphs in ONNX Runtime, against the logits that runs were scored with."""

import functools
import gc
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from torch.onnx._internal.exporter._registration import ONNXRegistry

import tmask_cache as tc
from tests import worlds
from tests.export.clips import scored_clips
from tests.finetune.networks.tiny import tiny_clip
from tests.finetune.training import finetune
from tmask_cache.probes.catalogue import BUILT_IN

# Each other mask once, and no mask.
MASKS = {"attn": {"mask": "topk", "mask_option": {"k": 3}}, "self-attn": {"mask": "random"}, "linear": {"mask": "none"}}


@pytest.fixture(scope="module", autouse=True)
def _quick_tracing():
    """Each export would list all operators anew, and the collector would walk all that earlier tests have left."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        gc.freeze()
        yield
        gc.unfreeze()


@pytest.fixture(scope="module")
def spread(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    world = worlds.make_world(folder, str(worlds.tiny_backbone(folder / "tiny", blocks=2)))
    world.extract(sampling="spread", layer=1)
    return world


@pytest.mark.parametrize("probe", BUILT_IN)
def test_onnx_runtime_gives_our_logits_for_any_number_of_clips(spread, tmp_path, probe):
    run = spread.train(probe=probe, **MASKS.get(probe, {"delta": 0.0}))
    if probe == "linear":
        run = tc.calibrate_run(run, tc.CalibrationSettings(epochs=2), compute=tc.Compute(device="cpu"))
    file = Path(spread.json("export", "onnx", run.name, "--out", tmp_path / "m.onnx")["file"])
    frames, logits = scored_clips(spread, run)
    model, session = tc.load_model(run), onnxruntime.InferenceSession(file)
    squares = model.squares(frames)
    if model.mask:
        assert 0.3 < model.clips(squares).keep.float().mean() < 0.95
    # In a video, a random mask is drawn anew for each window.
    expected = model(squares) if run.identity.mask == "random" else logits
    for count in (1, 5):
        (found,) = session.run(None, {"frames": squares[:count].numpy()})
        np.testing.assert_allclose(found, expected[:count], atol=3e-3)

    about = {name: json.loads(value) for name, value in session.get_modelmeta().custom_metadata_map.items()}
    assert (about["classes"], about["sampling"]["frames"], about["tau"]) == (run.classes, 4, run.tau)
    assert session.get_inputs()[0].shape == ["clips", 4, 56, 56, 3]
    assert not any(word in file.read_bytes() for word in (b"site-packages", b".py", str(spread.root).encode()))


def test_a_network_whose_text_side_is_in_the_graph_gives_our_logits(fresh_world, tmp_path):
    tiny_clip(tmp_path / "clip", worlds.SIZE, 14)
    fresh_world.extract(backbone="pixels", sampling="spread")
    run = finetune(fresh_world, method="vita-clip", backbone=tmp_path / "clip", epochs=1)
    frames, logits = scored_clips(fresh_world, run)
    session = onnxruntime.InferenceSession(tc.export_onnx(run, tmp_path / "m.onnx").file)
    np.testing.assert_allclose(session.run(None, {"frames": frames})[0], logits, atol=3e-3)


def test_a_graph_that_disagrees_is_not_written(spread, tmp_path, monkeypatch):
    monkeypatch.setattr("tmask_cache.export.onnx._Graph.forward", lambda self, frames: frames.float().mean((1, 2, 3)))
    with pytest.raises(tc.UserError, match="off, so nothing was written"):
        tc.export_onnx(spread.train(probe="linear"), tmp_path / "m.onnx")
    assert not list(tmp_path.glob("*.onnx*"))
