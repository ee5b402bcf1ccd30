"""A report replaces only what a report wrote."""

import errno
import json
import os
import time
from pathlib import Path

import pytest

from tmask_cache import UserError
from tmask_cache.report.render.folder import INDEX, write_files

A, B = "tables/a.tex", "tables/b.tex"


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.glob("*/*")}


def test_a_forerunners_files_are_replaced_or_removed_unless_edited(tmp_path):
    write_files(tmp_path, {A: b"1", B: b"1", "tables/c.tex": b"1"}, False)
    (tmp_path / B).write_bytes(b"edited")
    (tmp_path / "tables/mine.tex").write_bytes(b"mine")
    write_files(tmp_path, {A: b"2"}, False)
    assert contents(tmp_path) == {A: b"2", B: b"edited", "tables/mine.tex": b"mine"}


@pytest.mark.parametrize("index", ["sound", "absent", b"", b"\xff\0", b"[1]", b"{}", b"null", b'["../tables/a.tex"]'])
def test_a_users_file_is_refused_before_anything_is_written(tmp_path, index):
    write_files(tmp_path, {A: b"1"}, False)
    (tmp_path / A).write_bytes(b"mine")
    if index != "sound":
        (tmp_path / INDEX).unlink() if index == "absent" else (tmp_path / INDEX).write_bytes(index)
    with pytest.raises(UserError, match=r"tables/a\.tex.*--overwrite"):
        write_files(tmp_path, {B: b"2", A: b"2"}, False)
    assert contents(tmp_path) == {A: b"mine"}
    write_files(tmp_path, {A: b"2"}, True)
    assert contents(tmp_path) == {A: b"2"}


def test_a_damaged_index_is_written_anew_where_no_file_would_change(tmp_path):
    write_files(tmp_path, {A: b"1"}, False)
    (tmp_path / INDEX).write_bytes(b"\xff")
    for content in (b"1", b"2"):
        write_files(tmp_path, {A: content}, False)
    assert contents(tmp_path) == {A: b"2"}


def test_the_first_releases_report_is_refreshed_in_place_but_for_a_file_edited_since(tmp_path):
    write_files(tmp_path, {A: b"1", B: b"1"}, False)
    (tmp_path / INDEX).write_text(json.dumps([A, B]))
    os.utime(tmp_path / B, (time.time() + 60,) * 2)
    with pytest.raises(UserError, match=r"replace tables/b\.tex in"):
        write_files(tmp_path, {A: b"2", B: b"2"}, False)
    write_files(tmp_path, {A: b"2"}, False)
    assert contents(tmp_path) == {A: b"2", B: b"1"}


def test_a_report_that_a_full_disk_cut_short_is_finished_without_a_flag(tmp_path, monkeypatch):
    def fill_up(path, content, write=Path.write_bytes):
        if "b.tex" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    write_files(tmp_path, {A: b"1", B: b"1"}, False)
    with monkeypatch.context() as patched, pytest.raises(OSError):
        patched.setattr(Path, "write_bytes", fill_up)
        write_files(tmp_path, {A: b"2", B: b"2"}, False)
    write_files(tmp_path, {A: b"3", B: b"3"}, False)
    assert contents(tmp_path) == {A: b"3", B: b"3"}
