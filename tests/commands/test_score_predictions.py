import csv

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import balanced_accuracy_score

import tmask_cache as tc
from tests.report.made import Made, column
from tmask_cache.report.sections.accuracy import accuracy_section


@pytest.fixture
def made(tmp_path):
    return Made(tmp_path / "workspace", classes=["007", "b,c", "d"], views=["nir_front_top", "side"])


def rows_of(made):
    """Shuffled, and with the classes in reverse."""
    random = np.random.default_rng(0)
    clips = [
        {name: row[name] for name in ("video", "start_frame", "end_frame", "label")}
        for row in made.rows
        if row["part"] == "test"
    ]
    return [
        clip | {f"logit_{name}": random.normal() for name in made.classes[::-1]} for clip in random.permutation(clips)
    ]


def score(made, rows, **options):
    path = made.workspace.root.parent / "their model.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return tc.score_predictions(path, made.workspace, **options)


def test_a_csv_in_any_order_is_scored_as_scikit_learn_does_and_joins_the_tables(made):
    rows = rows_of(made)
    run = score(made, rows)
    side = [row for row in rows if row["video"].startswith("side")]
    predicted = [max(made.classes, key=lambda name: row[f"logit_{name}"]) for row in side]
    expected = pytest.approx(100 * balanced_accuracy_score(column(side, "label"), predicted))
    assert run.test.cross_view.balanced == expected
    made.run()
    table = made.table(accuracy_section, "accuracy")
    assert [(row["Method"], row["Cross-view: Balanced"]) for row in table] == [("STEP", 100), ("their model", expected)]


@pytest.mark.parametrize("delimiter", ";\t")
def test_a_file_from_a_spreadsheet_scores_like_a_clean_one(made, tmp_path, delimiter):
    rows, path = rows_of(made), tmp_path / "saved.csv"
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        cells = [[str(v).replace(".", ",") if isinstance(v, float) else v for v in row.values()] for row in rows]
        csv.writer(file, delimiter=delimiter).writerows([["Results"], [], [f" {h.upper()}" for h in rows[0]], *cells])
    assert tc.score_predictions(path, made.workspace).test == score(made, rows).test


def test_a_second_file_under_one_name_supersedes_the_first(made):
    first = score(made, rows_of(made))
    score(made, [row | {f"logit_{row['label']}": 99} for row in rows_of(made)])
    assert column(made.table(accuracy_section, "accuracy"), "Cross-view: Top-1") == [100]
    assert first.folder.exists()


def test_missing_clips_are_refused_unless_excluded_and_then_counted(made):
    rows = rows_of(made)[1:]
    with pytest.raises(tc.UserError, match=r"1 of 9 test clips .* --exclude-missing"):
        score(made, rows)
    views = score(made, rows, exclude_missing=True).test.views.values()
    assert sorted((view.clips, view.left_out.missing) for view in views) == [(8, 1), (9, 0)]


def test_an_absent_view_is_named_and_refused_only_when_asked_for(made):
    rows = [row for row in rows_of(made) if not row["video"].startswith("side")]
    results = score(made, rows).test
    assert (results.skipped_views, results.cross_view) == (["side"], None)
    with pytest.raises(tc.UserError, match="9 of 9 test clips of side"):
        score(made, rows, views=["side", "nir_front_top"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: [rows[0] | {"logit_d": "nan"}, *rows[1:]], "row 2, column 'logit_d': found 'nan'"),
        (lambda rows: [rows[0] | {"logit_d": ""}, *rows[1:]], "empty"),
        (lambda rows: [rows[0] | {"logit_d": "high"}, *rows[1:]], "expected a number"),
        (lambda rows: [rows[0] | {"start_frame": 0.5}, *rows[1:]], "expected a whole number"),
        (lambda rows: [rows[0] | {"label": "other"}, *rows[1:]], "has the label 'other'"),
        (lambda rows: [*rows, rows[0]], "2 rows"),
        (lambda rows: [row | {"logit_e": 0} for row in rows], "logits for e"),
        (lambda rows: [{k: v for k, v in row.items() if k != "logit_d"} for row in rows], "no logits for d"),
        (lambda rows: [{k: v for k, v in row.items() if "frame" not in k} for row in rows], "no start_frame"),
        (lambda rows: [{k: v for k, v in row.items() if k != "video"} for row in rows], "names the columns video"),
        (lambda rows: [row | {"logit_D": 0} for row in rows], "several columns of logits for d"),
        (lambda rows: [row | {"video": "/" + row["video"]} for row in rows], "No row"),
    ],
)
def test_a_faulty_file_is_refused_and_leaves_no_run(made, change, message):
    with pytest.raises(tc.UserError, match=message):
        score(made, change(rows_of(made)))
    assert not made.workspace.runs.exists()


def test_a_list_of_the_wrong_length_is_refused(made, tmp_path):
    pq.write_table(pa.table({"video": ["a"], "logits": [[1.0, 2.0]]}), tmp_path / "p.parquet")
    with pytest.raises(tc.UserError, match="Expected 3"):
        tc.score_predictions(tmp_path / "p.parquet", made.workspace)


def test_our_own_predictions_score_as_their_run_did(world, tmp_path):
    run = world.train(probe="linear")
    exported = tc.export_predictions(run.folder, tmp_path / "out.parquet", world.workspace).file
    for file in (run.folder / "predictions.parquet", exported):
        scored = world.json("evaluate", "Mine", "--predictions", file)["test"]
        assert scored["cross_view"] == run.test.cross_view.model_dump()
        assert scored["trained_view"] == run.test.trained_view.model_dump()
