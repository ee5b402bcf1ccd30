import os
import shutil

import pytest

import tmask_cache as tc
from tests.extract.studies import imported, moving_square, write_images
from tmask_cache.data import replaced
from tmask_cache.data.clips import CachedClips, Replaced
from tmask_cache.extract import sources
from tmask_cache.settings import DataSettings
from tmask_cache.workspace import Workspace


def look(world, quiet=False):
    return CachedClips(Workspace(world.workspace), DataSettings(), quiet=quiet).train


def change_a_byte(path):
    content, dates = bytearray(path.read_bytes()), path.stat()
    content[-20] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))


@pytest.fixture
def folders(tmp_path, backbone):
    for label in ("left", "right"):
        write_images(tmp_path / "data" / label, moving_square(label), "bmp")
    world = imported(tmp_path, backbone, ["left,left,train", "right,right,train"])
    world.extract()
    return world


def test_a_file_of_the_same_size_and_date_is_noticed(world):
    look(world)
    change_a_byte(world.data / "front/s1.mp4")
    with pytest.raises(Replaced, match=r"s1\.mp4 has been replaced"):
        look(world, quiet=True)


@pytest.mark.parametrize(
    "change",
    [change_a_byte, os.unlink, lambda image: image.rename(image.with_stem("99"))],
    ids=["edit", "loss", "order"],
)
def test_any_change_to_a_folder_is_noticed(folders, change):
    change(folders.data / "left/2.bmp")
    with pytest.raises(Replaced, match="left has been replaced"):
        look(folders, quiet=True)
    assert "left is no longer" in tc.verify_workspace(None, folders.workspace).faults[0]


def test_an_emptied_folder_is_a_video_that_is_not_at_hand(folders):
    for image in (folders.data / "left").iterdir():
        image.unlink()
    assert len(look(folders).clips) == 2


def test_a_copy_is_hashed_once_by_all_commands_and_damaged_notes_do_no_harm(world, monkeypatch):
    hashed, content_id = [], replaced.content_id
    for module in (replaced, sources):
        monkeypatch.setattr(module, "content_id", lambda path: hashed.append(path) or content_id(path))
    (world.workspace / "sources.json").write_text("{")
    look(world), look(world), tc.verify_workspace(None, world.workspace), world.extract(), look(world)
    assert sorted(hashed) == sorted(world.data.rglob("*.mp4"))


def test_an_overview_of_many_images_glances_and_training_looks_at_each(folders, monkeypatch):
    monkeypatch.setattr(replaced, "_MOST_IMAGES_IN_OVERVIEW", 10)
    look(folders, quiet=True)
    with monkeypatch.context() as patch:
        patch.setattr(replaced, "image_stats", None)
        look(folders, quiet=True)
    change_a_byte(folders.data / "left/2.bmp")
    for quiet in (False, True):
        with pytest.raises(Replaced):
            look(folders, quiet)


def test_a_glance_notices_a_folder_that_was_written_over(folders, monkeypatch):
    monkeypatch.setattr(replaced, "_MOST_IMAGES_IN_OVERVIEW", 10)
    look(folders, quiet=True)
    shutil.copytree(folders.data / "right", folders.data / "left", dirs_exist_ok=True)
    with pytest.raises(Replaced):
        look(folders, quiet=True)
