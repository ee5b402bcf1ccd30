"""A workspace of hand-made sources, and records of them as format 1 has them."""

from dataclasses import replace

import numpy as np
from PIL import Image

import tmask_cache as tc
from tests.worlds import World
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.videos import Videos, write_videos
from tmask_cache.extract import ranges


def write_images(folder, frames, suffix="png"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{number}.{suffix}")


def moving_square(label, background=50, square=200, dtype=np.uint8, frames=8):
    values = np.full((frames, 28, 28), background, dtype)
    for step, frame in enumerate(values):
        frame[8:16, step % 20 : step % 20 + 8] = square
    return values[::-1] if label == "left" else values


def thermal_levels(part, view):
    background, square = (1000, 2000) if view == "side" else (7900, 9000 if part == "test" else 8200)
    return {"background": background, "square": square, "dtype": np.uint16}


def imported(root, backbone, rows, header="video,label,part", **options):
    world = World(root, backbone)
    world.data.mkdir(exist_ok=True)
    world.csv.write_text("\n".join([header, *rows]) + "\n")
    tc.import_csv(world.csv, world.workspace, replace=True, **options)
    return world


def image_study(root, backbone, levels=lambda part, view: {}, views=("front",)):
    """A folder of images for each view, part and class. Only the first view has more than test clips."""
    rows = []
    for place, view in enumerate(views):
        for number, part in enumerate(("train", "val", "test") if not place else ("test",)):
            for label in ("left", "right"):
                frames = np.roll(moving_square(label, **levels(part, view)), 3 * place + number, 1)
                write_images(root / "data" / f"{view}-{part}-{label}", frames)
                rows.append(f"{view}-{part}-{label},{label},{part},{view}")
    return imported(root, backbone, rows, "video,label,part,view")


def extract_with_the_whole_range(world, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ranges, "is_deep", lambda video: False)
        as_released(world.extract().cache)


def as_released(cache):
    """Drop what format 1 did not record."""
    layout = Layout.read(cache)
    write_videos(layout.videos, [replace(video, reading=None) for video in Videos(layout.videos).values()])
    replace(layout, identity=replace(layout.identity, grey_ranges=None), measured_on={}).write()
