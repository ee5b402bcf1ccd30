"""A model in one file, and as a module."""

import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import tmask_cache as tc
from tests import worlds
from tests.backbones import tiny
from tests.export.clips import scored_clips
from tmask_cache.cache.quantise import as_stored, dequantise, quantise
from tmask_cache.system.tensors import load_tensors, save_tensors

CPU = tc.Compute(device="cpu")


def exported(run, folder):
    return tc.export_model(run, folder / "model.safetensors").file


def rewritten(file, change):
    """With a right checksum, as someone could make it on purpose."""
    weights, (card,) = load_tensors(file, "pt", "card")
    change(card)
    save_tensors(file.with_name("other.safetensors"), weights, model_format=1, card=card)
    return file.with_name("other.safetensors")


@pytest.mark.parametrize("calibrated", [False, True])
def test_the_file_predicts_as_its_run_without_a_workspace_and_names_no_clip(world, tmp_path, monkeypatch, calibrated):
    run = world.train(probe="tempo", mask="random", seed=5)
    run = tc.calibrate_run(run, tc.CalibrationSettings(epochs=2), compute=CPU) if calibrated else run
    video, file = world.data / "side/s4.mp4", tmp_path / "m.safetensors"
    assert world.json("export", "model", run.name, "--out", file)["file"] == str(file)
    monkeypatch.chdir(tmp_path)
    expected = world.json("predict", run.name, video, "--out", "run.csv", "--device", "cpu")["segments"]
    shutil.rmtree(world.workspace)
    found = world.json("predict", file, video, "--out", "file.csv", "--device", "cpu")["segments"]
    assert found == [pytest.approx(segment, abs=1e-4) for segment in expected] and not world.workspace.exists()
    header = file.read_bytes()[8:][: int.from_bytes(file.read_bytes()[:8], "little")].decode()
    assert "blink" in header and not any(word in header for word in ("/", "s0", "s4", "front", ".mp4"))


@pytest.mark.parametrize(
    ("encoding", "training"),
    [
        ({"image_size": 28}, {"probe": "linear"}),
        ({}, {"probe": "step", "delta": 0.0}),
        ({"storage": "float16"}, {"probe": "attn", "mask": "topk", "mask_option": {"k": 3}}),
    ],
)
def test_the_module_gives_the_logits_of_evaluate(fresh_world, tmp_path, device, encoding, training):
    fresh_world.extract(sampling="spread", **encoding)
    run = fresh_world.train(**training)
    frames, logits = scored_clips(fresh_world, run)
    for source in (run, exported(run, tmp_path)):
        model = tc.load_model(source).to(device)
        assert isinstance(model, torch.nn.Module) and model.classes == run.classes
        # A video's frames are resized before they become RGB, and these after.
        exact = device == "cpu" and "image_size" not in encoding
        np.testing.assert_allclose(model(frames).cpu(), logits, atol=3e-3 if exact else 4e-2)
    with pytest.raises(tc.UserError, match=r"uint8, not normalised, of shape \(clips, 4, height, width, 3\)"):
        model(torch.from_numpy(frames) / 255)


@pytest.mark.parametrize("kind", ["video backbone", "network"])
def test_video_backbones_and_networks_travel_too(fresh_world, tmp_path, kind):
    if kind == "network":
        fresh_world.extract(backbone="pixels", sampling="spread")
        settings = tc.FinetuneSettings(
            method="st-adapter", backbone=fresh_world.backbone, epochs=1, precision="float32"
        )
        run = tc.finetune_network(settings, fresh_world.workspace, CPU)
    else:
        tiny.vjepa2(tmp_path / "video", crop_size=worlds.SIZE, patch_size=14, hidden_size=64)
        fresh_world.extract(backbone=str(tmp_path / "video"), sampling="spread")
        run = fresh_world.train(probe="tempo", epochs=1)
    file, (frames, logits) = exported(run, tmp_path), scored_clips(fresh_world, run)
    np.testing.assert_allclose(tc.load_model(file)(frames), logits, atol=3e-3)
    by_file, by_run = (tc.predict_video(one, fresh_world.data / "side/s4.mp4", device="cpu") for one in (file, run))
    np.testing.assert_allclose(by_file.logits, by_run.logits, atol=1e-3)
    assert b"pytest" not in file.read_bytes()
    if kind == "video backbone":
        (tmp_path / "video").rename(tmp_path / "moved")
        with pytest.raises(tc.UserError, match=r"folder 'video'.*--backbone FOLDER"):
            tc.load_model(file)


