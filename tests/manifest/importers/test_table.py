import csv
import io
import random
from pathlib import Path

import pytest

from tests.manifest.datasets import imported, rows, said, stored, write
from tmask_cache.errors import UserError
from tmask_cache.manifest import sheet
from tmask_cache.manifest.importing import import_auto, import_csv
from tmask_cache.manifest.poses import se3_distance

EXAMPLES = Path(__file__).parents[3] / "data_manifests"
CLEAN = "video,label,part,start_frame,end_frame\nv/a.mp4,NA,train,0,12\nv/é.mp4,007,train,5,\nv/c.mp4,NA,test,,90\n"
CLIPS = [("v/a.mp4", "NA", "train", 0, 12), ("v/é.mp4", "007", "train", 5, None), ("v/c.mp4", "NA", "test", None, 90)]
FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "spaces": CLEAN.replace(",", " , "),
    "case": CLEAN.replace("video", "VIDEO").replace("start_frame", "Start Frame").replace("train", "Training"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "title": 'Video,\n"Study 2, by ""us""\nin May",,\n' + CLEAN,
    "decimals": CLEAN.replace("12", "12.0").replace("90", "90.00"),
    "three decimals": CLEAN.replace(",0,12", ",0.000,12.000"),
    "exponents": CLEAN.replace("12", "1.2E+01").replace("90", "9e+01"),
    "backslashes": CLEAN.replace("/", "\\"),
    "short rows": CLEAN.replace("5,\n", "5\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "split for part": CLEAN.replace("part", "split"),
    "other names": CLEAN.replace("video,label", "path,class"),
    "repeated header": CLEAN.replace("v/c", "video,label,part,start_frame,end_frame\nv/c"),
}


@pytest.mark.parametrize("form", FORMS)
def test_saved_and_typed_forms_give_the_same_clips(tmp_path, form):
    assert rows(imported(tmp_path, FORMS[form]).table, "video", "label", "part", "start_frame", "end_frame") == CLIPS


@pytest.mark.parametrize("seed", range(20))
def test_any_text_that_a_csv_writer_writes_comes_back(tmp_path, seed):
    rng = random.Random(seed)
    clips = [(f"{n}.mp4", "x" + "".join(rng.choices(",;\"' |<&%é猫0", k=6)) + "x", "train") for n in range(600)]
    text = io.StringIO()
    csv.writer(text, delimiter=rng.choice(",;\t")).writerows([("video", "label", "part"), *clips])
    assert rows(imported(tmp_path, text.getvalue()).table, "video", "label", "part") == clips


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (",12", ",12.5", "row 2, column 'end_frame': found '12.5'"),
        (",12", ',"12,000"', "row 2, column 'end_frame'"),
        (",12", ",1.23E+03", "row 2, column 'end_frame'"),
        (",12", ",0", "row 2, column 'end_frame'.*more than the start"),
        (",12", "," + "9" * 30, "row 2, column 'end_frame'"),
        (",5,", ",-5,", "row 3, column 'start_frame'"),
        ("007", "", "row 3, column 'label': found an empty cell"),
        ("007", "#REF!", "row 3, column 'label'"),
        ("v/c.mp4,NA,test", "\n\nv/c.mp4,NA,tset", "row 6, column 'part': found 'tset'"),
        ("NA,test", "NA,", "row 4, column 'part'"),
        (",90", ",90,7", "row 4: there is a value beyond the last column"),
        ("007", '"007', "row 3: .*quote"),
        ("007", '"0\n07"', "row 3, column 'label'"),
        ("end_frame", "end_frme", "column 'end_frme': is this 'end_frame'"),
        ("start_frame,end_frame", "start,end", "column 'start': its unit is unclear"),
        ("start_frame", "Label", "two columns are headed 'label'"),
        ("label", "kind", "row 1: the header has .* and no 'label'"),
    ],
)
def test_errors_name_the_row_and_column(tmp_path, old, new, message):
    with pytest.raises(UserError, match=message):
        imported(tmp_path, CLEAN.replace(old, new))
    assert not (tmp_path / "workspace").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (b"video,label\n", "no rows"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"x" * 400_000, "no header"),
        (b"video,label\na.mp4," + b"x" * 400_000, "row 2"),
    ],
    ids=range(6),
)
def test_files_that_are_no_table_are_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(UserError, match=message):
        import_csv(tmp_path / "a.csv", tmp_path / "workspace")


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_ROWS", 2)
    with pytest.raises(UserError, match="more than 2 rows"):
        imported(tmp_path, CLEAN)


