"""Reading a table of pairs, and matching its cameras' clocks. The videos are only described."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from tmask_cache import UserError
from tmask_cache.adapt.checks import paired
from tmask_cache.adapt.cutting import cut
from tmask_cache.adapt.footage import described, synchronised
from tmask_cache.cache.videos import Video
from tmask_cache.manifest.clips import SCHEMA, Manifest
from tmask_cache.manifest.pairs import read_pairs

RATES = {"old": 10, "new": 20}
SECONDS = 20


@pytest.fixture
def aligned(tmp_path):
    videos = {}
    for name, rate in RATES.items():
        (path := tmp_path.resolve() / f"{name}.mp4").touch()
        videos[str(path)] = Video(str(path), rate, 1, "", np.arange(SECONDS * rate) * 10**6 // rate, b"")
    manifest = Manifest(pa.Table.from_pylist([], SCHEMA), "csv", Path("absent"))

    def read(header, old, new, **columns):
        table = tmp_path / "pairs.csv"
        table.write_text(f"video,view,event,{header}\nold.mp4,old,e,{old}\nnew.mp4,new,e,{new}\n")
        rows = paired(read_pairs(table, manifest, None, columns), ["old"])
        return synchronised(described(rows, videos), videos)

    read.videos = videos
    return read


def spans(rows):
    return list(zip(rows["start_seconds"].to_pylist(), rows["end_seconds"].to_pylist(), strict=True))


@pytest.mark.parametrize(
    ("header", "old", "new", "expected"),
    [
        ("offset", "", "", [(0, 20), (0, 20)]),
        ("offset", "0", "2", [(0, 18), (2, 20)]),
        ("offset_seconds", "", "-2.5", [(2.5, 20), (0, 17.5)]),
        ("start_frame,end_frame", "10,30", "100,140", [(1, 3), (5, 7)]),
        ("start_seconds,end_seconds,offset", "1,3,0", "1,3,4", [(1, 3), (5, 7)]),
        ("start_seconds,end_seconds,offset", "1,3,0", "5,7,4", [(1, 3), (5, 7)]),
        ("start_seconds,end_seconds,offset", "1,3,", ",,4", [(1, 3), (5, 7)]),
        ("start_seconds,end_seconds", "1,3", ",", [(1, 3), (1, 3)]),
        ("start_seconds,end_seconds", "0,9", "0,12", [(0, 9), (0, 9)]),
        ("onset_s,offset_s", "1,3", "5,7", [(1, 3), (5, 7)]),
        ("label,part,delay", "a;b,x,0", "#N/A,,1", [(0, 19), (1, 20)]),
    ],
)
def test_spans_come_to_show_the_same_moments(aligned, header, old, new, expected):
    assert spans(aligned(header, old, new)) == expected


@pytest.mark.parametrize(
    ("header", "old", "new", "message"),
    [
        ("offset", "0", "25", "share no moment"),
        ("start_seconds,end_seconds,offset", "5,9,0", "4,8,1", "shifted one way and its offsets the other"),
        ("offset", "0", "soon", "row 3, column 'offset': found 'soon'"),
        ("offset_ms", "0", "500", "must be in seconds"),
        ("ofset", "0", "2", "is this 'offset'"),
        ("start_seconds,end_seconds", "0,9", "2,9", "differ in both start and length"),
        ("subject", "a", "a\nnew.mp4,new,e,a", "row 4: the event 'e' has the view new in row 3 too"),
        ("subject", "a", "a\nnew.mp4,new,,a", "row 4 has no event"),
        ("subject", "a", "a\ngone.mp4,other,e,a", "row 4: 1 videos were not found"),
    ],
)
def test_what_is_unclear_is_refused(aligned, header, old, new, message):
    with pytest.raises(UserError, match=message):
        aligned(header, old, new)


def test_any_header_can_be_named_as_the_offset_and_its_meaning_is_shown(aligned, caplog):
    with caplog.at_level("INFO"):
        assert spans(aligned("Versatz", "0", "2", offset=["Versatz"])) == [(0, 18), (2, 20)]
    assert re.search(r"one moment: 0.00 s of .*old.mp4, 2.00 s of .*new.mp4", caplog.text)


def test_an_activity_that_outlasts_the_training_clips_is_cut_into_even_windows(aligned):
    rows = aligned("offset", "2", "0")
    windows = cut(rows, aligned.videos, 4, lambda row: np.array([row["start_seconds"], 4, 16, row["end_seconds"]]))
    old = [(2, 4), (4, 8), (8, 12), (12, 16), (16, 20)]
    assert spans(windows) == old + [(start - 2, end - 2) for start, end in old]
    assert windows["window"].to_pylist() == [0, 1, 2, 3, 4] * 2
