import json
import math
import shutil
from pathlib import Path

import pytest

from tests.manifest.datasets import rows, said, stored, write
from tmask_cache.errors import UserError
from tmask_cache.manifest.importing import import_auto, import_driveact

REAL = Path(__file__).parents[4] / "shared/data/driveact"
DRIVERS = {"train": 1, "val": 14, "test": 5}


def annotate(folder, suffix, level="midlevel", split=0, parts=DRIVERS, spans=((0, 90), (90, 120)), run="run1"):
    names, cells = (",object,location", ",bottle,lap") if level == "objectlevel" else ("", "")
    for part in parts:
        driver = DRIVERS[part]
        lines = [f"participant_id,file_id,annotation_id,frame_start,frame_end,activity{names},chunk_id"]
        lines += [f"{driver},vp{driver}/{run}.{suffix},7,{a},{b},eating{cells},{n}" for n, (a, b) in enumerate(spans)]
        write(folder / f"{level}.chunks_90.split_{split}.{part}.csv", "\n".join(lines))


@pytest.fixture
def root(tmp_path):
    annotate(tmp_path / "data/activities_3s/inner_mirror", "ids_1")
    return tmp_path / "data"


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"


@pytest.mark.skipif(not REAL.exists(), reason="needs the real annotations")
def test_the_real_annotations_give_the_published_counts(workspace):
    result = import_driveact(REAL, workspace)
    assert (result.parts, result.classes) == ({"nir_right_top": {"train": 6642, "val": 1430, "test": 2222}}, 34)


def test_levels_become_tasks_and_views_share_events(root, workspace):
    annotate(root / "activities_3s/kinect_color", "kinect_color", spans=((3, 48), (48, 63)))
    annotate(root / "activities_3s/inner_mirror", "ids_1", "objectlevel", split=2)
    result = import_auto(root, workspace)
    assert (result.clips, result.views, len(result.missing_videos)) == (12, ["nir_front_top", "kinect_color"], 6)
    manifest = stored(workspace)
    assert manifest.tasks == ["midlevel", "objectlevel", "objectlevel-location", "objectlevel-object"]
    assert (manifest.default_train_view, manifest.separate_downloads) == ("nir_front_top", True)
    assert manifest.absent_views == (
        "nir_right_top",
        "nir_back",
        "nir_face",
        "nir_left_top",
        "kinect_ir",
        "kinect_depth",
    )
    assert rows(manifest.select("midlevel", 0, parts=["test"]), "video", "subject", "event", "end_frame")[1::2] == [
        ("inner_mirror/vp5/run1.ids_1.mp4", "5", "vp5/run1/7/1", 120),
        ("kinect_color/vp5/run1.kinect_color.mp4", "5", "vp5/run1/7/1", 63),
    ]
    firsts = [rows(manifest.select(*manifest.resolve(task, None)), "label", "split")[0] for task in manifest.tasks]
    assert firsts == [("eating", 0), ("eating", 2), ("lap", 2), ("bottle", 2)]
    assert manifest.view_names([]) == manifest.view_names(["all", "inner_mirror"]) == ["nir_front_top"]
    assert manifest.view_names(["kinect_color", "all"]) == ["kinect_color", "nir_front_top"]
    with pytest.raises(UserError, match=r"no view 'ceiling'.*nir_front_top, kinect_color"):
        manifest.view_names(["ceiling"])
    with pytest.raises(UserError, match="no task 'tasklevel'"):
        manifest.resolve("tasklevel", None)
    with pytest.raises(UserError, match="no split 1"):
        manifest.resolve(None, 1)


@pytest.mark.parametrize("given", ["", "iccv_activities_3s"])
def test_extra_nesting_and_annotations_without_a_view_folder(tmp_path, workspace, given):
    annotate(tmp_path / "data/iccv_activities_3s", "kinect_ir")
    video = write(tmp_path / "data/kinect_ir/kinect_ir/vp1/run1.kinect_ir.mp4")
    write(tmp_path / "data/ceiling/vp1/run1.ids_3.mp4")
    assert len(import_driveact(tmp_path / "data" / given, workspace).missing_videos) == 2
    manifest = stored(workspace)
    assert manifest.path(manifest.table["video"][0].as_py()) == video
    assert "videos but no annotations, and were not imported: nir_back" in said(manifest)


