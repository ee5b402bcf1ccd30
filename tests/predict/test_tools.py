"""Segments in every format: read by other programs, and imported again."""

import json
import subprocess
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pympi
import pytest
from matplotlib.figure import Figure

import tmask_cache as tc
from tests.manifest.datasets import imported_file, rows, said, stored, timed, write
from tests.programs import program
from tmask_cache.manifest.sampling import sample_clips
from tmask_cache.predict.outputs import Outputs
from tmask_cache.predict.segments import Probabilities, Segment
from tmask_cache.predict.tools import as_elan, as_label_studio, as_webvtt
from tmask_cache.predict.windows import edge_seconds
from tmask_cache.settings import Sampling

LABELS = ["a <b> & c --> d", "unknown", "NOTE 喝水", '="é" &amp;', "007"]
EDGES = [0, 37, 38, 1001, 110_000, 110_002]
WRITERS = {".eaf": as_elan, ".json": as_label_studio, ".vtt": as_webvtt}


def frame_times(fps):
    """To the millisecond, as Matroska stores them."""
    return 1000 * np.rint(np.arange(EDGES[-1]) * 1000 / fps).astype(np.int64)


def written(out, video, fps=30):
    seconds = edge_seconds(frame_times(fps)).tolist()
    segments = [
        Segment(seconds[a], seconds[b], x, 0.5, a, b) for x, (a, b) in zip(LABELS, pairwise(EDGES), strict=True)
    ]
    return write(out, WRITERS[out.suffix](segments, write(video), out, "tempo-1", ["rest", *LABELS[2:]]).decode())


@pytest.mark.parametrize("fps", [30, 30000 / 1001, 0.5])
@pytest.mark.parametrize("suffix", WRITERS)
def test_what_is_written_imports_as_the_same_frames_and_unknown_is_no_class(tmp_path, suffix, fps):
    videos = [tmp_path / "films" / name for name in ("test drive é 100%41 #?&+.mkv", "train --> it's.mp4")]
    for video, folder in zip(videos, ("out", "out/deeper"), strict=True):
        written(tmp_path / folder / f"{video.stem}-segments{suffix}", video, fps)
    tc.import_csv(tmp_path / "out", tmp_path / "workspace")
    manifest = stored(tmp_path / "workspace")
    assert [manifest.path(video) for video in sorted(set(manifest.table["video"].to_pylist()))] == videos
    times = dict.fromkeys(manifest.table["video"].to_pylist(), frame_times(fps))
    spans, _ = sample_clips(manifest.table, times, Sampling())
    found = list(zip(manifest.table["label"].to_pylist(), spans.starts, spans.ends, strict=True))
    assert found == 2 * [(x, *span) for x, span in zip(LABELS, pairwise(EDGES), strict=True) if x != "unknown"]


@pytest.mark.parametrize("suffix", WRITERS)
def test_an_unknown_segment_does_not_become_background(tmp_path, suffix, monkeypatch):
    monkeypatch.setitem(globals(), "EDGES", [0, 30, 60, 90, 120, 150])
    with pytest.raises(tc.UserError, match="1 gaps that hold a span without a label"):
        imported_file(written(tmp_path / f"a{suffix}", tmp_path / "a.mp4"), background="rest")


@pytest.fixture
def plain(tmp_path, monkeypatch):
    """Writes a second for each label, at 30 frames a second, as `predict` does but for the drawing."""
    monkeypatch.setattr("tmask_cache.predict.outputs.timeline", lambda *_: Figure((0.1, 0.1)))

    def write_table(name, labels, video="a.mp4"):
        segments = [Segment(float(n), n + 1.0, label, 0.5, 30 * n, 30 * n + 30) for n, label in enumerate(labels)]
        outputs = Outputs(tmp_path / "out" / name, name.rpartition(".")[2], False)
        card, found = SimpleNamespace(name="tempo-1", classes=labels), Probabilities(*np.zeros((3, 1)))
        outputs.write(segments, found, write(tmp_path / "films" / video), card, "")
        return outputs.table

    return write_table


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_a_folder_of_plain_tables_imports_whole(tmp_path, plain, suffix):
    plain(f"test drive-segments.{suffix}", LABELS, "test drive.mp4")
    plain(f"unsure-segments.{suffix}", ["unknown"], "unsure.mp4")
    written(tmp_path / "out/b-segments.vtt", tmp_path / "films/b.mp4")
    manifest = imported_file(tmp_path / "out")
    found = [(str(tmp_path / "films/test drive.mp4"), x, n, n + 1) for n, x in enumerate(LABELS) if x != "unknown"]
    assert timed(manifest)[4:] == found and f"unsure-segments.{suffix}: nothing is labelled" in said(manifest)
    plain(f"b-segments.{suffix}", LABELS, "b.mp4")
    with pytest.raises(tc.UserError, match="has b in several formats"):
        imported_file(tmp_path / "out")


def test_a_table_is_corrected_in_seconds_or_in_frames(tmp_path, plain):
    table = plain("any name.csv", list("abcdef"))
    lines = ["0;0,5;a;1;0;30", "1;2;b;1;15;60", "2;3;c;1;60;120", "4,2;5;e;1;120;135", "5,5;6;new;;;", "5;5,5;;;;"]
    text = "\n".join(["Start;End;Label;Confidence;start_frame;end_frame", *lines])
    expected = [("a", 0, 0.5), ("b", 0.5, 2), ("c", 2, 4), ("e", 4.2, 4.5), ("new", 5.5, 6)]
    assert timed(imported_file(table, text)) == [(str(tmp_path / "films/a.mp4"), *row) for row in expected]
    with pytest.raises(tc.UserError, match=r"row 3, column 'End'.* after the start"):
        imported_file(table, text.replace("15;60", "60;15"))
    added = "start,end,label,confidence,start_frame,end_frame,Person,part\n"
    added += "0,1,unknown,1,0,30,,\n1,2,b,1,30,60,ana,train"
    assert rows(imported_file(table, added).table, "label", "subject", "part") == [("b", "ana", "train")]
    # Away from its timeline, it finds its video by name.
    moved = plain("a-segments.csv", list("ab")).rename(tmp_path / "a-segments.csv")
    assert timed(imported_file(moved)) == [("films/a.mp4", "a", 0, 1), ("films/a.mp4", "b", 1, 2)]


