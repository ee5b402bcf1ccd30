import itertools
import random
import shutil

import pytest

from tests.manifest.datasets import stored, write
from tmask_cache.errors import UserError
from tmask_cache.manifest import store
from tmask_cache.manifest.checks import lacking_classes_note
from tmask_cache.manifest.importing import import_csv

CLIPS = "video,label,part\na.mp4,x,train\nb.mp4,x,test\n"


@pytest.fixture
def study(tmp_path):
    write(tmp_path / "study/data/a.mp4")
    import_csv(write(tmp_path / "study/data/clips.csv", CLIPS), tmp_path / "study/workspace")
    return tmp_path / "study"


def test_no_manifest_names_the_import_commands(tmp_path):
    with pytest.raises(UserError, match=r"import driveact.*import csv.*import folder"):
        stored(tmp_path)


def test_the_workspace_moves_alone(study, tmp_path):
    shutil.move(study / "workspace", tmp_path / "elsewhere")
    assert stored(tmp_path / "elsewhere").path("a.mp4") == study / "data/a.mp4"


def test_the_workspace_moves_with_the_dataset(study, tmp_path):
    moved = study.rename(tmp_path / "moved")
    (study / "data").mkdir(parents=True)
    assert stored(moved / "workspace").path("a.mp4") == moved / "data/a.mp4"
    write(moved / "data/clips.csv", CLIPS + "c.mp4,x,val\n")
    assert (
        "1 rows are new or changed, and 0 earlier"
        in import_csv(moved / "data/clips.csv", moved / "workspace").notes[-1]
    )


def test_the_dataset_moves_alone_and_is_imported_again(study, tmp_path):
    moved = (study / "data").rename(tmp_path / "moved")
    assert len(stored(study / "workspace").table) == 2
    assert f"its root is now {moved}." in import_csv(moved / "clips.csv", study / "workspace").notes[-1]
    assert stored(study / "workspace").root == moved


def test_another_dataset_needs_replace(study):
    other = write(study / "data/other.csv", CLIPS.replace("x", "y"))
    with pytest.raises(UserError, match=r"another dataset.*--replace"):
        import_csv(other, study / "workspace")
    assert stored(study / "workspace").table["label"].to_pylist() == ["x", "x"]
    import_csv(other, study / "workspace", replace=True)
    assert stored(study / "workspace").table["label"].to_pylist() == ["y", "y"]


def test_a_damaged_manifest_is_never_read_as_other_clips(study):
    path, good = study / "workspace/manifest.parquet", stored(study / "workspace")
    content, rng, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(400):
        damaged = bytearray(content)
        damaged[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            assert stored(study / "workspace") == good
        except UserError:
            refused += 1
    assert refused > 50
    path.write_bytes(content[:-20])
    with pytest.raises(UserError, match=r"damaged.*--replace"):
        stored(study / "workspace")
    import_csv(study / "data/clips.csv", study / "workspace", replace=True)
    assert stored(study / "workspace") == good


def test_another_format_version_is_refused(study, monkeypatch):
    monkeypatch.setattr(store, "VERSION", 0)
    with pytest.raises(UserError, match="format version 1"):
        stored(study / "workspace")


def test_classes_that_a_view_lacks_are_stated_for_every_split(tmp_path):
    lines = [
        f"{view}{label}{part}.mp4,{label},{view},{split},{part}"
        for view, label, split, part in itertools.product(("front", "side"), "ab", (0, 1), ("train", "test"))
        if (view, label, split, part) != ("side", "b", 1, "test")
    ]
    notes = import_csv(write(tmp_path / "a.csv", "\n".join(["video,label,view,split,part", *lines])), tmp_path).notes
    note = lacking_classes_note(stored(tmp_path), "default")
    assert note in notes and "classes: side in split 1 (b)." in note
    assert lacking_classes_note(stored(tmp_path), "default", splits=[0]) is None


def test_a_view_named_as_the_papers_is_the_default_to_train_on(study, tmp_path):
    assert stored(study / "workspace").default_train_view is None
    import_csv(write(tmp_path / "a.csv", "video,label,view,part\na.mp4,x,nir_front_top,train\n"), tmp_path)
    manifest = stored(tmp_path)
    assert (manifest.default_train_view, manifest.absent_views, manifest.separate_downloads) == (
        "nir_front_top",
        (),
        False,
    )
