"""`import --background`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tmask_cache as tc
from tests.manifest.datasets import imported, imported_file, rows, said, stored, write

FRAMES = ("video", "start_frame", "end_frame")


def gaps(manifest, *columns):
    return [row[1:] for row in rows(manifest.table, "label", *(columns or FRAMES)) if row[0] == "rest"]


def table(*spans, header="video,label,start_frame,end_frame,part"):
    return "\n".join([header, *spans])


def test_a_worked_example(tmp_path):
    spans = ["500,530", "531,561", "540,550", "555,585", "605,635", "1235,1265"]
    manifest = imported(tmp_path, table(*(f"a,x,{span},train" for span in spans)), background=" rest")
    # One clip's length ahead of the first; not the single frame; the short gap whole; four of the long one's twenty.
    expected = [(470, 500), (585, 605), (695, 725), (845, 875), (995, 1025), (1145, 1175)]
    assert gaps(manifest, *FRAMES[1:]) == expected and manifest.background == "rest"
    assert "1 gaps shorter than half" in said(manifest)
    # With no class of more than three clips, each gap gives one.
    text = table(*(f"a,{label},{span},train" for label, span in zip("xyxyxy", spans, strict=True)))
    assert gaps(imported(tmp_path, text, background="rest"), *FRAMES[1:]) == [*expected[:2], (920, 950)]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 400), st.integers(1, 40)), min_size=1), st.booleans())
def test_background_touches_no_clip_and_leaves_the_drawn_parts(tmp_path_factory, spans, in_seconds):
    spans = [*spans, *((video, 500, 510) for video in range(5)), *((video, 600, 610) for video in range(5))]
    unit, scale = ("seconds", 0.1) if in_seconds else ("frame", 1)
    clips = [
        {"video": f"v{v}", "label": "x", f"start_{unit}": start * scale, f"end_{unit}": (start + length) * scale}
        for v, start, length in ((v, a, min(b, 40)) for v, a, b in spans)
    ]
    folder, columns = tmp_path_factory.mktemp("w"), ("video", "split", "part", f"start_{unit}", f"end_{unit}")
    tc.store_manifest(clips, folder / "plain", folds=2)
    tc.store_manifest(clips, folder / "with", folds=2, background="rest")
    plain, manifest = stored(folder / "plain").table, stored(folder / "with")
    assert manifest.table[: len(plain)].equals(plain)
    made, annotated = gaps(manifest, *columns), rows(plain, *columns)
    assert 0 < len(made) <= len(annotated) and {row[:3] for row in made} <= {row[:3] for row in annotated}
    for one in made:
        others = np.array([row[3:] for row in made + annotated if row[:2] == one[:2] and row is not one])
        assert (
            one[4] > one[3] >= 0 and (np.minimum(others[:, 1], one[4]) - np.maximum(others[:, 0], one[3])).max() < 1e-8
        )


def test_no_gap_between_two_given_parts_or_two_people_is_used(tmp_path):
    spans = ["0,10,train,ana", "20,30,train,ana", "40,50,train,bo", "60,70,test,bo", "80,90,test,bo"]
    text = table(*(f"a,x,{span}" for span in spans), header="video,label,start_frame,end_frame,part,subject")
    manifest = imported(tmp_path, text, background="rest")
    assert gaps(manifest, "start_frame", "part", "subject") == [(10, "train", "ana"), (70, "test", "bo")]


def test_a_moment_has_one_part_on_all_cameras_and_an_event_that_one_lacks_is_no_background(tmp_path):
    spans = [f"{v},x,{20 * n + at},{20 * n + 10 + at},{v},e{n}" for v, at in (("a", 0), ("b", 3)) for n in range(12)]
    text = table(*spans[:17], *spans[18:], header="video,label,start_frame,end_frame,view,event")
    manifest = imported(tmp_path, text, background="rest")
    a, b = (
        {row[1]: row[2:] for row in gaps(manifest, "view", "start_frame", "part", "event") if row[0] == v} for v in "ab"
    )
    assert len(a) == 11 and b == {start + 3: same for start, same in a.items() if start not in (90, 110)}
    assert {part for part, _ in a.values()} == {"train", "val", "test"}


def test_each_task_has_its_own_gaps_and_what_another_split_labels_is_none(tmp_path):
    spans = ["0,10,train,hand,0", "20,30,train,hand,0", "0,10,train,eye,0", "40,50,train,eye,0", "60,70,train,eye,0"]
    spans += ["10,40,train,eye,1"]
    text = table(*(f"a,x,{span}" for span in spans), header="video,label,start_frame,end_frame,part,task,split")
    manifest = imported(tmp_path, text, background="rest", columns={"task": "task"})
    assert gaps(manifest, "task", "split", *FRAMES[1:]) == [("eye", 0, 50, 60), ("hand", 0, 10, 20)]


def test_a_row_that_was_left_out_is_no_background(tmp_path):
    text = "Filename,Camera View,Start Time,End Time,Label (Primary)\n" + "".join(
        f"Dash_user_id_1_0,Dashboard,0:00:{start:02},0:00:{start + 5:02},{label}\n"
        for start, label in ((0, 1), (10, "NA"), (20, 1), (30, 2))
    )
    manifest = imported_file(tmp_path / "user_id_1.csv", text, ["Dash_User_id_1_NoAudio_0.mp4"], background="rest")
    assert gaps(manifest, "start_seconds", "end_seconds") == [(25, 30)]


def test_importing_again_keeps_the_class_and_its_clips(tmp_path):
    lines = [f"v{video},x,{start},{start + 10}" for video in range(8) for start in (0, 50, 200)]
    file, workspace = tmp_path / "c.csv", tmp_path / "workspace"

    def again(*more, **options):
        tc.import_csv(
            write(file, table(*more, *lines, header="video,label,start_frame,end_frame")), workspace, **options
        )
        return stored(workspace)

    plain, first = again(), again(background="rest")
    assert first.command[-2:] == ("--background", "rest") and again().table.equals(first.table)
    assert set(gaps(first, *FRAMES, "part")) < set(gaps(again("v9,x,900,1900"), *FRAMES, "part"))
    last = again(replace=True)
    assert last.background is None and last.table.equals(plain.table)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("video,label\na,x\nb,x", "rest", "needs gaps"),
        (table("a,x,0,9,train", "b,x,50,60,test"), "rest", "trains on no gap"),
        ("video,label,start_frame,end_frame,start_s,end_s\na,x,50,60,,\na,x,,,1,2", "rest", "both frames and seconds"),
        (table("a,x,50,60,train"), "unknown", "unsure"),
        (table("a,x,50,60,train"), " ", "printable name"),
    ],
)
def test_a_class_that_cannot_be_made_is_refused(tmp_path, text, name, message):
    with pytest.raises(tc.UserError, match=message):
        imported(tmp_path, text, background=name)
