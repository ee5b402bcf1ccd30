from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tests.manifest.datasets import imported, stored, timed
from tmask_cache.errors import UserError
from tmask_cache.manifest.importing import store_manifest

CLIPS = [
    {"video": f"{n}.mp4", "label": n % 2, "Person": f"p{n // 2}", "start_frame": n, "end_frame": n + 9 if n else None}
    for n in range(12)
]
COLUMNS = {name: [clip[name] for clip in CLIPS] for name in CLIPS[0]}


@pytest.mark.parametrize(
    "table",
    [
        CLIPS,
        [{name: value for name, value in clip.items() if value is not None} for clip in CLIPS],
        COLUMNS,
        COLUMNS | {"video": list(map(Path, COLUMNS["video"])), "end_frame": np.array(COLUMNS["end_frame"], float)},
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS | {"Person": pa.array(COLUMNS["Person"]).dictionary_encode()}),
    ],
    ids=range(6),
)
def test_every_kind_of_table_gives_the_manifest_of_its_csv(tmp_path, table):
    lines = [",".join(COLUMNS), *(",".join(map(str, clip.values())).replace("None", "") for clip in CLIPS)]
    assert store_manifest(table, tmp_path / "stored", root=tmp_path, folds=3).splits == [0, 1, 2]
    assert stored(tmp_path / "stored").table == imported(tmp_path, "\n".join(lines), folds=3).table


def test_time_spans_are_seconds(tmp_path):
    clip = {"video": "a.mp4", "label": "x", "part": "train", "start": timedelta(seconds=1.5), "end": timedelta(hours=1)}
    store_manifest([clip | {"fps": 12.5}], tmp_path)
    assert stored(tmp_path).video_fps == 12.5
    assert timed(stored(tmp_path)) == [("a.mp4", "x", 1.5, 3600)]


def test_a_table_may_grow_and_another_one_needs_replace(tmp_path):
    store_manifest(CLIPS[:10], tmp_path)
    assert "2 rows are new or changed, and 0 earlier" in store_manifest(CLIPS, tmp_path).notes[-1]
    with pytest.raises(UserError, match="--replace"):
        store_manifest(COLUMNS | {"label": ["x"] * 12}, tmp_path)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (COLUMNS | {"end_frame": [1] * 12}, "the table, row 2, column 'end_frame'"),
        (COLUMNS | {"video": ["a.mp4"] * 12, "part": ["train", "test"] * 6}, "share frames"),
        (COLUMNS | {"label": ["x"]}, "have 1, 12 rows"),
        (COLUMNS | {"label": "x"}, "a value for each clip"),
        (COLUMNS | {"label": [["a", "b"]] * 12}, "several at once"),
        ([], "no labelled clips"),
        ("clips.csv", "use import_csv"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, table, message):
    with pytest.raises(UserError, match=message):
        store_manifest(table, tmp_path)


def test_a_dict_is_no_column_and_bytes_are_ignored(tmp_path):
    with pytest.raises(UserError, match="in a list"):
        store_manifest({"video": {0: "a.mp4"}, "label": {0: "x"}}, tmp_path)
    assert store_manifest(COLUMNS | {"thumbnail": [b"\xff"] * 12}, tmp_path).clips == 12
