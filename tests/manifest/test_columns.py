import re
import shlex
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from tests.manifest.datasets import imported, imported_file, rows, said, stored, timed, write, write_workbook
from tmask_cache.cli.main import app
from tmask_cache.errors import UserError


def one_clip(folder, headers, cells, **options):
    return imported(folder, f"video,label,part,{headers}\na.mp4,x,train,{cells}\n", **options)


@pytest.mark.parametrize(
    ("headers", "cells"),
    [
        ("Start (s),Stop (s),Duration (s)", "61.000,83.500,22.500"),
        ("start_seconds,duration", "61,22.5"),
        ("start_ms,end_ms", "61000,83500"),
        ("Onset [msec],Offset [msec]", "61000,83500"),
        ("startMs,length", "61000,22500"),
        ("Start Time,End Time", "0:01:01,0:01:23.5"),
        ("from,to", '1:01,"01:23,5"'),
        ("start,duration", "00:01:01,22.5"),
        ("start_seconds,Duration", "61,0:00:22.5"),
        ("start_seconds,end_seconds", "61,0:01:23.5"),
        ("clip_start_sec,start_ms,time_end_s", "61,61000,83.5"),
        ("start_s,end_s,duration_s", "61,83.5,600"),
        ("Start (mm:ss),End (mm:ss)", "1:01,1:23.5"),
        ("start_frame,end_frame,start_s,end_s,video_length", ",,61,83.5,600"),
    ],
)
def test_times_whose_meaning_and_unit_are_plain_are_read(tmp_path, headers, cells):
    assert timed(one_clip(tmp_path, headers, cells)) == [("a.mp4", "x", 61, 83.5)]


@pytest.mark.parametrize("headers", ["Start (frames),duration_frames", "frame_start,num_frames"])
def test_a_length_in_frames_is_added_to_the_start(tmp_path, headers):
    assert rows(one_clip(tmp_path, headers, "10,30").table, "start_frame", "end_frame") == [(10, 40)]


@pytest.mark.parametrize(
    ("headers", "cells", "message"),
    [
        ("start_seconds,stop", "1,3", "--column end_seconds=stop"),
        ("start_frame,duration", "10,2", "--column duration_seconds=duration"),
        ("start_frame,last_frame", "10,20", "'last_frame': its meaning is unclear"),
        ("Start (min),End (min)", "1,3", r"--column start_seconds='Start \(min\)' --column end_seconds="),
        ("t0,t1", "1,3", "start_seconds=t0 --column end_seconds=t1"),
        ("Anfang,Schluss", "0:00:01,0:00:03", "start_seconds=Anfang"),
        ("offset_s", "3", "ignore=offset_s"),
        ("length", "3", "ignore=length"),
        ("Time (s)", "3", "point event"),
        ("start_s,end_s", "3,3", "point event"),
        ("start_s,end_s,duration_s", "2,5,1", "agrees with column 'end_s'"),
        ("start_s,duration_frames", "1,30", "unit of the start"),
        ("start,end", "0:00:01:12,0:00:03:00", "count of frames"),
        ("start,end", "0:00:01,0:00:61", "row 2, column 'end'"),
        ("start_ms,end_ms", "500,1.500", "may separate thousands"),
        ("starts,ends", "10,30", "'starts': its unit is unclear"),
        ("Started,Ended", "10,30", "start_seconds=Started --column end_seconds=Ended"),
        ("Start (mm:ss),End (mm:ss)", "1.30,2.15", "its unit is unclear"),
        ("Start (mm:ss),End (mm:ss)", "01:30:00,02:15:00", "mm:ss, as the header says"),
        ("segment", "1-3", "ignore=segment"),
        ("start_s,bis", "1,3", "--column end_seconds=bis"),
        ("start_s,duration_s,end", "1,600,3", "--column end_seconds=end"),
        ("participants", "7", "--column subject=participants"),
        ("subject,user", ",7", "--column subject=user"),
        ("camera_position", "left", "--column view=camera_position"),
        ("UserID", "7", "--column subject=UserID"),
    ],
)
def test_a_doubtful_column_is_refused_until_an_option_settles_it(tmp_path, headers, cells, message):
    with pytest.raises(UserError, match=message):
        one_clip(tmp_path, headers, cells)
    ignored = one_clip(tmp_path, headers, cells, columns={"ignore": headers.split(",")})
    assert timed(ignored) == [("a.mp4", "x", None, None)]


def test_numbers_that_tell_a_videos_rows_apart_are_not_ignored_under_any_header(tmp_path):
    head = "video,label,part,{}\na.mp4,x,train,{}\na.mp4,y,train,{}\n"
    for cells in (("inicio,fin", "1,3", "6,8"), ("tramo", "1-3", "6-8")):
        with pytest.raises(UserError, match=f"start_seconds={cells[0][:5]}"):
            imported(tmp_path, head.format(*cells))
    assert len(imported(tmp_path, head.format("id,height,width", "1,480,640", "2,480,640")).table) == 2
    with pytest.raises(UserError, match=r"row 3.*unit of the start"):
        imported(tmp_path, head.format("start_s,end_s,duration_frames", "1,3,", "6,,20"))


