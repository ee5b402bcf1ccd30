import csv

import pytest

import tmask_cache as tc


def test_the_report_finds_a_base_that_kept_its_best_epoch(world, pairs):
    base = world.train(probe="tempo", epochs=2, keep_epoch="best")
    run = tc.adapt_run(base, pairs("s0"), compute=tc.Compute(device="cpu"))
    tc.evaluate_untrimmed(run, compute=tc.Compute(device="cpu"), views=["front"])
    report = tc.build_report(world.workspace, runs=run.name)
    assert (report.page.parent / "tables/adapted-untrimmed.csv").exists()
    with (report.page.parent / "tables/adapted.csv").open() as file:
        (row,) = (row for row in csv.DictReader(file) if row["Views"] == "Trained on: front")
    expected = base.test.trained_view.balanced, run.test.trained_view.balanced
    assert (float(row["Before"]), float(row["After"])) == pytest.approx(expected)
    shown = world.cli("evaluate", run.name, "--device", "cpu").stdout
    assert "turned (adapted)" in shown and "not the paper's protocol" in shown