def test_seconds_take_a_decimal_comma_unless_it_is_ambiguous(tmp_path):
    table = imported(tmp_path, "video;label;part;start_seconds;end_seconds\na.mp4;x;train;1,500;2,25\n").table
    assert rows(table, "start_seconds", "end_seconds", "start_frame") == [(1.5, 2.25, None)]
    with pytest.raises(UserError, match="may separate thousands"):
        imported(tmp_path, "video;label;part;start_seconds;end_seconds\na.mp4;x;train;0;1.260\n")
    for span in ('0,"1,500"', '1.5,"2,25"', "0,nan", "0,1e999", "0,1:30"):
        with pytest.raises(UserError, match="row 2, column 'end_seconds'"):
            imported(tmp_path, f"video,label,part,start_seconds,end_seconds\na.mp4,x,train,{span}\n")


def test_frames_win_over_seconds_and_a_mix_is_refused(tmp_path):
    header = "video,label,part,start_frame,end_frame,start_seconds,end_seconds\n"
    manifest = imported(tmp_path, header + "a.mp4,x,train,30,60,1,2\n")
    assert rows(manifest.table, "start_frame", "end_frame", "start_seconds", "end_seconds") == [(30, 60, None, None)]
    assert "the frames are used" in said(manifest)
    with pytest.raises(UserError, match="not a mix"):
        imported(tmp_path, header + "a.mp4,x,train,30,,,2\n")


def test_split_numbers_need_parts_beside_them(tmp_path):
    text = "video,label,split,part\na.mp4,x,1,train\nb.mp4,x,1,test\na.mp4,x,2,test\nb.mp4,x,2,train\n"
    manifest = imported(tmp_path, text)
    assert manifest.resolve(None, None) == ("default", 1)
    assert manifest.select("default", 2, parts=["test"])["video"].to_pylist() == ["a.mp4"]
    with pytest.raises(UserError, match="numbered splits of its own"):
        imported(tmp_path, text, folds=2)
    with pytest.raises(UserError, match="need a part column"):
        imported(tmp_path, "video,label,split\na.mp4,x,0\n")
    with pytest.raises(UserError, match="the same as in column 'part'"):
        imported(tmp_path, "video,label,split,part\na.mp4,x,test,train\n")


def test_doubtful_rows_and_columns_are_kept_and_stated(tmp_path):
    write(tmp_path / "a.mp4")
    text = "video,label,part,remark\na.mp4,Wave,train,\nb.mp4,wave,train,\n./a.mp4,Wave,train,\n"
    manifest = imported(tmp_path, text)
    assert len(manifest.table) == 3
    for note in ("columns 'remark'", "'Wave' and 'wave'", "1 clips repeat", "row 4", "1 of 3 videos were not found"):
        assert note in said(manifest)


def test_home_is_expanded_in_arguments_and_in_rows(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    video = write(tmp_path / "films/a.mp4")
    write(tmp_path / "lists/a.csv", f"video,label,part\n~/films/a.mp4,x,train\n{video},x,train\n")
    assert import_auto("~/lists/a.csv", "~/workspace").missing_videos == []
    assert stored(tmp_path / "workspace").path("~/films/a.mp4") == video


@pytest.mark.parametrize(
    ("line", "clip"),
    [
        ("playing guitar/{}.mp4 7", ("playing guitar/a.mp4", "7", None)),
        ("{}.AVI\tsit down", ("a.AVI", "sit down", None)),
        ("{}.mp4,007", ("a.mp4", "007", None)),
        ("run fast/{} 300 7", ("run fast/a", "7", 300)),
        ("frames/{} 7", ("frames/a", "7", None)),
    ],
)
def test_lists_without_a_header(tmp_path, line, clip):
    table = imported(tmp_path, "\r\n".join(line.format(name) for name in "abc")).table
    assert len(table) == 3
    assert rows(table, "video", "label", "end_frame")[0] == clip


@pytest.mark.parametrize("text", ["a.mp4 1\n\nb.mp4 1 2\n", "a.mp4 1\n\nb.mp4\n", "a 300 1\n\nb 10 300 1\n"])
def test_a_list_with_several_labels_or_none_is_refused(tmp_path, text):
    with pytest.raises(UserError, match="row 3"):
        imported(tmp_path, text)


def test_every_example_imports(tmp_path):
    def counts(name):
        result = import_csv(EXAMPLES / name, tmp_path, replace=True)
        assert result.classes == 2
        return {view: tuple(parts.values()) for view, parts in result.parts.items()}

    assert counts("minimal.csv") == {"default": (6, 2, 2)}
    assert counts("seconds.csv") == {"default": (4, 0, 2)}
    assert counts("lists") == {"default": (4, 2, 2)}
    assert counts("multi_view/clips.csv") == {"front": (2, 1, 1), "side": (2, 1, 1)}
    assert se3_distance(*stored(tmp_path).poses.values()) == pytest.approx((1 + 1.5707963**2) ** 0.5)
