import csv

import av
import pytest

from tests import worlds


def read_frames(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.fixture(scope="session")
def _with_turned_camera(_extracted, tmp_path_factory):
    """The camera `turned` lies on its side, so the square moves up and down. Only its test clips have labels."""
    world = _extracted.copy(tmp_path_factory.mktemp("turned") / "world")
    for subject in worlds.PARTS:
        frames = [255 - frame.transpose(1, 0, 2).copy() for frame in read_frames(world.data / f"front/{subject}.mp4")]
        worlds.write_video(world.data / f"turned/{subject}.mp4", frames)
        if subject == "s0":
            worlds.write_video(world.data / "turned/late.mp4", [frames[0]] * 15 + frames)
    tested = [line for line in world.csv.read_text().splitlines(True) if line.startswith("front") and ",test," in line]
    world.edit_manifest(lambda text: text + "".join(tested).replace("front", "turned"))
    world.train(probe="tempo", epochs=15, lr=3e-3)
    return world


@pytest.fixture
def world(_with_turned_camera, tmp_path):
    return _with_turned_camera.copy(tmp_path / "world")


@pytest.fixture
def base(world):
    (folder,) = world.workspace.glob("runs/tempo-*")
    return folder


@pytest.fixture
def pairs(world):
    """Writes a table of the front clips of some people, each with its twin from the turned camera."""

    def write(*subjects):
        with world.csv.open() as file:
            rows = [row for row in csv.DictReader(file) if row["view"] == "front" and row["subject"] in subjects]
        lines = [
            "{0}/{subject}.mp4,{0},pair-{event},{start_frame},{end_frame}\n".format(view, **row)
            for row in rows
            for view in ("front", "turned")
        ]
        (world.data / "pairs.csv").write_text("video,view,event,start_frame,end_frame\n" + "".join(lines))
        return world.data / "pairs.csv"

    return write