def test_an_empty_annotation_in_elans_text_is_no_background_but_another_tiers_is(tmp_path):
    lines = ["0.0\t1.0\tx\t", "1.0\t2.0\t\t", "2.0\t3.0\tx\t", "3.0\t4.0\t\thello", "4.0\t5.0\tx\t"]
    text = "\n".join(["Begin Time - ss.msec\tEnd Time - ss.msec\thands\tspeech", *lines])
    manifest = imported_file(tmp_path / "a.txt", text, ["a.mp4"], columns={"label": "hands"}, background="rest")
    assert [row for row in timed(manifest) if row[1] == "rest"] == [("a.mp4", "rest", 3, 4)]


def test_pympi_reads_the_document_and_its_corrections_import(tmp_path):
    document = pympi.Eaf(written(tmp_path / "a.eaf", tmp_path / "films" / "a b.mp4"))
    found = document.get_annotation_data_for_tier("segments")
    assert found[:3] == [(0, 1233, LABELS[0]), (1233, 1267, ""), (1267, 33367, LABELS[2])]
    assert document.media_descriptors[0]["RELATIVE_MEDIA_URL"] == "./films/a%20b.mp4"
    assert [values[0][0] for values, _ in document.get_cv_entries("classes").values()] == ["rest", *LABELS[2:]]

    document.media_descriptors[0]["TIME_ORIGIN"] = "500"
    document.constraints = document.CONSTRAINTS
    document.add_linguistic_type("same", "Symbolic_Association", False)
    document.add_tier("video", "same", "segments", part="ana")
    document.add_ref_annotation("video", "segments", 100, "left")
    document.add_ref_annotation("video", "segments", 2000, "right")
    document.to_file(tmp_path / "b.eaf")
    with pytest.raises(tc.UserError, match=r"several tiers.*--column label=segments"):
        imported_file(tmp_path / "b.eaf")
    manifest = imported_file(tmp_path / "b.eaf", columns={"label": "video"})
    assert timed(manifest) == [("films/a b.mp4", "left", 0.5, 1.733), ("films/a b.mp4", "right", 1.767, 33.867)]
    assert rows(manifest.table, "subject") == [("ana",)] * 2


def test_ffmpeg_reads_the_cues_and_its_own_file_imports(tmp_path):
    ours = written(tmp_path / "ours.vtt", tmp_path / "a.mp4")
    subprocess.run(
        [program("ffmpeg"), "-v", "error", "-i", ours, "a.ass", "-c:s", "copy", "a-segments.vtt"], cwd=tmp_path
    )
    cues = [line.split(",", 9) for line in (tmp_path / "a.ass").read_text().splitlines() if line.startswith("Dialogue")]
    assert [cue[9] for cue in cues] == LABELS and cues[3][1:3] == ["0:00:33.37", "1:01:06.67"]
    assert timed(imported_file(tmp_path / "a-segments.vtt")) == timed(imported_file(ours))


def test_label_studios_export_gives_the_corrections_and_never_the_predictions(tmp_path):
    (task,) = json.loads(written(tmp_path / "a.json", tmp_path / "a.mp4").read_text())
    result = task["predictions"][0]["result"]
    assert task["data"]["fps"] == 30 and result[1]["value"]["ranges"] == [{"start": 38, "end": 38}]
    untouched = task | {"data": task["data"] | {"video": "b.mp4"}, "annotations": []}
    manifest = imported_file(tmp_path / "e.json", [task | {"annotations": [{"result": result[:3]}]}, untouched])
    assert rows(manifest.table, "label") == [(LABELS[0],), (LABELS[2],)]


def test_webvtt_as_editors_save_it(tmp_path):
    text = (
        "\ufeffWEBVTT - drive\r\nKind: captions\r\n\r\nSTYLE\r\n::cue {}\r\n\r\nNOTE two\r\nlines\r\n\r\n"
        "first\r\n00:01.000 --> 00:03.000 line:0\r\n<v Ana><i>reach</i>\r\n00:00:06.000 --> 00:00:08.500\r\ndrink "
    )
    manifest = imported_file(tmp_path / "a.vtt", text, ["films/a.mp4"])
    assert timed(manifest) == [("films/a.mp4", "reach", 1, 3), ("films/a.mp4", "drink", 6, 8.5)]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.vtt", "1\n00:00:01,000 --> 00:00:02,000\nreach", "does not begin with WEBVTT"),
        ("a.vtt", "WEBVTT\n\n1.0 --> 2.0\nreach", "line 3: found '1.0 --> 2.0'"),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\nreach\ndrink", "line 5: a cue has a second line"),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\n\nreach", "line 5: 'reach' belongs to no cue"),
        ("a.vtt", "WEBVTT\n\n00:02.000 --> 00:02.000\nreach", "line 3: .* has no length"),
        ("a.eaf", "<ANNOTATION_DOCUMENT><TIER", "not a whole ELAN document"),
        ("a.eaf", "<html/>", "its root is 'html'"),
    ],
)
def test_files_that_give_no_clips_are_refused_with_their_cause(tmp_path, name, text, message):
    with pytest.raises(tc.UserError, match=message):
        imported_file(tmp_path / name, text)
