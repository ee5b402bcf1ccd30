"""The tables on calibrated runs, whose mistakes are known."""

import itertools
import shutil

import numpy as np
import pytest

from tests.report.made import Made, column
from tmask_cache.report.sections.accuracy import accuracy_section
from tmask_cache.report.sections.embeddings import silhouette
from tmask_cache.report.sections.transdarc import calibration_maps, transdarc_section


def knows(val="abcd", front="abcd", side="abcd", top="abcd"):
    """Right on these classes of the validation clips, and of each view's test clips."""
    known = {"val": val, "front": front, "side": side, "top": top}
    return lambda clip: clip["label"] in known["val" if clip["part"] == "val" else clip["view"]]


def figures(rows, first=2):
    return [list(row.values())[first:] for row in rows]


@pytest.fixture
def made(tmp_path):
    return Made(tmp_path, splits=3)


def test_validation_and_test_are_averaged_over_splits_before_and_after(made):
    for split, val in enumerate(("a", "ab", "abc")):
        base = made.run(knows(val, "ab", "a", ""), split=split, validation="scored")
        made.calibrate(base, knows(val + "d", "abc", "abc", "a"))
    rows = made.table(transdarc_section, "transdarc")
    assert column(rows, "Calibration") == ["before", "after", "change"]
    assert figures(rows) == [[50, 50, 50, 50, 12.5, 12.5], [75, 75, 75, 75, 50, 50], [25, 25, 25, 25, 37.5, 37.5]]
    trained, cross = made.table(transdarc_section, "transdarc-differences")
    assert (trained["Subjects"], trained["Top-1: Difference"]) == (9, 25)
    assert (cross["Top-1: Difference"], cross["Top-1: Verdict"]) == (37.5, "TransDARC better")


def test_before_is_the_run_that_was_calibrated_and_not_a_better_one(made):
    made.run(lr=0.1, validation=99)
    made.calibrate(made.run(knows(front="a"), lr=0.2, validation=10))
    assert column(made.table(transdarc_section, "transdarc"), "Test, trained view: Top-1") == [25, 100, 75]


def test_a_superseded_base_is_still_what_came_before(made):
    made.calibrate(made.run(knows(front="a")))
    made.run(test_view=made.views)
    assert column(made.table(transdarc_section, "transdarc"), "Test, trained view: Top-1") == [25, 100, 75]


def test_without_its_base_run_a_calibration_shows_only_after(made):
    base = made.run()
    made.calibrate(base, knows(front="a"))
    shutil.rmtree(base.folder)
    (row,) = made.table(transdarc_section, "transdarc")
    assert (row["Calibration"], row["Test, trained view: Top-1"]) == ("after", 25)
    assert figures(made.table(transdarc_section, "transdarc-sensors"))[0] == [None, 25, None] * 2
    assert "no figures from before calibration" in made.text(transdarc_section)


def test_each_combination_of_components_has_its_row_and_only_the_whole_is_a_headline(made):
    base, on = (
        made.run(knows(front="ab")),
        {"rare_samples": 1000, "common_samples": 1000, "augment": 1, "mine_every": 30},
    )
    for switches in itertools.product((0, 1), repeat=4):
        # Each component wins one class. Validation prefers fewer of them, which must not make a choice.
        right = knows(front="".join(itertools.compress("abcd", switches)))
        settings = {name: value * switch for (name, value), switch in zip(on.items(), switches, strict=True)}
        made.calibrate(base, right, validation=90 - sum(switches), **settings)
    probe, *rows = made.table(transdarc_section, "transdarc-components")
    assert probe["Test, trained view: Top-1"] == 50
    switches = [tuple(row[:4]) for row in figures(rows)]
    assert (len(set(switches)), switches[0], switches[-1]) == (16, ("off",) * 4, ("1,000", "1,000", "1", "30"))
    assert column(rows, "Test, trained view: Top-1") == [100 - 25 * row.count("off") for row in switches]
    assert [row["Component: Rare-to-common"] for row in rows[1:5]] == ["1,000", "off", "off", "off"]
    assert column(made.table(accuracy_section, "accuracy"), "Method") == ["STEP", "STEP + TransDARC"]


def test_heads_are_compared_only_where_all_else_is_equal(made):
    base = made.run()
    made.calibrate(base, knows(front="abc"))
    made.calibrate(base, knows(front=""), head="plain", eta=5)
    assert "with both heads" in made.text(transdarc_section)
    made.calibrate(base, knows(front="a"), head="plain")
    rows = made.table(transdarc_section, "transdarc-heads")
    assert [(row["Head"], row["Test, trained view: Top-1"]) for row in rows] == [
        ("plain layer", 25),
        ("attention", 75),
        ("change", 50),
    ]
    names = column(made.table(accuracy_section, "accuracy"), "Method")
    assert names == ["STEP", "STEP + TransDARC", "STEP + TransDARC (eta 5, head plain)"]


def test_common_and_rare_classes_and_each_sensor_before_and_after(made):
    made.calibrate(made.run(knows("cd", "acd", "c", "")), knows("acd", "abd", "acd", "b"))
    assert figures(made.table(transdarc_section, "transdarc-common-rare")) == [
        [100, 0, 100, 50, 25, 0],
        [100, 50, 50, 100, 50, 50],
        [0, 50, -50, 50, 25, 50],
    ]
    assert [row[:4] for row in figures(made.table(transdarc_section, "transdarc-sensors"), 1)] == [
        ["front", 75, 75, 0],
        ["side", 25, 75, 50],
        ["top", 0, 25, 25],
    ]
    assert figures(made.table(transdarc_section, "transdarc-samples"), 3) == [[2, 3, 1, 40, 40]]


def test_both_maps_put_a_class_in_the_same_place(made):
    before, after = calibration_maps(made.calibrate(made.run()))
    assert (len(before.points), len(after.points)) == (40, 80)
    points, labels = np.concatenate([before.points, after.points]), np.concatenate([before.series, after.series])
    assert silhouette(points, labels) > 0.7


def test_a_report_without_calibrations_has_no_such_section(made):
    made.run()
    assert made.blocks(transdarc_section) == []