def test_rounding_without_16_bit_types_gives_the_caches_tokens():
    tokens = torch.randn(5, 16, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-1, 2, 64)
    assert torch.equal(as_stored(tokens, "uint8"), dequantise(*quantise(tokens)))
    assert torch.equal(as_stored(tokens, "float16"), tokens.half().float())


def test_elsewhere_a_backbone_loads_only_when_the_user_names_it(world, tmp_path, monkeypatch):
    file = tmp_path / "model.safetensors"
    assert "backbone-notes" in world.cli("export", "model", world.train(probe="linear").name, "--out", file).stderr
    monkeypatch.setattr("tmask_cache.predict.backbone_names.notes_folder", lambda: tmp_path / "another machine")
    with pytest.raises(tc.UserError, match=r"folder 'tiny'.*--backbone FOLDER"):
        tc.load_model(file)
    assert tc.load_model(file, backbone=world.backbone).image_size == worlds.SIZE
    with pytest.raises(tc.UserError, match="does not have the weights"):
        tc.load_model(file, backbone=str(worlds.tiny_backbone(tmp_path / "other", seed=1)))
    for name in (world.backbone, f"hf:{world.backbone}"):
        with pytest.raises(tc.UserError, match="none of ours"):
            tc.load_model(rewritten(file, lambda card, name=name: card["cache_identity"].update(backbone=name)))


@pytest.mark.parametrize("setting", ["probe", "base_probe", "mask"])
def test_code_that_a_file_names_is_not_imported_unasked(world, tmp_path, monkeypatch, setting):
    (tmp_path / "named_in_a_file.py").write_text("from tmask_cache import AttentiveProbe as code")
    monkeypatch.syspath_prepend(tmp_path)
    file = exported(world.train(probe="attn", epochs=1), tmp_path)
    file = rewritten(file, lambda card: card["settings"].update({setting: "named_in_a_file:code"}))
    assert "--trust-code" in world.cli("predict", file, world.data / "side/s4.mp4").stderr
    assert "named_in_a_file" not in sys.modules
    assert isinstance(tc.load_model(file, trust_code=True).probe, tc.AttentiveProbe)
    sys.modules.pop("named_in_a_file", None)


def test_damaged_foreign_and_oversized_files_are_refused(world, tmp_path):
    run = world.train(probe="step", epochs=1)
    file = exported(run, tmp_path)
    whole, other = file.read_bytes(), tmp_path / "other.safetensors"
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    for content in (b"", whole[:-1], b"\xff" * 100, flipped, whole.replace(b"blink", b"blank")):
        other.write_bytes(content)
        with pytest.raises(tc.UserError, match=r"not a whole safetensors file|fails its checksum"):
            tc.load_model(other)
    save_file({"weight": torch.ones(2)}, other)
    for foreign in (other, run.folder / "weights.safetensors"):
        with pytest.raises(tc.UserError, match="expected a model of tmask-cache"):
            tc.load_model(foreign)
    with pytest.raises(tc.UserError, match="did not write it"):
        tc.export_model(run, other)
    save_tensors(other, {"weight": torch.ones(2)}, model_format=2)
    with pytest.raises(tc.UserError, match="format version 2"):
        tc.load_model(other)

    changes = {
        "cache_identity": [{"dim": 10**12}, {"dim": 8192}, {"patches": 10**9}, {"image_size": 10**6}, {"mean": "x"}],
        "settings": [
            {"frames": 10**9},
            {"probe_option": {"width": 10**9}},
            {"mask_option": {"k": 1}},
            {"probe": 3},
            {"method": "tsm"},
        ],
        None: [{"classes": ["a"]}, {"classes": []}, {"tau": None}, {"clip_seconds": 1e300}, {"token_rms": -1}],
    }
    for part, values in ((part, values) for part, several in changes.items() for values in several):
        with pytest.raises(tc.UserError, match="is damaged"):
            tc.load_model(rewritten(file, lambda card, p=part, v=values: card.get(p, card).update(v)))
