import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.manifest.datasets import write, write_workbook
from tmask_cache.data.logits_file import read_logits
from tmask_cache.data.matching import match_rows
from tmask_cache.errors import UserError
from tmask_cache.manifest.clips import SCHEMA

CELLS = [["Results"], [], ["File", "Label", "Split", "Logit Blink", "logit-eyes_shut"]]
CELLS += [
    ["z.mp4", "blink", "train", 0, 0],
    ["v\\a.mp4", "blink", "Testing", 2.5, -1],
    ["b", "eyes shut", "test", 0, 3],
]


def clips(videos, labels):
    rows = [{"video": video, "label": label} for video, label in zip(videos, labels, strict=True)]
    return pa.Table.from_pylist(rows, pa.schema([column.with_nullable(True) for column in SCHEMA]))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_a_typed_table_is_read_like_a_manifest(tmp_path, suffix):
    path, delimiter = tmp_path / f"p{suffix}", "," if suffix == ".csv" else "\t"
    write(path, "\n".join(delimiter.join(map(str, row)) for row in CELLS))
    found = read_logits(write_workbook(path, CELLS) if suffix == ".xlsx" else path, ["blink", "eyes shut"])
    assert found.embeddings[match_rows(found, clips(["b.mp4", "v/a.mp4"], ["eyes shut", "blink"]))].tolist() == [
        [0, 3],
        [2.5, -1],
    ]
    with pytest.raises(UserError, match=r"Row 6 of .* has the label 'eyes shut'"):
        match_rows(found, clips(["b.mp4"], ["blink"]))


def top_classes(path, labels, order, **columns):
    """Score a perfect model whose lists follow `order`."""
    videos, classes = [f"{label}.mp4" for label in labels], sorted(labels)
    lists = pa.array([[float(name == label) for name in order] for label in labels], pa.list_(pa.float32(), len(order)))
    metadata = {"tmask_cache": json.dumps({"classes": order})} if columns.pop("named", False) else None
    pq.write_table(pa.table({"video": videos, "logits": lists, **columns}, metadata=metadata), path / "p.parquet")
    found = read_logits(path / "p.parquet", classes)
    return np.array(classes)[found.embeddings[match_rows(found, clips(videos, labels))].argmax(1)].tolist()


NUMBERS = [str(number) for number in range(12)]
NAMES = [f"A{number}" for number in range(12)]


def test_lists_follow_numbered_classes_by_number_and_others_as_text(tmp_path):
    assert top_classes(tmp_path, NUMBERS, NUMBERS) == NUMBERS
    assert top_classes(tmp_path, NAMES, sorted(NAMES)) == NAMES


def test_our_own_files_keep_their_order(tmp_path):
    assert top_classes(tmp_path, NUMBERS, sorted(NUMBERS), named=True) == NUMBERS
    of_a_run = {name: pa.nulls(12, pa.int64()) for name in ("start_frame", "end_frame", "subject", "event")}
    of_a_run |= {"label": NUMBERS, "part": ["test"] * 12, "view": pa.nulls(12, pa.string())}
    assert top_classes(tmp_path, NUMBERS, sorted(NUMBERS), **of_a_run) == NUMBERS


@pytest.mark.parametrize(("labels", "order"), [(NUMBERS, sorted(NUMBERS)), (NAMES, NAMES)])
def test_lists_that_fit_the_other_order_better_are_refused(tmp_path, labels, order):
    with pytest.raises(UserError, match="ambiguous: 2 clips are right in the expected one, and 12 in the other"):
        top_classes(tmp_path, labels, order)
