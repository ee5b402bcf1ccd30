"""Synthetic exports in the forms that BORIS, ELAN and Label Studio write."""

import pytest

from tests.manifest.datasets import imported_file, rows, said, timed
from tmask_cache.errors import UserError

CLIPS = [("films/a.mp4", "reach", 1, 3), ("films/a.mp4", "drink", 6, 8.5)]
VIDEOS = ["films/a.mp4", "films/b.mp4"]

AGGREGATED = (
    "Observation id,Observation date,Description,Observation type,Source,Time offset (s),Coding duration,"
    "Media duration (s),FPS (frame/s),Subject,Observation duration by subject by observation,Behavior,"
    "Behavioral category,Behavior type,Start (s),Stop (s),Duration (s),Media file name,Image index start,"
    "Image index stop,Image file path start,Image file path stop,Comment start,Comment stop\n"
    "o,2024-01-01 10:00:00,,Media file,player #1:C:/x/a.mp4,100.0,7.5,20.000,10.000,No focal subject,4.5,reach,,STATE,"
    "101.000,103.000,2.000,C:/x/a.mp4,NA,NA,NA,NA,,\n"
    "o,2024-01-01 10:00:00,,Media file,player #1:C:/x/a.mp4,100.0,7.5,20.000,10.000,No focal subject,4.5,drink,,STATE,"
    "106.000,108.500,2.500,C:/x/a.mp4,NA,NA,NA,NA,,\n"
)
EVENTS = [(3, "reach", "START"), (5, "reach", "STOP"), (8, "drink", "START"), (10.5, "drink", "STOP")]
OLD_TABULAR = (
    "Observation id,o\n\nMedia file(s)\n\nPlayer #1,/x/a.mp4\n\nTime offset (s),2.0\n\n"
    "Time,Media file path,Total length,FPS,Subject,Behavior,Behavioral category,Comment,Status\n"
) + "".join(f"{time},/x/a.mp4,20.000,10,,{label},,,{kind}\n" for time, label, kind in EVENTS)
# a.mp4 plays after b.mp4, which lasts 2 s.
TABULAR = (
    "Observation id\tSource\tTime offset (s)\tMedia duration (s)\tFPS\tSubject\tBehavior\tBehavior type\tTime\t"
    "Media file name\tImage index\n"
) + "".join(
    f"o\tplayer #1:D:\\b.mp4;D:\\a.mp4\t0.0\t2.000;20.000\t10.000;10.000\t\t{label}\t{kind}\t{time}\tD:\\a.mp4\t9\n"
    for time, label, kind in EVENTS
)

LINK = '"#file:///Users/me/films/a.mp4 -- offset: 0, duration: 00:00:20.000 / 20.000 / 20000, ms per sample: 100.0"\n\n'
HEADERLESS = (
    "acts\t\t00:00:01.000\t1.0\t00:00:03.000\t3.0\t00:00:02.000\t2.0\treach\n"
    "acts\t\t00:00:06.000\t6.0\t00:00:08.500\t8.5\t00:00:02.500\t2.5\tdrink\n"
)
FRENCH = (
    "Temps de départ - ss.msec\ttemps de fin - ss.msec\tDurée - ss.msec\tgestes\tFichier\n"
    "1.0\t3.0\t2.0\treach\ta.eaf\n6.0\t8.5\t2.5\tdrink\ta.eaf\n"
)
TIERS = (
    "Begin Time - msec\tBegin Time - PAL\tEnd Time - msec\tEnd Time - PAL\tacts\thands\tFile\tFile Path\n"
    "1000\t00:00:01:00\t3000\t00:00:03:00\treach\tleft\ta.eaf\t/x/a.eaf\n"
    "4000\t00:00:04:00\t5000\t00:00:05:00\t\tboth\ta.eaf\t/x/a.eaf\n"
    "6000\t00:00:06:00\t8500\t00:00:08:12\tdrink\t\ta.eaf\t/x/a.eaf\n"
)


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("e.csv", AGGREGATED, {}),
        ("e.csv", OLD_TABULAR, {}),
        ("e.tsv", TABULAR, {}),
        ("e.txt", LINK + HEADERLESS, {}),
        ("a.txt", HEADERLESS, {}),
        ("a.csv", HEADERLESS.replace("\t", ","), {}),
        ("e.csv", AGGREGATED.replace(",", ";"), {}),
        ("e.txt", LINK + "acts\t1.0\t3.0\t2.0\treach\nacts \t6.0\t8.5\t2.5\tdrink\n", {}),
        ("e.txt", "acts\t\t1.0\t3.0\treach\ta.eaf\nacts\t\t6.0\t8.5\tdrink\ta.eaf\n", {}),
        ("a.txt", HEADERLESS + HEADERLESS.replace("acts", "other"), {"columns": {"label": "acts"}}),
        ("e.txt", LINK + "Begin Time - ss.msec\tEnd Time - ss.msec\tacts\n1.0\t3.0\treach\n6.0\t8.5\tdrink\n", {}),
        ("e.txt", TIERS, {"columns": {"label": "acts"}}),
        ("e.csv", AGGREGATED.replace("2.500,C:/x/a.mp4", "2.500,Not found"), {}),
        ("e.txt", FRENCH, {}),
        ("a.txt", "Anfangszeit - msec\tEndzeit - msec\tEvent\n1000\t3000\treach\n6000\t8500\tdrink\n", {}),
        ("e.txt", TIERS.replace("hands", "Driver"), {"columns": {"label": "acts", "ignore": "Driver"}}),
    ],
    ids=range(16),
)
def test_boris_and_elan_give_spans_of_the_videos_at_hand(tmp_path, name, text, options):
    manifest = imported_file(tmp_path / name, text, VIDEOS, **options)
    assert timed(manifest) == CLIPS
    assert manifest.table["subject"].null_count == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (AGGREGATED.replace("drink,,STATE", "blink,,POINT"), "row 3.*Point events.*without blink"),
        (OLD_TABULAR.replace("reach,,,STOP", "other,,,STOP"), "row 10.*a START and then a STOP"),
        (OLD_TABULAR.replace("Player #1,/x/a.mp4", "Player #1,/x/b.mp4\nPlayer #1,/x/a.mp4"), "each video's length"),
        (TABULAR.replace("START\t3", "START\t1"), "row 2.*within one video"),
        (AGGREGATED.replace("2.000,C:/x/a.mp4", "2.000,NA"), "Live observations"),
        (TIERS, "several labels at once: 'acts', 'hands'.*--column label=acts"),
        (LINK.replace("offset: 0", "offset: 40") + HEADERLESS, "offset of 40 ms"),
        (TIERS.replace("acts\thands", "action\tDriver"), "--column ignore=Driver or --column subject=Driver"),
    ],
    ids=range(8),
)
def test_what_gives_no_clip_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        imported_file(tmp_path / "e.txt", text, VIDEOS)


