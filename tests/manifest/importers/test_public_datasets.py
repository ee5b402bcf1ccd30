"""Synthetic annotations in the forms that public datasets have."""

import json

import pytest

from tests.manifest.datasets import imported_file, rows, said, stored, timed, write
from tmask_cache.errors import UserError
from tmask_cache.manifest.importing import import_csv, import_folder


def ucf_clips(groups):
    return [f"{label}/v_{label}_g0{group}_c0{n}.avi" for label in ("Clap", "Wave") for group in groups for n in (1, 2)]


def test_ucf101s_lists_give_named_classes_groups_and_splits(tmp_path):
    for split, (train, test) in enumerate([((2, 3), (1,)), ((1, 3), (2,))], 1):
        lines = [f"{clip} {1 + clip.startswith('Wave')}" for clip in ucf_clips(train)]
        write(tmp_path / f"ucf/ucfTrainTestlist/trainlist0{split}.txt", "\r\n".join(lines))
        write(tmp_path / f"ucf/ucfTrainTestlist/testlist0{split}.txt", "\r\n".join(ucf_clips(test)))
    manifest = imported_file(tmp_path / "ucf", videos=[f"ucf/UCF-101/{clip}" for clip in ucf_clips((1, 2, 3))])
    tested = rows(manifest.select("default", 2, parts=["test"]), "video", "label", "subject")
    assert tested == [(f"UCF-101/{clip}", clip[:4], "g02") for clip in ucf_clips([2])]
    assert (manifest.splits("default"), len(manifest.table)) == ([1, 2], 24)

    import_csv(tmp_path / "ucf/ucfTrainTestlist/trainlist01.txt", tmp_path / "alone")
    import_folder(tmp_path / "ucf/UCF-101", tmp_path / "folder")
    for workspace, groups in (("alone", 2), ("folder", 3)):
        assert len(set(rows(stored(tmp_path / workspace).table, "subject", "part"))) == groups


def test_hmdb51s_numbers_are_parts(tmp_path):
    text = "".join(f"a{n}_wave_f_nm_np1_fr_med_{n}.avi {n} \n" for n in range(3))
    manifest = imported_file(
        tmp_path / "brush_hair_test_split2.txt", text, ["org/brush_hair/a1_wave_f_nm_np1_fr_med_1.avi"]
    )
    assert rows(manifest.table, "video", "label", "part", "split") == [
        ("org/brush_hair/a1_wave_f_nm_np1_fr_med_1.avi", "brush_hair", "train", 2),
        ("brush_hair/a2_wave_f_nm_np1_fr_med_2.avi", "brush_hair", "test", 2),
    ]
    with pytest.raises(UserError, match="part codes"):
        imported_file(tmp_path / "renamed.txt", text)


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("a.mp4 300\nb.mp4 212\nc.mp4 97\n", "lengths"),
        ("a.mp4 wave 300\nb.mp4 wave 212\n", "lengths"),
        ("a 12\nb 12\n", "lengths"),
        ("a.mp4 12.5\nb.mp4 3.25\n", "times"),
        ("a.mp4 300 wave\nb.mp4 212 wave\n", "lengths"),
        ("a.mp4 1-3 wave\nb.mp4 2-4 wave\n", "times"),
        ("a.mp4 wave train\nb.mp4 wave test\n", "parts"),
        ("a.mp4 train\nb.mp4 test\n", "parts"),
    ],
)
def test_lengths_and_parts_in_a_list_become_classes_only_on_request(tmp_path, text, what):
    images = [f"{folder}/{n}.jpg" for folder in "ab" for n in range(12)]
    with pytest.raises(UserError, match=f"looks like {what}.*--column label=2"):
        imported_file(tmp_path / "list.txt", text, images)
    manifest = imported_file(tmp_path / "list.txt", columns={"label": "2"})
    assert manifest.table["label"].to_pylist() == [line.split(" ", 1)[1] for line in text.splitlines()]
    assert "read as a list of `path label" in said(manifest)


def test_epic_kitchens_gives_verbs_and_nouns_by_their_timestamps(tmp_path):
    header = (
        "narration_id,participant_id,video_id,narration_timestamp,start_timestamp,stop_timestamp,start_frame,"
        "stop_frame,narration,verb,verb_class,noun,noun_class,all_nouns,all_noun_classes\n"
    )
    row = "{0}_01_0,{0},{0}_01,00:00:01.089,00:00:00.14,00:01:03.37,8,3802,{1} cup,{1},0,cup,13,['cup'],[13]\n"
    files = [write(tmp_path / "EPIC_100_train.csv", header + row.format("P01", "take"))]
    files.append(write(tmp_path / "EPIC_100_validation.csv", header + row.format("P02", "grab")))
    write(tmp_path / "EPIC_100_verb_classes.csv", "id,key,instances,category\n0,take,\"['grab', 'take']\",retrieve\n")
    write(tmp_path / "P01/videos/P01_01.MP4")
    import_csv(files, tmp_path / "workspace")
    manifest = stored(tmp_path / "workspace")
    assert manifest.tasks == ["verb", "noun"]
    assert timed(manifest)[:2] == [("P01/videos/P01_01.MP4", label, 0.14, 63.37) for label in ("take", "13")]
    assert rows(manifest.select("verb", 0), "label", "subject", "part", "start_frame") == [
        ("take", "P01", "train", None),
        ("take", "P02", "val", None),
    ]
    import_csv(files, tmp_path / "words", columns={"label": "verb"})
    assert stored(tmp_path / "words").table["label"].to_pylist() == ["take", "grab"]