def test_a_start_without_its_end_is_stated(tmp_path):
    assert "run to their video's end: 2." in said(one_clip(tmp_path, "start_s,end_s", "1,"))


def test_an_empty_column_does_not_hide_a_filled_one(tmp_path):
    manifest = one_clip(tmp_path, "view,camera,subject,driver", ",rear,,ana")
    assert rows(manifest.table, "view", "subject") == [("rear", "ana")]


def test_the_suggested_options_run_as_printed(tmp_path):
    table = write(tmp_path / "a.csv", "video,label,part,it's begin,End Time\na.mp4,x,train,1,3\n")
    command = ["import", "csv", str(table), "--workspace", str(tmp_path)]
    options = re.search("For seconds, give (.*?);", CliRunner().invoke(app, command).output)[1]
    assert CliRunner().invoke(app, [*command, *shlex.split(options), "--video-fps", "12.5"]).exit_code == 0
    assert (timed(stored(tmp_path)), stored(tmp_path).video_fps) == ([("a.mp4", "x", 1, 3)], 12.5)


def test_any_column_can_be_named_and_an_error_lists_those_found(tmp_path):
    text = "Study 2\nclip,what,label,who,a,b,start_frame,part\na.mp4,wave,7,ana,500,2000,9,train\n"
    with pytest.raises(UserError, match=r"row 2: the header has 'clip', 'what', .* no 'video'.*--column video="):
        imported(tmp_path, text)
    columns = {"video": "Clip", "label": "what", "subject": "who", "start_ms": "a", "duration_ms": "b"}
    manifest = imported(tmp_path, text, columns=columns)
    assert (timed(manifest), rows(manifest.table, "subject")) == ([("a.mp4", "wave", 0.5, 2.5)], [("ana",)])
    for wrong, message in (({"video": "film"}, "no 'film'"), ({"film": "clip"}, "film is none of video, label")):
        with pytest.raises(UserError, match=message):
            imported(tmp_path, text, columns=wrong)
    with pytest.raises(UserError, match="the header has 'clip', 'what', and no 'video' and no 'label'"):
        imported(tmp_path, "clip,what\na.mp4,wave\n")


def test_the_camera_and_the_person_are_read_under_other_names(tmp_path):
    manifest = one_clip(tmp_path, "Camera View,Driver ID,focal_length,comment(s)", "rear,7,35,fine")
    assert one_clip(tmp_path, "patient_age,sub_action", "40,reach").table["subject"].null_count
    assert rows(manifest.table, "view", "subject") == [("rear", "7")]
    assert "ignored the columns 'focal_length', 'comment(s)'" in said(manifest)


@pytest.mark.parametrize("label", ["a;b", "b | a", "\"['a', 'c']\""])
def test_several_labels_in_one_cell_are_refused(tmp_path, label):
    with pytest.raises(UserError, match=r"row 4.*several at once"):
        imported(tmp_path, f"video,label\n1.mp4,a\n2.mp4,b\n3.mp4,{label}\n")


def test_the_rate_is_given_or_stated_and_never_assumed(tmp_path):
    assert one_clip(tmp_path, "remark", "").video_fps is None
    assert one_clip(tmp_path, "FPS", "29.97").video_fps == 29.97
    assert one_clip(tmp_path, "FPS", "29.97", video_fps=15).video_fps == 15
    assert imported(tmp_path, "video,label,fps\na,x,30\nb,x,\n").video_fps is None
    with pytest.raises(UserError, match="--video-fps is nan"):
        one_clip(tmp_path, "FPS", "", video_fps=float("nan"))


def test_a_name_without_a_suffix_means_the_one_video_with_that_stem(tmp_path):
    text = "video,label,part\nv/s.0,x,train\nv/frames,x,train\n"
    videos = ["v/s.0.mp4", "v/s.0.txt", "v/frames/1.png", "v/frames.mp4"]
    assert rows(imported_file(tmp_path / "a.csv", text, videos).table, "video") == [("v/s.0.mp4",), ("v/frames",)]
    with pytest.raises(UserError, match=r"any of v/s\.0\.avi, v/s\.0\.mp4"):
        imported_file(tmp_path / "a.csv", text, ["v/s.0.avi"])


def test_a_workbook_is_read_like_a_csv(tmp_path):
    head = [[], ["My study"], ["video", "label", "part", "Start", "End (s)"]]
    path = write_workbook(tmp_path / "a.xlsx", [*head, ["a.mp4", 7, "train", timedelta(seconds=61.5), 83.125]])
    assert timed(imported_file(path)) == [("a.mp4", "7", 61.5, 83.125)]
    with pytest.raises(UserError, match=r"row 4, column 'End \(s\)': found '#REF!'"):
        imported_file(write_workbook(path, [*head, ["a.mp4", 7, "train", timedelta(0), "#REF!"]]))
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        imported_file(path, "video,label\n")


def test_a_merged_cell_holds_for_each_of_its_rows(tmp_path):
    cells = [["video", "label", "part", "subject"], ["a.mp4", "x", "train", "ana"], *[["b.mp4", "x", "train"]] * 2]
    manifest = imported_file(write_workbook(tmp_path / "a.xlsx", cells, merged="D2:D3"))
    assert manifest.table["subject"].to_pylist() == ["ana", "ana", None]