def test_zero_length_rows_are_left_out_and_counted(root, workspace):
    annotate(root / "activities_3s/ceiling", "ids_3", spans=((0, 90), (90, 90), (90, 90)))
    assert import_driveact(root, workspace).parts["nir_back"] == {"train": 1, "val": 1, "test": 1}
    manifest = stored(workspace)
    assert [manifest.left_out_count("midlevel", 0, view, "test") for view in manifest.views] == [0, 2]
    assert "6 in midlevel split 0" in said(manifest)


def test_an_official_split_imports_with_a_part_or_a_class_absent(root, workspace):
    annotate(root / "activities_3s/inner_mirror", "ids_1", split=1, parts=["test"])
    test = root / "activities_3s/inner_mirror/midlevel.chunks_90.split_0.test.csv"
    test.write_text(test.read_text().replace("eating", "reading", 1))
    notes = "\n".join(import_driveact(root, workspace).notes)
    assert "In midlevel split 0: These test classes have no training clips" in notes
    assert "no annotation file for nir_front_top midlevel split 1 train" in notes


def test_videos_without_annotations_are_not_taken_for_classes(tmp_path, workspace):
    write(tmp_path / "data/inner_mirror/vp1/run1.ids_1.mp4")
    write(tmp_path / "data/ceiling/vp1/run1.ids_3.mp4")
    with pytest.raises(UserError, match="videos but no annotations"):
        import_auto(tmp_path / "data", workspace)


def test_copies_of_the_annotations_must_agree(root, workspace):
    annotate(root / "iccv_activities_3s", "ids_1")
    assert import_driveact(root, workspace).clips == 6
    annotate(root / "iccv_activities_3s", "ids_1", spans=((0, 45),))
    with pytest.raises(UserError, match="give different clips"):
        import_driveact(root, workspace)


def test_an_unknown_camera_is_refused(root, workspace):
    annotate(root / "activities_3s/other", "ids_9")
    with pytest.raises(UserError, match="row 2, column 'file_id'"):
        import_driveact(root, workspace)


def test_more_views_at_a_new_place_are_the_same_dataset_and_other_runs_are_not(root, workspace, tmp_path):
    import_driveact(root, workspace)
    moved = Path(shutil.move(root, tmp_path / "moved"))
    annotate(moved / "activities_3s/ceiling", "ids_3")
    assert "added the views nir_back; 6 rows are new" in import_driveact(moved, workspace).notes[-1]
    annotate(tmp_path / "other", "ids_1", run="run9")
    with pytest.raises(UserError, match="--replace"):
        import_driveact(tmp_path / "other", workspace)


def test_calibration_gives_the_mean_camera_centre(root, workspace):
    # A quarter turn about z takes (1, 0, 0) to (0, 1, 0), so t = (0, -n, 0) puts the camera at (n, 0, 0).
    for n, sign in ((1, 1), (2, -1)):
        rotation = {"w": sign * math.sqrt(0.5), "x": 0, "y": 0, "z": sign * math.sqrt(0.5)}
        content = {"extrinsics": {"rotation": rotation, "translation": {"x": 0, "y": -n, "z": 0}}}
        write(root / f"inner_mirror/vp{n}/run1.ids_1.calibration.json", json.dumps(content))
    write(root / "inner_mirror/vp3/run1.ids_1.calibration.json", "{}")
    import_driveact(root, workspace)
    manifest = stored(workspace)
    assert manifest.poses["nir_front_top"].centre == pytest.approx((1.5, 0, 0))
    assert "vp3/run1.ids_1.calibration.json: there is no 'extrinsics'" in said(manifest)