def test_a_number_as_elans_annotation_is_no_duration(tmp_path):
    manifest = imported_file(tmp_path / "e.txt", "acts\t\t1000\t3000\t2\ta.eaf\nacts\t\t4000\t5000\t1\tb.eaf\n", VIDEOS)
    assert timed(manifest) == [("films/a.mp4", "2", 1, 3), ("films/b.mp4", "1", 4, 5)]


def test_behaviours_that_overlap_are_stated(tmp_path):
    manifest = imported_file(tmp_path / "e.csv", AGGREGATED.replace("106.000", "102.000"), VIDEOS)
    assert "several labels at once, in films/a.mp4" in said(manifest)
    assert manifest.video_fps == 10


def test_two_videos_of_one_name_are_not_taken_for_one(tmp_path):
    text = (
        AGGREGATED.replace("2.000,C:/x/", "2.000,C:/day1/")
        .replace("2.500,C:/x/", "2.500,C:/day2/")
        .replace("\no,", "\np,", 1)
    )
    manifest = imported_file(tmp_path / "e.csv", text, ["day2/a.mp4"])
    assert rows(manifest.table, "video") == [("C:/day1/a.mp4",), ("day2/a.mp4",)]


def region(start, end, *labels):
    return {"ranges": [{"start": start, "end": end}], "timelinelabels": labels}


def annotation(*regions, kind="timelinelabels", **about):
    return {"result": [{"type": kind, "from_name": "acts", "value": value} for value in regions], **about}


def export(*annotations, video="/data/upload/3/0a1b2c3d-a.mp4"):
    return [{"id": 5, "data": {"video": video, "subject": "ana"}, "annotations": annotations}]


REGIONS = [region(11, 30, "reach"), region(61, 85, "drink")]


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (export(annotation(*REGIONS), annotation(REGIONS[0], was_cancelled=True)), {"video_fps": 10}),
        (export(annotation(REGIONS[0]), annotation(*REGIONS, ground_truth=True)), {"video_fps": 10}),
        (export(annotation(*REGIONS), video="/data/local-files/?d=films%2Fa.mp4"), {"video_fps": 10}),
        ([{"id": 5, "clip": "s3://bucket/a.mp4", "fps": 10, "subject": "ana", "acts": REGIONS, "lead_time": 4}], {}),
    ],
)
def test_label_studio_counts_frames_from_one_at_the_projects_rate(tmp_path, content, options):
    manifest = imported_file(tmp_path / "e.json", content, VIDEOS, **options)
    assert (timed(manifest), rows(manifest.table, "subject")) == (CLIPS, [("ana",)] * 2)


@pytest.mark.parametrize(
    ("content", "rate", "message"),
    [
        (export(annotation(*REGIONS)), None, "--video-fps the frameRate"),
        (export(annotation(region(1, 9, "a", "b"))), 10, r"task 5: a region has several labels at once \(a, b\)"),
        (export(annotation(*REGIONS), annotation(*REGIONS)), 10, "2 annotations"),
        (export(annotation({}, kind="videorectangle")), 10, "videorectangle"),
        (export(annotation(region(0, 9, "a"))), 10, "ranges/0/start"),
        ({"images": [], "categories": []}, None, "unknown kind: it has the keys 'images', 'categories'"),
        ([{"data": 3}], None, "unknown kind"),
        ([1, 2], None, "unknown kind"),
        ('{"database": ', None, "not valid JSON"),
    ],
)
def test_json_that_gives_no_clips_is_refused_with_its_cause(tmp_path, content, rate, message):
    with pytest.raises(UserError, match=message):
        imported_file(tmp_path / "e.json", content, video_fps=rate)
