import json
import os
import random
import shlex

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from tests.manifest.datasets import imported, rows, said, stored, write
from tmask_cache.cli.main import app
from tmask_cache.errors import UserError
from tmask_cache.manifest.importing import import_csv
from tmask_cache.system.files import digest


def people(numbers, header="video,label,subject"):
    return "\n".join([header, *(f"{n}{label}.mp4,{label},p{n}" for n in numbers for label in "abc")])


def parts(manifest):
    return set(rows(manifest.table, "video", "split", "part"))


@pytest.mark.parametrize("seed", range(6))
def test_shuffled_rows_give_the_same_table(tmp_path, seed):
    rng, folds = random.Random(seed), (None, 3)[seed % 2]
    header, *lines = people(range(8)).splitlines()
    lines += rng.choices(lines, k=5)
    before = imported(tmp_path, "\n".join([header, *lines]), folds=folds)
    rng.shuffle(lines)
    assert imported(tmp_path, "\n".join([header, *lines]), folds=folds).table == before.table
    assert parts(imported(tmp_path / "fresh", "\n".join([header, *lines]), folds=folds)) == parts(before)


def test_rows_that_stay_keep_their_order_among_new_ones(tmp_path):
    imported(tmp_path, "video,label,part\n" + "".join(f"{name},x,train\n" for name in "abcd"))
    manifest = imported(tmp_path, "video,label,part\n" + "".join(f"{name},x,train\n" for name in "dzcay"))
    assert "".join(manifest.table["video"].to_pylist()) == "azcdy"


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize("header", ["video,label,subject", "video,label,event", "video,label,remark"])
def test_clips_keep_their_parts_as_others_come_and_go(tmp_path, folds, header):
    numbers = random.Random(0).sample(range(100), 16)
    before = imported(tmp_path, people(numbers[:4], header), folds=folds, seed=3)
    for count in range(5, 17):
        after = imported(tmp_path, people(numbers[:count], header), folds=folds)
        assert parts(before) < parts(after)
        before = after
    fresh = imported(tmp_path / "fresh", people(numbers, header), folds=folds)
    for split in range(folds or 1):
        assert len(after.select("default", split, parts=["test"])) == len(
            fresh.select("default", split, parts=["test"])
        )
    assert parts(imported(tmp_path, people(numbers[1:], header), folds=folds)) < parts(after)
    assert parts(imported(tmp_path, people(numbers, header), folds=folds, seed=0)) == parts(fresh)


def test_a_person_keeps_the_part_when_the_videos_are_renamed(tmp_path):
    before = imported(tmp_path, people(range(1, 10)))
    after = imported(tmp_path, people(range(10)).replace(".mp4", ".mkv"))
    assert set(rows(before.table, "subject", "part")) < set(rows(after.table, "subject", "part"))


@pytest.mark.parametrize("folds", [None, 3])
@pytest.mark.parametrize("moved", ["films/{0}/{1}.mkv,{0}", "new {0}/{0}{1}.mp4,new {0}"])
def test_videos_keep_their_parts_in_another_folder(tmp_path, moved, folds):
    def table(row, count):
        return "\n".join(["video,label", *(row.format(label, n) for n in range(count) for label in "ab")])

    before = imported(tmp_path, table("{0}/" + moved.split("/")[-1].split(".")[0] + ".mp4,{0}", 15), folds=folds)
    after = imported(tmp_path, table(moved, 17), folds=folds)
    for split in range(folds or 1):
        assert after.select("default", split)["part"][:30].equals(before.select("default", split)["part"])


def test_removing_every_test_person_names_the_way_to_new_ones(tmp_path):
    tested = imported(tmp_path, people(range(6))).select("default", 0, parts=["test"])["subject"].to_pylist()
    assert "Another --seed" in said(imported(tmp_path, people(n for n in range(6) if f"p{n}" not in tested)))


def test_a_person_named_in_a_videos_first_row_only_stays_in_one_part(tmp_path):
    lines = [f"{n}.mp4,x,{f'p{n // 2}' * (start == 0)},{start},{start + 1}" for n in range(20) for start in range(3)]
    manifest = imported(tmp_path, "\n".join(["video,label,subject,start_s,end_s", *lines]))
    assert len({(int(video[:-4]) // 2, part) for video, part in rows(manifest.table, "video", "part")}) == 10


def test_a_new_subject_column_ends_the_leak_and_says_so(tmp_path):
    imported(tmp_path, people(range(10), "video,label,remark"))
    manifest = imported(tmp_path, people(range(10)))
    assert len(set(rows(manifest.table, "subject", "part"))) == 10
    assert "were in different parts, and so were drawn anew" in said(manifest)


def test_folds_and_the_rate_are_kept_unless_replaced(tmp_path):
    before = imported(tmp_path, people(range(6)), folds=3, video_fps=12)
    import_csv(write(tmp_path / "clips.csv", people(range(7))), tmp_path / "workspace")
    after = stored(tmp_path / "workspace")
    assert parts(before) < parts(after) and after.video_fps == 12
    assert imported(tmp_path, people(range(7))).splits("default") == [0]


def test_a_class_that_kept_parts_leave_untrained_names_the_way_out(tmp_path):
    tested = imported(tmp_path, people(range(6))).select("default", 0, parts=["test"])["subject"][0]
    with pytest.raises(UserError, match="--seed 1 draws new ones"):
        imported(tmp_path, people(range(6)) + f"\nz.mp4,z,{tested}")


@pytest.mark.parametrize("folds", [None, 3])
def test_a_manifest_of_the_first_release_keeps_its_parts(tmp_path, folds):
    before, path = imported(tmp_path, people(range(1, 9)), seed=4, folds=folds), tmp_path / "workspace/manifest.parquet"
    table = pq.read_table(path)
    about = json.loads(table.schema.metadata[b"tmask_cache"])
    for key in ("digest", "draw", "video_fps", "source_files", "command"):
        del about[key]
    pq.write_table(table.replace_schema_metadata({"tmask_cache": json.dumps(about | {"digest": digest(about)})}), path)
    write(tmp_path / "clips.csv", "edited")
    assert stored(path.parent).edited_sources() == []
    assert parts(before) < parts(imported(tmp_path, people(range(9)), seed=4, folds=folds))


def test_an_edited_table_is_mentioned_once_with_a_command_that_runs(tmp_path, monkeypatch):
    notes = []
    monkeypatch.setattr("tmask_cache.manifest.store.log.warning", notes.append)
    text = people(range(6), "video,label,who's it")
    imported(tmp_path / "my study", text, seed=2, folds=3, columns={"subject": "who's it"}, video_fps=5)
    study = (tmp_path / "my study").rename(tmp_path / "moved study")
    os.utime(study / "clips.csv", (0, 0))
    assert stored(study / "workspace").edited_sources() == notes == []
    write(study / "clips.csv", text.replace("0a.mp4,a", "0a.mp4,b"))
    before = stored(study / "workspace")
    assert before.edited_sources() == stored(study / "workspace").edited_sources() == [study / "clips.csv"]
    (note,) = notes
    assert CliRunner().invoke(app, shlex.split(note.partition("run: tmask-cache")[2])).exit_code == 0
    after = stored(study / "workspace")
    assert (after.edited_sources(), after.table["label"][0].as_py(), after.video_fps) == ([], "b", 5)
    assert parts(after) == parts(before)
    (study / "clips.csv").unlink()
    assert after.edited_sources() == []
