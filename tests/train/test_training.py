import csv
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import balanced_accuracy_score

import tmask_cache as tc
from tests.processes import Job
from tmask_cache.bench import textbook
from tmask_cache.probes.step import StepProbe
from tmask_cache.runs.metrics import score
from tmask_cache.runs.predictions import vectors
from tmask_cache.system.memory import Budget
from tmask_cache.train.loading import load_probe
from tmask_cache.train.optimiser import AdamW, fresh_state, schedule

TEXTBOOK = {
    "attn": textbook.textbook_attn,
    "self-attn": textbook.textbook_self_attn,
    "step": textbook.textbook_step,
    "tempo": textbook.textbook_tempo,
    "flow": textbook.textbook_flow,
}


def outcome(run):
    """Everything that training produced. The run is then removed, so that it can be made again."""
    found = load_file(run.folder / "weights.safetensors"), vectors(run.predictions(), "logits")
    found = {name: weights.clone() for name, weights in found[0].items()} | {"logits": torch.tensor(found[1])}
    shutil.rmtree(run.folder)
    return found


def only_run(world):
    (folder,) = world.workspace.glob("runs/*")
    return tc.load_run(folder)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize("probe", TEXTBOOK)
def test_saved_logits_are_the_textbook_probes_mean_over_three_windows(world, probe, device):
    run = world.train(tc.Compute(device=device), probe=probe, delta=0.0)
    cache, head = tc.open_cache(world.cache), load_probe(run, torch.device("cpu"))
    rows = run.predictions().to_pylist()
    assert len(rows) == 30
    for row in rows:
        start, end = row["start_frame"], row["end_frame"]
        grid = [frame for frame in range(start, end) if frame % 4 == 0]
        room = len(grid) - 4
        windows = [grid[at : at + 4] for at in (0, room // 2, room)] if room >= 0 else [list(range(start, end, 3))]
        tokens = torch.from_numpy(np.stack([cache.tokens(row["video"], frames) for frames in windows]))
        keep = textbook.textbook_mask(tokens, run.tau)
        np.testing.assert_allclose(row["logits"], TEXTBOOK[probe](head.probe, tokens, keep).mean(0).detach(), atol=2e-4)
        assert (row["masked_share"], row["short"]) == (
            pytest.approx(1 - keep.float().mean().item(), abs=1e-6),
            room < 0,
        )
    side = [row for row in rows if row["view"] == "side"]
    guesses = [run.classes[np.argmax(row["logits"])] for row in side]
    assert run.test.cross_view.balanced == pytest.approx(
        100 * balanced_accuracy_score([r["label"] for r in side], guesses)
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("settings", [{"probe": "linear"}, {"probe": "attn", "mask": "random"}, {"train_queries": 8}])
def test_a_seed_fixes_the_result_and_never_tau(world, settings, precision):
    first = world.train(precision=precision, **settings)
    other = world.train(precision=precision, seed=1, **settings)
    assert other.tau == first.tau
    expected = outcome(first)
    assert_identical(outcome(world.train(precision=precision, **settings)), expected)
    assert not torch.equal(outcome(other)["logits"], expected["logits"])


@pytest.mark.parametrize("probe", ["linear", "attn", "step"])
def test_streamed_tokens_give_what_tokens_in_memory_give(world, probe, monkeypatch):
    expected = outcome(world.train(probe=probe))
    reserve = Budget.reserve
    monkeypatch.setattr(Budget, "reserve", lambda self, size: reserve(self, self.host))
    assert_identical(outcome(world.train(probe=probe)), expected)


def test_with_almost_no_memory_training_goes_clip_by_clip_to_the_same_result(world):
    expected = outcome(world.train())
    result = world.cli("train-probe", "--epochs", 3, "--batch-size", 8, "--precision", "float32", "--memory-gb", 0.01)
    assert "streamed from disk" in result.stderr
    torch.testing.assert_close(outcome(only_run(world))["logits"], expected["logits"], atol=2e-3, rtol=0)


def test_passes_shrink_when_the_device_runs_out_of_memory(world, monkeypatch):
    expected = outcome(world.train())

    embed = StepProbe.embed

    def tight(self, clips):
        if self.training and len(clips) > 2:
            raise torch.OutOfMemoryError
        return embed(self, clips)

    monkeypatch.setattr(StepProbe, "embed", tight)
    torch.testing.assert_close(outcome(world.train())["logits"], expected["logits"], atol=2e-3, rtol=0)


@pytest.mark.parametrize("after_writes", [3, 8, 13, 14, 17, 19])
def test_training_resumes_after_a_kill_to_the_same_result(world, after_writes):
    settings = {"epochs": 6, "mask": "random", "train_queries": 16}
    clean = Job(world.train, **settings).result()
    curve, expected = (clean.folder / "curve.csv").read_text(), outcome(clean)
    assert Job(world.train, "kill", after_writes=after_writes, **settings).result() is None
    assert after_writes > 14 or (clean.folder / "checkpoint.safetensors").exists()
    resumed = Job(world.train, **settings).result()
    files = {file.name for file in resumed.folder.iterdir()} - {".lock"}
    assert files == {"run.json", "weights.safetensors", "curve.csv", "predictions.parquet", "masks.safetensors"}
    assert (resumed.folder / "curve.csv").read_text() == curve
    assert_identical(outcome(resumed), expected)


@pytest.mark.parametrize(("probe", "lr"), [("step", 1e12), ("step", 30), ("attn", 1e30)])
def test_a_diverged_probe_is_reported_and_never_scored(world, probe, lr):
    with pytest.raises(tc.UserError, match="diverged"):
        world.train(probe=probe, lr=lr)
    run = only_run(world)
    assert (run.status, run.test, run.validation) == ("diverged", None, None)
    with pytest.raises(tc.UserError, match="diverged"):
        tc.evaluate_run(run.folder)


def test_the_epoch_is_chosen_on_enough_validation_clips_and_else_is_the_last(world, monkeypatch):
    run = world.train(epochs=12, lr=0.02, keep_epoch="best")
    with (run.folder / "curve.csv").open() as file:
        best = max(
            csv.DictReader(file), key=lambda row: (round(float(row["val_balanced"]), 6), -float(row["val_loss"]))
        )
    assert run.best_epoch == int(best["epoch"])
    few = world.train(epochs=12, lr=0.02)
    assert (few.best_epoch, few.settings["keep_epoch"], few.folder != run.folder) == (12, "last", True)
    monkeypatch.setattr("tmask_cache.runs.choice.FEW_VALIDATION_CLIPS", 6)
    assert world.train(epochs=12, lr=0.02).folder == run.folder
    world.edit_manifest(lambda text: text.replace(",val,", ",train,"))
    world.extract()
    run = world.train(epochs=4)
    assert (run.best_epoch, run.validation) == (4, None)


def test_test_clips_have_no_influence_on_training(world):
    run = world.train()
    expected = outcome(run)
    shutil.rmtree(world.workspace / "thresholds")
    world.edit_manifest(lambda text: "".join(row for row in text.splitlines(True) if ",test," not in row))
    blind = world.train()
    assert (blind.tau, blind.test) == (run.tau, None)
    assert_identical(outcome(blind) | {"logits": 0}, expected | {"logits": 0})


def test_a_run_whose_test_clips_are_gone_no_longer_needs_their_masks(world):
    run = world.train(probe="tempo", epochs=1)
    (run.folder / "masks.safetensors").unlink()
    world.edit_manifest(lambda text: "".join(row for row in text.splitlines(True) if ",test," not in row))
    again = world.train(probe="tempo", epochs=1)
    assert (again.folder, again.test, again.validation, again.damage()) == (run.folder, None, run.validation, [])


def test_a_nan_is_never_a_hit():
    assert score(np.array([[np.nan, 0], [np.nan, np.nan], [1, np.nan], [1, 0]]), np.zeros(4, int)).top1 == 25


def test_balance_shifts_the_logits_against_the_common_class(world):
    world.edit_manifest(
        lambda text: text.replace("mp4,blink,front,s0", "mp4,left,front,s0").replace(
            "mp4,blink,front,s1", "mp4,left,front,s1"
        )
    )
    plain, balanced = (
        vectors(world.train(probe="linear", lr=0.002, epochs=20, balance=b).predictions(), "logits")
        for b in (False, True)
    )
    assert (balanced[:, 0] - balanced[:, 1]).mean() > (plain[:, 0] - plain[:, 1]).mean() + 0.3


@pytest.mark.parametrize(("rates", "decays"), [([0.01, 0.01], [0.1, 0.1]), ([0.01, 0.03, 0.03], [0.1, 0.1, 0.5])])
def test_each_model_of_a_stack_is_updated_as_by_pytorchs_adamw(rates, decays):
    layers = [torch.nn.Linear(5, 3) for _ in rates]
    stack = {name: torch.stack([getattr(layer, name) for layer in layers]).detach() for name in ("weight", "bias")}
    ours = AdamW(stack, fresh_state(stack, AdamW.STATE), {"weight"}, [2 * rate for rate in rates], decays)
    plain = torch.optim.AdamW(
        {"params": getattr(layer, name), "lr": rate, "weight_decay": decay * (name == "weight")}
        for layer, rate, decay in zip(layers, rates, decays, strict=True)
        for name in stack
    )
    for x in torch.randn(20, 4, 5):
        sum(layer(x).square().sum() for layer in layers).backward()
        for name, weights in stack.items():
            weights.grad = torch.stack([getattr(layer, name).grad for layer in layers])
        ours.step(0.5)
        plain.step()
        plain.zero_grad()
    for name, weights in stack.items():
        torch.testing.assert_close(weights, torch.stack([getattr(layer, name) for layer in layers]).detach())


def test_the_schedule_warms_up_then_decays_and_never_stalls():
    shares = np.array([schedule(update, 100) for update in range(100)])
    assert (shares.argmax(), shares.max(), shares[0]) == (9, 1, 0.1)
    assert (np.diff(shares[9:]) < 0).all()
    assert 0 < shares[-1] < 0.001


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["device", "ram", "disk"])
@pytest.mark.parametrize("probe", ["linear", *TEXTBOOK])
def test_a_gpu_trains_what_a_cpu_does(world, probe, place, monkeypatch):
    expected = outcome(world.train(probe=probe, mask="random"))["logits"]
    if place != "device":
        monkeypatch.setattr(Budget, "measure", lambda device, memory_gb: Budget(device, 2**30 * (place == "ram")))
    found = outcome(world.train(tc.Compute(device="cuda"), probe=probe, mask="random"))["logits"]
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
