"""Dry runs that have no time to read every video. The oracle is one that has."""

import os

import pytest

import tmask_cache as tc
from tests.video.videos import make_video
from tmask_cache.extract import estimate, sources


@pytest.fixture
def scanned(monkeypatch):
    """No time at all, and the files that are read nonetheless."""
    files, content_id = [], sources.content_id
    monkeypatch.setattr(estimate, "_READING_SECONDS", 0)
    monkeypatch.setattr(estimate, "_FEWEST_READ", 2)
    monkeypatch.setattr(sources, "cores", lambda: 1)
    monkeypatch.setattr(sources, "content_id", lambda path: files.append(path) or content_id(path))
    return files


def dry_run(workspace, backbone, **settings):
    settings = tc.ExtractSettings(backbone=backbone, image_size=56, frames=4, precision="float32", **settings)
    return tc.extract_tokens(settings, workspace, dry_run=True)


@pytest.mark.parametrize("spans", ["start_frame,end_frame", "start_seconds,end_seconds"])
def test_spans_of_unread_videos_of_any_length_are_counted_exactly(tmp_path, backbone, scanned, monkeypatch, spans):
    unit, rows = 25 if "frame" in spans else 1, [f"video,label,part,{spans}"]
    for seconds in range(2, 8):
        make_video(tmp_path / f"{seconds}.mp4", 25 * seconds + 5, fps=25)
        rows += [f"{seconds}.mp4,a,train,{start * unit},{(start + 2) * unit}" for start in range(seconds - 1)]
    (tmp_path / "clips.csv").write_text("\n".join(rows))
    tc.import_csv(tmp_path / "clips.csv", tmp_path / "workspace")
    quick = dry_run(tmp_path / "workspace", backbone, augment=1)
    assert (len(scanned), quick.estimated_videos) == (2, 4)
    monkeypatch.setattr(estimate, "_READING_SECONDS", 600)
    exact = dry_run(tmp_path / "workspace", backbone, augment=1)
    assert (exact.frames_needed, exact.estimated_videos) == (quick.frames_needed, 0)


def test_an_estimate_says_so_and_still_finds_missing_files_and_impossible_clips(fresh_world, scanned):
    shown = fresh_world.cli("extract", "--backbone", fresh_world.backbone, "--image-size", 56, "--dry-run")
    assert shown.stdout.startswith("About ") and "6 videos were not read" in shown.stderr
    (fresh_world.data / "side/s4.mp4").unlink()
    fresh_world.edit_manifest(lambda text: text.replace(",138,148,", ",138,900000000,"))
    with pytest.raises(tc.UserError) as raised:
        dry_run(fresh_world.workspace, fresh_world.backbone)
    assert str(raised.value).count("holds 148 frames") == 7 and "s4.mp4 is missing" in str(raised.value)


def test_unchanged_files_and_further_names_of_a_file_are_not_read(world, scanned):
    assert dry_run(world.workspace, world.backbone).frames_needed == 0
    world.extract()
    scanned.clear()
    video = make_video(world.data / "new.mp4", 13)
    for number in range(9):
        os.link(video, world.data / f"{number}.mp4")
    world.edit_manifest(lambda text: text + "".join(f"{n}.mp4,left,front,s0,train,0,13,e{n}\n" for n in range(9)))
    done = dry_run(world.workspace, world.backbone)
    assert (len(scanned), done.estimated_videos, done.frames_needed) == (1, 0, 4)
