import shutil
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest

import tmask_cache as tc
from tmask_cache.adapt import cutting
from tmask_cache.runs.predictions import vectors
from tmask_cache.runs.scores import part_of

CPU = tc.Compute(device="cpu")


def windows_of(run):
    return pq.read_table(run.folder / "pairs.parquet").to_pylist()


def typed(world, text):
    (world.data / "typed.csv").write_text(text)
    return world.data / "typed.csv"


def test_a_turned_camera_is_learned_without_labels_and_the_run_is_an_ordinary_one(world, base, pairs, tmp_path):
    table = pairs("s0", "s1", "s2", "s3")
    shown = world.json("adapt", base, "--pairs", table)
    run, before = tc.load_run(shown["run"]), tc.evaluate_run(base, compute=CPU)
    assert before.views["turned"].top1 < 60 and shown["test"]["views"]["turned"]["top1"] > 80
    assert run.test.trained_view.top1 > 80
    assert (run.kind, run.identity.train_view, run.identity.adapted_view) == ("adapted", ("front",), ("turned",))

    assert tc.evaluate_run(run, compute=CPU) == run.test
    assert world.cli("verify").exit_code == 0
    assert run.name in world.cli("list", "--json").stdout
    assert world.cli("export", "predictions", run.name, "--out", tmp_path / "out.parquet").exit_code == 0
    file = tc.export_model(run, tmp_path / "model.safetensors").file
    by_run, by_file = (tc.predict_video(one, world.data / "turned/s4.mp4", device="cpu") for one in (run, file))
    np.testing.assert_allclose(by_file.logits, by_run.logits, atol=1e-4)
    assert by_run.segments and run.identity.adapted_pairs.encode() not in file.read_bytes()

    # The order of the rows, the events' names and a column of labels change nothing.
    header, *rows = table.read_text().replace("pair-", "moment ").splitlines()
    table.write_text("\n".join([f"{header},label", *(f"{row},blink" for row in reversed(rows))]))
    trained = (run.folder / "weights.safetensors").stat().st_mtime_ns
    assert tc.adapt_run(base, table, compute=CPU).folder == run.folder
    assert (run.folder / "weights.safetensors").stat().st_mtime_ns == trained
    with pytest.raises(tc.UserError, match="is adapted"):
        tc.adapt_run(run, table, compute=CPU)


def test_both_sides_get_the_label_that_the_run_gives_its_own(world, base, pairs, caplog):
    with caplog.at_level("INFO"):
        run = tc.adapt_run(base, pairs("s3"), compute=CPU)
    found = tc.load_run(base)
    val = part_of(found.predictions(), "val")
    expected = dict(zip(val["start_frame"].to_pylist(), vectors(val, "logits").argmax(1), strict=True))
    assert len(windows_of(run)) == 12
    assert all(row["label"] == found.classes[expected[row["start_frame"]]] for row in windows_of(run))
    assert run.best_epoch == 15 and "validation score is not of unseen footage" in caplog.text


def test_a_long_recording_is_cut_at_its_activities_and_an_offset_moves_the_other_side(world, base):
    table = typed(world, "File;Camera;Event;Offset (s)\nfront/s0.mp4;Front;day;\nturned/late.mp4;turned;day;0,5\n")
    windows = windows_of(tc.adapt_run(base, table, compute=CPU))
    front, turned = ([row for row in windows if row["view"] == view] for view in ("front", "turned"))
    assert len(front) > 3 and (front[0]["start_frame"], front[-1]["end_frame"]) == (0, 148)
    assert [(row["start_frame"] + 15, row["end_frame"] + 15, row["label"]) for row in front] == [
        (row["start_frame"], row["end_frame"], row["label"]) for row in turned
    ]
    truth = np.repeat(["left", "right", "blink"] * 2, [30, 30, 30, 24, 24, 10])
    given = np.repeat([row["label"] for row in front], [row["end_frame"] - row["start_frame"] for row in front])
    assert (given == truth).mean() > 0.7


def test_long_events_within_a_video_keep_their_spans_and_open_it_once(world, base, monkeypatch):
    opened = Mock(wraps=cutting.open_source)
    monkeypatch.setattr(cutting, "open_source", opened)
    rows = [f"{view}/s0.mp4,{view},{span}\n" for span in ("a,0,60", "b,70,148") for view in ("front", "turned")]
    table = typed(world, "video,view,event,start_frame,end_frame\n" + "".join(rows))
    windows = [row for row in windows_of(tc.adapt_run(base, table, compute=CPU)) if row["view"] == "turned"]
    shown = [frame for row in windows for frame in range(row["start_frame"], row["end_frame"])]
    assert shown == [*range(60), *range(70, 148)] and opened.call_count == 1


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("front/s4.mp4,front,e,,0,30\nturned/s0.mp4,turned,e,,0,30", "row 2 shares frames with a test clip"),
        ("front/s0.mp4,front,e,,0,30\nturned/../turned/s4.mp4,turned,e,,0,30", "row 3 shares frames with a test clip"),
        ("front/s0.mp4,front,e,,0,30\ncopy.mp4,turned,e,,0,30", "row 3 shares frames with a test clip of turned/s5"),
        ("front/s0.mp4,front,e,S4,0,30\nturned/s0.mp4,turned,e,S4,0,30", "shows S4, who is in the test part"),
        ("front/s0.mp4,front,s4-1,,0,30\nturned/s0.mp4,turned,s4-1,,0,30", "names a moment of the test part"),
        ("front/s0.mp4,turned,e,,0,30\nturned/s0.mp4,front,e,,0,30", "the manifest has front/s0.mp4 as front"),
        ("front/s0.mp4,front,e,,0,30\nturned/s0.mp4,turned,f,,0,30", "No event in .* has both"),
        ("front/s0.mp4,front,e,,0,30\nturned/s0.mp4,turned,e,,140,170", "row 3: .* holds 148 frames"),
        ("front/s0.mp4,front,e,,0,30\nclips.csv,turned,e,,0,30", "1 videos cannot be read"),
    ],
)
def test_bad_pairs_are_refused_before_any_work(world, base, rows, message):
    shutil.copy(world.data / "turned/s5.mp4", world.data / "copy.mp4")
    held = sorted(world.workspace.glob("[cr]*/**/*"))
    with pytest.raises(tc.UserError, match=message):
        tc.adapt_run(base, typed(world, f"video,view,event,subject,start_frame,end_frame\n{rows}"), compute=CPU)
    assert sorted(world.workspace.glob("[cr]*/**/*")) == held


def test_a_tested_person_is_known_by_the_video_even_between_its_clips(world, base):
    world.edit_manifest(lambda text: "".join(line for line in text.splitlines(True) if "s4-0" not in line))
    table = typed(world, "video,view,event,end_seconds\nfront/s4.mp4,front,e,1\nturned/s0.mp4,turned,e,1")
    with pytest.raises(tc.UserError, match="shows s4, who is in the test part"):
        tc.adapt_run(base, table, compute=CPU)


def test_footage_that_is_later_imported_as_test_clips_is_never_scored(world, base, pairs):
    run = tc.adapt_run(base, pairs("s0"), compute=CPU)
    world.edit_manifest(lambda text: text + "turned/s0.mp4,left,turned,s9,test,0,30,later\n")
    with pytest.raises(tc.UserError, match=r"footage in .*turned/s0.mp4 now shares frames with a test clip"):
        tc.evaluate_run(run, compute=CPU)
    assert tc.load_run(run).test == run.test
