"""`results` and `list runs`."""

import pandas as pd
import pytest

import tmask_cache as tc
from tests.report.made import Made

CPU = tc.Compute(device="cpu")


def test_runs_of_every_kind_are_one_flat_table_without_the_outdated(world, caplog):
    linear, masked = world.train(probe="linear", shots=2), world.train(probe="attn", mask="topk", mask_option={"k": 3})
    calibrated = tc.calibrate_run(linear, tc.CalibrationSettings(epochs=1, rare_samples=2, common_samples=2), None, CPU)
    exported = tc.export_predictions(linear, world.root / "other.parquet")
    runs = {run.name: run for run in (linear, masked, calibrated, tc.score_predictions(exported.file, world.workspace))}

    rows = tc.results(workspace=world.workspace)
    assert {type(value) for row in rows for value in row.values()} <= {str, int, float, bool, type(None)}
    assert all(list(row) == list(rows[0]) for row in rows)
    table = pd.DataFrame(rows).set_index(["run", "view"])
    assert set(table.index) == {(name, view) for name in runs for view in ("front", "side")} and len(table) == 8
    for (name, view), row in table.iterrows():
        scores = runs[name].test.views[view]
        assert (row.balanced, row.top1, row.top5, row.clips) == (scores.balanced, scores.top1, scores.top5, 12)
        assert (row.kind, row.train_view, row.role == "trained") == (runs[name].kind, "front", view == "front")
    assert (table["mask_option.k"][masked.name, "side"], table.shots[linear.name, "side"]) == (3, 2)

    world.edit_manifest(lambda text: text.replace("side/s4.mp4,left", "side/s4.mp4,right"))
    tc.evaluate_run(masked, compute=CPU)
    assert {row["run"] for row in tc.results(world.workspace)} == {masked.name}
    assert "Left out 3 of 4 runs" in caplog.text and f"{linear.name} (outdated)" in caplog.text


def test_a_superseded_run_is_not_chosen_and_so_is_in_no_mean(tmp_path):
    made = Made(tmp_path)
    made.run(record={"code": "before an edit"})
    latest = made.run()
    made.run(test_view=["side"], views=["side"])
    rows = tc.results(tmp_path)
    assert len(rows) == 7 and {row["run"] for row in rows if row["chosen"]} == {latest.name}


def test_list_runs_shows_what_differs_and_sorts(world):
    assert "holds no runs" in world.cli("list", "runs").stdout
    swept = tc.run_sweep({"base": {"probe": "linear"}, "grid": {"epochs": [10, 1, 2]}}, world.workspace, CPU)
    (world.workspace / "runs/begun").mkdir()
    *listed, unfinished = world.json("list", "runs")["runs"]
    scores = [run["test"]["cross_view"]["balanced"] for run in listed]
    assert scores == sorted((run.test.cross_view.balanced for run in swept.runs), reverse=True)
    assert unfinished["status"] == "unfinished"
    ordered = [run.differing for run in tc.list_runs(world.workspace, sort="settings")]
    assert ordered == [*({"probe": "linear", "epochs": count} for count in ("1", "2", "10")), {}]
    header, _, first = world.cli("list", "runs").stdout.splitlines()[:3]
    assert header.split()[:5] == ["run", "status", "probe", "epochs", "validation"]
    assert first.split()[-1] == f"{scores[0]:.2f}"
    assert [item["kind"] for item in world.json("list", "caches")["stored"]] == ["cache"]


def test_list_runs_keeps_names_whole_on_a_narrow_screen(world, monkeypatch):
    runs = [world.train(probe="linear", epochs=1, seed=seed, shots=2) for seed in (0, 1)]
    runs.append(world.train(probe="self-attn", epochs=2, train_queries=4))
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("COLUMNS", "80")
    words = world.cli("list", "runs").stdout.split()
    assert {*(run.name for run in runs), "seed=1", "train_queries=4", "shots=-"} <= set(words) and words.count(
        "epochs=1"
    ) == 1


@pytest.mark.parametrize("words", [["run"], ["--sort", "settings"], ["runs", "--sort", "size"]])
def test_list_refuses_what_it_does_not_know(world, words):
    result = world.cli("list", *words)
    assert result.exit_code == 1 and " one of" in result.stderr
