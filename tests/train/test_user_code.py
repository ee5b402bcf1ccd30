"""A user's own probes and masking rules, and their options."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tmask_cache as tc
from tests.probes.samples import SHAPE, batch, trained_looking
from tests.train import user_code
from tmask_cache.bench import textbook
from tmask_cache.data.windows import Batch
from tmask_cache.probes.base import inverse_norm
from tmask_cache.probes.catalogue import build_probe
from tmask_cache.runs.predictions import vectors
from tmask_cache.system.hardware import DTYPES
from tmask_cache.tmask.rules import Mask
from tmask_cache.train.loading import load_weights
from tmask_cache.train.model import Model, Single

CODE = "tests.train.user_code:"


def logits(run):
    return vectors(run.predictions(), "logits")


@pytest.mark.parametrize("probe", ["attn", "self-attn", "step", "tempo"])
def test_a_rule_works_with_every_probe_and_its_real_share_is_recorded(world, probe):
    run = world.train(probe=probe, epochs=1, mask=user_code.largest, mask_option={"k": 4})
    assert run.name.startswith(f"{probe}-largest-") and run.tau is None
    assert run.test.views["side"].masked_fraction == pytest.approx(1 - (4 + 16) / 64)
    assert run.mask_frequency()["side"].mean() == pytest.approx(1 - (4 + 16) / 64)
    assert not (world.workspace / "thresholds").exists()
    assert tc.evaluate_run(run) == run.test


def test_a_rule_that_takes_tau_gets_the_fitted_threshold(world):
    mine, built_in = (world.train(probe="attn", mask=mask, delta=0.0) for mask in (CODE + "like_tmask", "tmask"))
    assert mine.tau == built_in.tau and mine.folder != built_in.folder
    np.testing.assert_array_equal(logits(mine), logits(built_in))


def test_code_that_writes_to_its_batch_or_draws_at_random_disturbs_no_other_run(world):
    grid = {"probe": [user_code.Plain, "step"], "mask": [user_code.largest, "none"]}
    base = {"epochs": 3, "batch_size": 8, "precision": "float32"}
    swept = tc.run_sweep({"base": base, "grid": grid}, world.workspace, tc.Compute(device="cpu"))
    together = [logits(tc.load_run(run)) for run in swept.runs]
    tc.remove_stored(swept.runs, world.workspace)
    for run, expected in zip(swept.runs, together, strict=True):
        np.testing.assert_array_equal(logits(world.train(**run.settings)), expected)


def test_predict_applies_the_rule_as_evaluate_does(world):
    run = world.train(probe="tempo", mask="topk", mask_option="k=3")
    video = world.data / "front/s4.mp4"
    predicted = tc.predict_video(
        run, video, tc.PredictSettings(stride=1), overlay=world.root / "overlay.mp4", device="cpu"
    )
    clip = next(row for row in run.predictions().to_pylist() if row["video"] == "front/s4.mp4")
    windows = [predicted.logits[predicted.spans[:, 0] == first][0] for first in (0, 8, 16)]
    np.testing.assert_allclose(np.mean(windows, 0), clip["logits"], atol=2e-3)
    assert clip["masked_share"] == pytest.approx(3 * 13 / 64)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mask": CODE + "faulty", "mask_option": "fault=shape"}, r"of shape \(8, 3, 16\).*here of shape \(8, 4, 16\)"),
        ({"mask": CODE + "faulty", "mask_option": "fault=type"}, "returned torch.float32"),
        ({"mask": CODE + "faulty", "mask_option": 'fault="none"'}, "returned NoneType"),
        ({"mask": CODE + "faulty", "mask_option": "fault=empty"}, "keeps nothing"),
        ({"mask": CODE + "faulty"}, "missing a required argument: 'fault'"),
        ({"mask": CODE + "absent"}, "cannot be imported"),
        ({"mask": "t-mask"}, "There is no mask 't-mask'"),
        ({"mask": "topk", "mask_option": "k=0"}, "k=0"),
        ({"mask": "topk", "mask_option": "k=2.5"}, "whole number"),
        ({"mask": "topk", "mask_option": "4"}, "NAME=VALUE"),
        ({"mask": "topk", "mask_option": ["k=1", "k=2"]}, "repeated"),
        ({"mask_option": "k=4"}, "The mask tmask takes"),
        ({"mask": "none", "mask_option": "k=4"}, "--mask is none"),
        ({"probe_option": "width=4"}, "The probe step takes"),
        ({"probe": CODE + "Incomplete"}, "needs a method `embed"),
        ({"probe": CODE + "Tied", "probe_option": "fault=lazy"}, "lazy layer"),
        ({"probe": CODE + "Tied", "probe_option": "fault=frozen"}, "no weight to train"),
        ({"probe": CODE + "Tied", "probe_option": "fault=classes"}, "4 logits, and there are 3 classes"),
    ],
)
def test_faulty_code_or_options_name_the_cause(world, settings, cause):
    with pytest.raises(tc.UserError, match=cause):
        world.train(**settings)


@given(st.integers(1, 12), st.integers(0, 99))
def test_topk_keeps_the_most_changed_patches_of_each_later_frame(k, seed):
    tokens = torch.randn(2, 3, 9, 4, generator=torch.Generator().manual_seed(seed))
    distances = tc.token_distances(tokens)
    keep = tc.topk(tokens, distances, k=k)
    assert keep[:, 0].all() and (keep[:, 1:].sum(-1) == min(k, 9)).all()
    assert (distances.where(keep[:, 1:], torch.inf).amin(-1) >= distances.where(~keep[:, 1:], 0).amax(-1)).all()


def test_options_are_part_of_a_runs_identity(world):
    words = ["train-probe", "--probe", CODE + "Plain", "--mask", "topk", "--epochs", 1, "--device", "cpu"]
    default, spelt_out, wide, few = (
        world.json(*words, *more)
        for more in ([], ["--mask-option", "k=16"], ["--probe-option", "width=9"], ["--mask-option", " k = 2"])
    )
    assert default["run"] == spelt_out["run"] and len({run["run"] for run in (default, wide, few)}) == 3
    assert (wide["parameters"], few["settings"]["mask_option"]) == (129 * 9 + 10 * 3, {"k": 2})
    assert world.json("evaluate", wide["run"])["test"] == wide["test"]


@pytest.mark.parametrize("name", user_code.SUBCLASSES)
def test_a_bare_subclass_trains_as_its_built_in_probe_does(world, name):
    mine, built_in = (world.train(probe=probe, epochs=1) for probe in (user_code.SUBCLASSES[name], name))
    np.testing.assert_allclose(logits(mine), logits(built_in), atol=1e-4)


def test_a_subclass_with_its_own_forward_is_run_through_it(world):
    run = world.train(probe=user_code.Halved, epochs=1)
    np.testing.assert_array_equal(vectors(run.predictions(), "embedding"), logits(run))


def test_a_probe_with_a_real_embedding_can_be_calibrated(world):
    run = world.train(probe=user_code.Embedding, probe_option={"width": 11}, seed=3)
    assert vectors(run.predictions(), "embedding").shape == (30, 11)
    calibrated = tc.calibrate_run(run, tc.CalibrationSettings(epochs=1, rare_samples=2, common_samples=2))
    assert tc.evaluate_run(calibrated) == calibrated.test


def test_a_subclass_with_its_own_forward_keeps_its_rate_its_input_and_its_memory_need(world):
    run = world.train(probe=user_code.HalvedLinear, epochs=1)
    assert (run.settings["lr"], run.settings["mask"]) == (0.03, "none")
    wrapped, how = build_probe(CODE + "Halved", SHAPE), (SHAPE, torch.float32, torch.device("cpu"), None)
    assert wrapped.clip_bytes(*how) == tc.TempoProbe(SHAPE).clip_bytes(*how)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.15)])
@pytest.mark.parametrize("name", user_code.TIMED)
def test_what_a_subclass_learns_in_front_of_a_probe_has_the_textbooks_gradient(name, precision, tolerance, device):
    probe = trained_looking(CODE + user_code.TIMED[name].__name__, device=device)
    tokens, _ = batch(False, device)
    given = Batch(np.arange(4), tokens.to(DTYPES[precision]), tc.token_distances(tokens), inverse_norm(tokens))
    group = Single(Model(probe, Mask("topk", {"k": 4}, None), precision=precision))
    keep = group.keep(given, {})
    plain = getattr(textbook, f"textbook_{name.replace('-', '_')}")(probe, 3 * tokens + probe.time, keep[0])
    (expected,) = torch.autograd.grad(plain.square().sum(), probe.time)
    for _, found in group.passes(given, keep, training=True):
        group.backward(found, 2 * found)
    assert (probe.time.grad - expected).norm() < tolerance * expected.norm()
    with torch.no_grad():
        ((_, embeddings),) = group.passes(given, keep, training=False)
        assert (probe.classifier(embeddings[0]) - plain).norm() < tolerance * plain.norm()


def test_tied_weights_and_batch_norm_are_trained_stored_and_loaded(world):
    run = world.train(probe=user_code.Tied, keep_epoch="last")
    assert load_weights(run)["classifier.0.num_batches_tracked"] == 3 * 3
    assert tc.evaluate_run(run) == run.test
    with pytest.raises(tc.UserError, match="BatchNorm, and was given one clip"):
        world.train(probe=user_code.Tied, batch_size=17)


def test_a_classifier_that_works_in_place_leaves_the_saved_embedding_alone(world):
    assert vectors(world.train(probe=user_code.Rectified, epochs=1).predictions(), "embedding").min() < 0


RULES = {
    "partial": "rule = functools.partial(tc.topk, k={k})",
    "object": "@dataclasses.dataclass\nclass Top:\n    k: int\n"
    "    def __call__(self, tokens, distances):\n        return tc.topk(tokens, distances, self.k)\nrule = Top({k})",
    "options": "def rule(tokens, distances, **options):\n    return tc.topk(tokens, distances, {k})",
}


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    def write(code):
        (tmp_path / "edited.py").write_text(f"import dataclasses, functools, tmask_cache as tc\n{code}\n")
        sys.modules.pop("edited", None)

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    sys.modules.pop("edited", None)


@pytest.mark.parametrize("form", RULES)
def test_an_edit_of_a_rule_in_any_form_starts_a_new_run(world, write_module, form):
    for k in (2, 12):
        write_module(RULES[form].format(k=k))
        run = world.train(probe="tempo", mask="edited:rule", epochs=1)
        assert run.test.views["side"].masked_fraction == pytest.approx(3 * (16 - k) / 64)


def test_calibration_never_mixes_the_embeddings_of_edited_and_earlier_code(world, write_module):
    code = "class Mine(tc.LinearProbe):\n    def embed(self, clips):\n        return {} * super().embed(clips)"
    settings = tc.CalibrationSettings(epochs=1, rare_samples=2, common_samples=2)
    write_module(code.format("1"))
    run = world.train(probe="edited:Mine")
    write_module(code.format("-1"))
    with pytest.raises(tc.UserError, match="no longer gives the logits"):
        tc.calibrate_run(run, settings)
    write_module(code.format("1.0"))
    assert tc.calibrate_run(run, settings).test


def test_options_from_python_are_stored_as_json_has_them():
    settings = tc.ProbeSettings(mask_option={"k": np.int64(4), "frames": (0, 1)})
    assert settings == tc.ProbeSettings(mask_option=["k=4", "frames=[0, 1]"])
