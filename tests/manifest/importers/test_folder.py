import pytest
from PIL import Image

from tests.manifest.datasets import rows, said, stored, write
from tmask_cache.errors import UserError
from tmask_cache.manifest.importing import import_auto, import_folder


def folder(tmp_path, *names):
    for name in names:
        write(tmp_path / "data" / name)
    return tmp_path / "data"


def test_videos_and_image_sequences_are_found_and_the_rest_is_reported(tmp_path):
    videos = ["sit down/a.MP4", "sit down/day 2/b.avi", "wave/c.mkv"]
    unseen = ["wave/._c.mkv", ".git/x.mp4", "__MACOSX/wave/c.mkv", "wave/Thumbs.db"]
    root = folder(tmp_path, *videos, *unseen, "wave/d/1.png", "wave/d/2.png", "wave/notes.txt", "x.mp4", "run/1.jpg")
    (root / "wave/loop").symlink_to(root / "wave")
    assert import_auto(root, tmp_path / "workspace").missing_videos == []
    manifest = stored(tmp_path / "workspace")
    assert rows(manifest.table, "video", "label") == [(video, video.split("/")[0]) for video in [*videos, "wave/d"]]
    assert "Skipped 4 entries" in said(manifest)
    assert "x.mp4, run/1.jpg, wave/loop/, wave/notes.txt" in said(manifest)
    assert "hold no videos: run." in said(manifest)


def test_part_folders_give_the_parts(tmp_path):
    root = folder(tmp_path, "Train/a/1.mp4", "Train/b/2.mp4", "validation/a/3.mp4", "test/b/4.mp4", "docs/x.txt")
    import_folder(root, tmp_path / "workspace")
    manifest = stored(tmp_path / "workspace")
    assert sorted(rows(manifest.table, "label", "part")) == [
        ("a", "train"),
        ("a", "val"),
        ("b", "test"),
        ("b", "train"),
    ]
    assert "docs/" in said(manifest)


def test_a_class_may_be_called_train(tmp_path):
    import_folder(folder(tmp_path, "train/1.mp4", "train/2.mp4", "bus/1.mp4", "bus/2.mp4"), tmp_path / "workspace")
    assert set(stored(tmp_path / "workspace").table["label"].to_pylist()) == {"bus", "train"}


def test_a_workspace_inside_the_dataset_is_no_class(tmp_path):
    root = folder(tmp_path, "a/1.mp4", "a/2.mp4", "b/1.mp4", "b/2.mp4")
    import_folder(root, root / "workspace")
    write(root / "workspace/strips/1.png")
    write(root / "workspace/strips/2.png")
    assert import_folder(root, root / "workspace").classes == 2


def test_a_dataset_with_a_table_points_to_it(tmp_path):
    with pytest.raises(UserError, match=r"import csv .*clips\.csv"):
        import_auto(folder(tmp_path, "videos/1.mp4", "videos/2.mp4", "clips.csv"), tmp_path / "workspace")


def test_camcorder_files_and_tiff_stacks_are_videos(tmp_path):
    root = folder(tmp_path, "clap/a.dv", "wave/MOV001.MOD", "wave/MOV001.MOI", "sit/broken.tif")
    page = Image.new("L", (4, 4))
    page.save(root / "sit/still.tif")
    page.save(root / "sit/stack.tif", save_all=True, append_images=[page])
    import_folder(root, tmp_path / "workspace")
    manifest = stored(tmp_path / "workspace")
    assert rows(manifest.table, "video", "part") == [
        (v, "train") for v in ("clap/a.dv", "sit/stack.tif", "wave/MOV001.MOD")
    ]
    assert "No clip could be held out" in said(manifest)


def test_folders_of_parts_do_not_become_classes(tmp_path):
    for video in ("train_set/a/1.mp4", "train_set/b/2.mp4", "TestSet/a/3.mp4"):
        write(tmp_path / "data" / video)
    import_folder(tmp_path / "data", tmp_path / "workspace")
    assert rows(stored(tmp_path / "workspace").table, "label", "part") == [
        ("a", "test"),
        ("a", "train"),
        ("b", "train"),
    ]
    (tmp_path / "data/TestSet").rename(tmp_path / "data/eval")
    with pytest.raises(UserError, match="Rename it to val or test"):
        import_folder(tmp_path / "data", tmp_path / "workspace")