AI_CITY = """Filename,Camera View,Activity Type,Start Time,End Time,Label (Primary),Appearance Block
Dashboard_User_id_{0}_3,Dashboard,Distracted,0:00:01,0:00:03,Class 1,None
 ,,Distracted,0:00:06,0:00:08,Class 2 ,None
,,Distracted,0:00:09,0:00:09,Class 2,None
Rearview_user_id_{0}_3,Rear View,Distracted,0:00:02,0:00:03,Class 1,None
,,Distracted,0:00:06,0:00:08,class 2,None
"""


def test_ai_citys_cameras_share_their_drivers_and_moments(tmp_path):
    for user in (11, 12):
        table = AI_CITY.format(user).replace("12_3,Rear View", "12_3,")
        write(tmp_path / f"A1/user_id_{user}/user_id_{user}.csv", table)
    videos = [f"user_id_{n}/{view}_user_id_{n}_NoAudio_3.MP4" for n in (11, 12) for view in ("Dashboard", "Rear_view")]
    manifest = imported_file(tmp_path / "A1", videos=[f"A1/{video}" for video in videos])
    assert timed(manifest)[:4] == [
        (videos[0], "Class 1", 1, 3),
        (videos[0], "Class 2", 6, 8),
        (videos[1], "Class 1", 2, 3),
        (videos[1], "Class 2", 6, 8),
    ]
    assert manifest.table["view"].to_pylist() == ["Dashboard", "Dashboard", "Rear_view", "Rear_view"] * 2
    assert len(set(rows(manifest.table, "event", "part"))) == 4
    assert sorted(part for _, part in set(rows(manifest.table, "subject", "part"))) == ["test", "train"]
    assert "left out 1 rows without a class or a length: 4." in said(manifest)
    with pytest.raises(UserError, match="row 2, column 'End Time': found an empty cell"):
        imported_file(tmp_path / "a.csv", AI_CITY.replace("0:00:03", ""))


def test_activitynets_subsets_are_parts(tmp_path):
    def video(subset, *segments):
        return {
            "duration": 90.1,
            "subset": subset,
            "annotations": [{"segment": s, "label": "Surfing"} for s in segments],
        }

    database = {"a-b": video("training", [0.5, 9], [20, 20]), "c": video("validation", [1, 2]), "d": video("testing")}
    manifest = imported_file(tmp_path / "net.json", {"database": database}, ["v1-3/v_a-b.mkv", "c.mp4"])
    assert timed(manifest) == [("v1-3/v_a-b.mkv", "Surfing", 0.5, 9), ("c.mp4", "Surfing", 1, 2)]
    assert manifest.table["part"].to_pylist() == ["train", "val"]
    assert "left out 1 point events" in said(manifest) and "1 videos have no annotations" in said(manifest)


def test_dmds_frames_are_shifted_for_each_camera(tmp_path):
    def action(kind, *intervals):
        return {"type": kind, "frame_intervals": [{"frame_start": a, "frame_end": b} for a, b in intervals]}

    for driver in (1, 2):
        stem = f"gA/{driver}/s1/gA_{driver}_s1_2019-03-08T09;31;15+01;00_rgb"
        streams = {
            f"{view}_camera": {
                "uri": f"{stem}_{view}.mp4",
                "stream_properties": {"total_frames": 100 * (view != "face"), "sync": {"frame_shift": shift}},
            }
            for view, shift in (("face", 0), ("body", -10), ("hands", 5))
        }
        actions = {"0": action("gaze_on_road/looking_road", (0, 9)), "1": action("driver_actions/radio", (20, 104))}
        content = {"openlabel": {"streams": streams, "actions": actions}}
        write(tmp_path / f"dmd/{stem}_ann_distraction.json", json.dumps(content))
    manifest = imported_file(tmp_path / "dmd")
    assert manifest.tasks == ["driver_actions", "gaze_on_road"]
    # The body camera started first, the face camera 10 frames later and the hands camera 15.
    assert rows(manifest.table, "view", "label", "subject", "start_frame", "end_frame")[:4] == [
        ("face", "radio", "gA_1", 10, 95),
        ("body", "looking_road", "gA_1", 0, 10),
        ("body", "radio", "gA_1", 20, 100),
        ("hands", "radio", "gA_1", 5, 90),
    ]
    assert len(set(rows(manifest.table, "event", "part"))) == 4
    assert "1 clips were shortened and 2 left out" in said(manifest)
