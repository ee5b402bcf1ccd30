import csv
import json
import shutil
from collections import Counter
from itertools import pairwise

import av
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from tmask_cache.demo import cabin
from tmask_cache.demo.cabin import render_cabin
from tmask_cache.demo.camera import CAMERAS
from tmask_cache.demo.figure import Driver, perform
from tmask_cache.demo.interior import Backdrop
from tmask_cache.demo.painter import paint
from tmask_cache.demo.recording import Recording
from tmask_cache.errors import UserError

VIEWS = {
    "inner_mirror": "ids_1",
    "a_column_co_driver": "ids_2",
    "ceiling": "ids_3",
    "steering_wheel": "ids_4",
    "a_column_driver": "ids_5",
    "kinect_ir": "kinect_ir",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cabin")
    render_cabin(folder, drivers=3)
    return folder


@pytest.fixture
def copy(root, tmp_path):
    return shutil.copytree(root, tmp_path / "copy")


def table(root, view="inner_mirror", level="midlevel", part=""):
    with (root / "activities_3s" / view / f"{level}.chunks_90{part}.csv").open(newline="") as file:
        return [{k: int(v) if v.isdigit() else v for k, v in row.items()} for row in csv.DictReader(file)]


def decode(path):
    with av.open(path) as container:
        stream = container.streams.video[0]
        assert (stream.codec_context.name, stream.average_rate) == ("h264", 30)
        return np.stack([frame.to_ndarray(format="gray") for frame in container.decode(stream)])


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def interrupt(*_):
    raise KeyboardInterrupt


def test_every_view_has_the_same_events_at_its_own_frame_numbers(root):
    assert "synthetic" in (root / "README.txt").read_text()
    events, first_frames = set(), set()
    for view, suffix in VIEWS.items():
        rows = table(root, view)
        assert all(row["file_id"].startswith(f"vp{row['participant_id']}/") for row in rows)
        assert all(row["file_id"].endswith(f".{suffix}") for row in rows)
        assert all((root / view / f"{row['file_id']}.mp4").is_file() for row in rows)
        run = [row for row in rows if row["participant_id"] == 1]
        assert all(one["frame_end"] == following["frame_start"] for one, following in pairwise(run))
        seconds = np.loadtxt(root / view / f"{run[0]['file_id']}.timestamps")
        assert len(seconds) == run[-1]["frame_end"]
        first_frames.add(run[0]["frame_start"])
        events.add(tuple((r["annotation_id"], r["chunk_id"], r["activity"], seconds[r["frame_start"]]) for r in run))
    assert (len(events), len(first_frames)) == (1, 6)


def test_tables_have_the_columns_of_their_level(root):
    header = "participant_id,file_id,annotation_id,frame_start,frame_end,activity,{}chunk_id"
    for level, extra in (("midlevel", ""), ("tasklevel", ""), ("objectlevel", "object,location,")):
        assert ",".join(table(root, "ceiling", level, ".split_2.val")[0]) == header.format(extra)


def test_splits_divide_the_drivers_and_every_part_has_every_class(root):
    everything = table(root)
    counts = Counter(row["activity"] for row in everything)
    assert len(counts) == 6
    assert max(counts.values()) >= 1.5 * min(counts.values())
    assert sum(row["frame_end"] - row["frame_start"] < 64 for row in everything) == 3
    for split in range(3):
        parts = [table(root, part=f".split_{split}.{part}") for part in ("train", "val", "test")]
        assert sum(map(len, parts)) == len(everything) == 39
        assert sorted(driver for rows in parts for driver in {row["participant_id"] for row in rows}) == [1, 2, 3]
        assert all({row["activity"] for row in rows} == set(counts) for rows in parts)


@pytest.mark.parametrize("view", VIEWS)
def test_calibration_and_frame_numbers_put_the_bottle_where_the_video_shows_it(root, view):
    rng = np.random.default_rng([0, 1])
    run, cameras = Recording.staged(1, rng), {mount.folder: mount.nudged(rng) for mount in CAMERAS}
    world = cameras["inner_mirror"]
    rows = [row for row in table(root, view) if row["participant_id"] == 1]
    stem = root / view / rows[0]["file_id"]
    frames = decode(f"{stem}.mp4")
    assert frames.shape == (rows[-1]["frame_end"], 128, 160)
    record = json.loads(stem.with_name(f"{stem.name}.calibration.json").read_text())
    lens, pose = record["intrinsics"], record["extrinsics"]
    rotation = Rotation.from_quat([pose["rotation"][axis] for axis in "xyzw"])

    row = next(row for row in rows if row["activity"] == "drinking")
    base = run.events[row["annotation_id"] - 1].shapes[-1].end
    in_world = (base - world.centre) @ world.rotation.T
    x, y, z = (rotation.apply(in_world) + [pose["translation"][axis] for axis in "xyz"]).T
    columns = lens["focallength"]["fx"] * x / z + lens["principal_point"]["cx"]
    lines = lens["focallength"]["fy"] * y / z + lens["principal_point"]["cy"]
    assert np.allclose(np.stack([columns, lines], axis=1), cameras[view].project(base)[0])
    times = row["frame_start"] + 2 * np.arange(len(base))
    # Only the bottle is this bright. From some cameras the hand hides it between sips.
    assert np.median(frames[times, lines.round().astype(int), columns.round().astype(int)]) > 240


def test_the_world_is_the_inner_mirror_and_other_poses_vary_by_run(root):
    def translations(view):
        records = [json.loads(path.read_text()) for path in (root / view).glob("*/*.calibration.json")]
        return np.array([list(record["extrinsics"]["translation"].values()) for record in records])

    assert np.array_equal(translations("inner_mirror"), np.zeros((3, 3)))
    assert 0 < np.ptp(translations("ceiling"), axis=0).max() < 0.06


def test_the_background_is_still_but_for_sensor_noise(root):
    corner = decode(next((root / "inner_mirror").glob("vp1/*.mp4")))[:, :16, -16:]
    assert 0.5 < corner.std(axis=0).mean() < 3


def test_unfastening_is_fastening_backwards():
    camera = CAMERAS[0]
    backdrop = Backdrop(camera).seen_by(camera)
    for seed in range(4):
        driver, seconds = Driver.drawn(np.random.default_rng(seed)), np.arange(32 + seed) / 15
        on, off = (
            paint(perform(driver, activity, seconds, np.random.default_rng(seed)), len(seconds), camera, backdrop)
            for activity in ("fastening_seat_belt", "unfastening_seat_belt")
        )
        assert np.array_equal(on, off[::-1])
        assert (np.abs(on[0].astype(int) - on[-1]) > 30).mean() > 0.05


def test_an_interrupted_render_is_redone_to_the_same_bytes(root, copy, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cabin, "write_video", interrupt)
        render_cabin(copy, drivers=4)
    render_cabin(copy, drivers=3)
    assert contents(copy) == contents(root)


def test_only_a_whole_render_of_the_same_seed_is_kept(root, copy, monkeypatch):
    monkeypatch.setattr(cabin, "_render", interrupt)
    render_cabin(copy, drivers=3)
    assert contents(copy) == contents(root)
    next(copy.glob("ceiling/vp2/*.mp4")).unlink()
    with pytest.raises(KeyboardInterrupt):
        render_cabin(copy, drivers=3)
    shutil.copytree(root, copy, dirs_exist_ok=True)
    with pytest.raises(KeyboardInterrupt):
        render_cabin(copy, seed=1, drivers=3)


def test_a_folder_with_other_content_is_refused_untouched(tmp_path):
    video = tmp_path / "inner_mirror" / "real.mp4"
    video.parent.mkdir()
    video.write_bytes(b"mine")
    before = contents(tmp_path)
    with pytest.raises(UserError, match="holds inner_mirror"):
        render_cabin(tmp_path)
    with pytest.raises(UserError, match="is a file"):
        render_cabin(video)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("settings", [{"drivers": 2}, {"drivers": 101}, {"seed": -1}])
def test_impossible_settings_are_refused(tmp_path, settings):
    with pytest.raises(UserError):
        render_cabin(tmp_path, **settings)
