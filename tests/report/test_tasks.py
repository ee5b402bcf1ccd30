"""Several label sets in one table, and action, object and location all right."""

import itertools

import pytest

from tests.report.made import Made, by_heading, column
from tmask_cache.report.contents import write_records
from tmask_cache.report.sections.tasks import TRIPLET, tasks_section
from tmask_cache.report.study import read_records


def with_tasks(root, change=lambda task, rows: rows, **options):
    made = Made(root, views=["front", "side"], subjects=1, kind="driveact", default_task="midlevel", **options)
    made.store([row | {"task": task} for task in ("midlevel", *TRIPLET) for row in change(task, made.rows)])
    return made


def run(made, task, right=lambda clip: True, **settings):
    made.task = task
    return made.run(right, validation="scored", **settings)


def table(made):
    (found,) = tasks_section(read_records(made.workspace).experiments)
    return by_heading(found)


def top1(row):
    return [row[f"{part}: Top-1"] for part in ("Validation", "Test, trained view", "Test, cross-view")]


def test_all_three_right_is_joined_clip_by_clip_and_averaged_over_splits(tmp_path):
    made = with_tasks(tmp_path, lambda task, rows: rows[::-1] if task == TRIPLET[1] else rows, splits=2)
    # Each task misses one class of four: another one each on test clips of the first split, else the same one.
    for (task, missed), split in itertools.product(zip(TRIPLET, "abc", strict=True), range(2)):
        missed = "a" if split else missed
        run(made, task, lambda clip, one=missed: clip["label"] != (one if clip["part"] == "test" else "d"), split=split)
    rows = table(made)
    assert column(rows, "Labels") == ["Action", "Object", "Location", "All three right"]
    assert [top1(row) for row in rows] == [[75, 75, 75]] * 3 + [[75, 50, 50]]
    assert rows[-1]["Test, trained view: Balanced"] is None


def test_a_span_that_is_listed_twice_is_joined_by_occurrence(tmp_path):
    def one_span_for_two(task, rows):
        return [row | {"start_frame": 0, "end_frame": 10} if row["label"] in "ab" else row for row in rows]

    made = with_tasks(tmp_path, one_span_for_two)
    for task, missed in zip(TRIPLET, ("b", "b", "d"), strict=True):
        run(made, task, lambda clip, missed=missed: clip["label"] != missed)
    assert top1(table(made)[-1]) == [50, 50, 50]


def test_only_runs_of_one_split_seed_and_method_are_joined(tmp_path):
    made = with_tasks(tmp_path, splits=2)
    for task in TRIPLET:
        run(made, task)
    for other in ({"seed": 1}, {"split": 1}, {"probe": "attn"}):
        run(made, TRIPLET[0], lambda clip: False, **other)
    joined = table(made)[-1]
    assert (joined["On split"], joined["Runs"], top1(joined)) == ("0", 1, [100] * 3)


def test_tasks_that_were_scored_on_other_clips_are_not_joined(tmp_path):
    made = with_tasks(tmp_path)
    for task in TRIPLET:
        run(made, task, keep=lambda clip, task=task: (task, clip["view"], clip["label"]) != (TRIPLET[2], "side", "a"))
    assert top1(table(made)[-1]) == [100, 100, None]


@pytest.mark.parametrize(("tasks", "written"), [(["midlevel"], False), (["midlevel", TRIPLET[0]], True)])
def test_the_table_needs_a_method_on_two_tasks(tmp_path, tasks, written):
    made = with_tasks(tmp_path)
    for task in tasks:
        run(made, task, probe="linear")
    files = write_records(read_records(made.workspace), tmp_path / "out")
    assert (tmp_path / "out/tables/all-1-tasks.csv" in files) == written
    assert "All three" not in files[0].read_text(encoding="utf-8")
