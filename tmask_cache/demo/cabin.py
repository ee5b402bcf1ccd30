"""A small synthetic dataset in Drive&Act's folder layout."""

import csv
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tmask_cache.demo.camera import CAMERAS, PinholeCamera
from tmask_cache.demo.interior import Backdrop
from tmask_cache.demo.recording import CHUNK_FRAMES, Recording, write_video
from tmask_cache.errors import UserError, some
from tmask_cache.system.files import clear_partials, replacing, write_json
from tmask_cache.system.progress import log, progress

MIN_DRIVERS, MAX_DRIVERS = 3, 100
SPLITS = 3

# Raise this when the same seed comes to give other files, so that older renders are redone.
_VERSION = 1
_MARKER = "synthetic-cabin.json"
_ANNOTATIONS = "activities_3s"
_README = """\
This data is synthetic: a drawn figure in a drawn cabin, rendered by `tmask-cache demo`.
It has the folder layout of Drive&Act and none of its content. Accuracy on it says nothing about accuracy on Drive&Act.
"""

# For each mid-level activity: its task, then its object-level activity, object and location.
_LABELS = {
    "sitting_still": ("drive", "interacting", "steering_wheel", "front_area"),
    "reading_newspaper": ("read_write_newspaper", "interacting", "newspaper", "front_area"),
    "drinking": ("eat_drink", "interacting", "bottle", "head"),
    "talking_on_phone": ("work", "interacting", "phone", "head"),
    "fastening_seat_belt": ("use_seat_belt", "closing", "seatbelt", "lap"),
    "unfastening_seat_belt": ("use_seat_belt", "opening", "seatbelt", "lap"),
}
_LEVELS = ("midlevel", "tasklevel", "objectlevel")

_Row = dict[str, int | str]


def render_cabin(root: Path, seed: int = 0, drivers: int = 10) -> None:
    """Render 13 clips of each driver, from six cameras, into `root`, unless that very render is already there."""
    if not MIN_DRIVERS <= drivers <= MAX_DRIVERS:
        raise UserError(f"The synthetic cabin takes {MIN_DRIVERS} to {MAX_DRIVERS} drivers, not {drivers}.")
    if seed < 0:
        raise UserError(f"The seed is {seed}. Give 0 or more.")
    root = root.absolute()
    wanted = {"version": _VERSION, "seed": seed, "drivers": drivers}
    if _earlier_render(root) == {**wanted, "bytes": _sizes(root)}:
        log.info(f"The synthetic cabin in {root} is already rendered.")
        return
    # The marker claims the folder now, and lists the files only once all are written.
    write_json(root / _MARKER, wanted)
    for folder in _folders(root):
        if folder.exists():
            shutil.rmtree(folder)
    (root / "README.txt").write_text(_README, encoding="utf-8")
    _render(root, seed, drivers)
    write_json(root / _MARKER, {**wanted, "bytes": _sizes(root)})


def _folders(root: Path) -> list[Path]:
    return [root / _ANNOTATIONS, *(root / camera.folder for camera in CAMERAS)]


def _sizes(root: Path) -> dict[str, int]:
    files = (path for folder in _folders(root) for path in sorted(folder.glob("*/*")) if path.is_file())
    return {path.relative_to(root).as_posix(): path.stat().st_size for path in files}


def _earlier_render(root: Path) -> Any:
    """What the marker in `root` says, if anything. A folder that holds something else is refused."""
    if root.exists() and not root.is_dir():
        raise UserError(f"{root} is a file, and the synthetic cabin needs a folder. Choose a new or empty one.")
    clear_partials(root, _MARKER)
    try:
        return json.loads((root / _MARKER).read_bytes())
    except (FileNotFoundError, ValueError):
        if found := sorted(path.name for path in root.glob("*")):
            raise UserError(
                f"{root} holds {some(found)}, and no readable {_MARKER} to show that it is a synthetic cabin. "
                "Nothing was overwritten. Choose a new or empty folder."
            ) from None
        return None


def _render(root: Path, seed: int, drivers: int) -> None:
    backdrops = [Backdrop(mount) for mount in CAMERAS]
    tables: dict[tuple[str, str], list[_Row]] = {(mount.folder, level): [] for mount in CAMERAS for level in _LEVELS}
    with progress("Rendering the synthetic cabin", drivers * len(CAMERAS), "videos") as advance:
        for participant in range(1, drivers + 1):
            rng = np.random.default_rng([seed, participant])
            run = Recording.staged(participant, rng)
            cameras = [mount.nudged(rng) for mount in CAMERAS]
            # Cameras start at different moments, so an event has other frame numbers in each view.
            leads = rng.choice(np.arange(2, 40), len(cameras), replace=False).tolist()
            for camera, backdrop, lead in zip(cameras, backdrops, leads, strict=True):
                stem = root / camera.folder / run.file_id(camera)
                write_json(Path(f"{stem}.calibration.json"), camera.calibration(world=cameras[0]))
                Path(f"{stem}.timestamps").write_text(run.timestamps(lead), encoding="utf-8")
                frames = run.film(camera, backdrop.seen_by(camera), lead)
                write_video(Path(f"{stem}.mp4"), frames, camera.noise_levels, rng)
                for level in _LEVELS:
                    tables[camera.folder, level] += _rows(run, camera, lead, level)
                advance(1)
    for (view, level), rows in tables.items():
        stem = root / _ANNOTATIONS / view / f"{level}.chunks_{CHUNK_FRAMES}"
        _write_table(Path(f"{stem}.csv"), rows)
        for split in range(SPLITS):
            for part, members in _parts(drivers, split).items():
                chosen = [row for row in rows if row["participant_id"] in members]
                _write_table(Path(f"{stem}.split_{split}.{part}.csv"), chosen)


def _rows(run: Recording, camera: PinholeCamera, lead_frames: int, level: str) -> Iterator[_Row]:
    end = lead_frames
    for number, event in enumerate(run.events, start=1):
        start, end = end, end + event.frames
        task, handling, thing, location = _LABELS[event.activity]
        labels = {
            "midlevel": {"activity": event.activity},
            "tasklevel": {"activity": task},
            "objectlevel": {"activity": handling, "object": thing, "location": location},
        }
        for chunk, first in enumerate(range(start, end, CHUNK_FRAMES)):
            yield {
                "participant_id": run.participant,
                "file_id": run.file_id(camera),
                "annotation_id": number,
                "frame_start": first,
                "frame_end": min(first + CHUNK_FRAMES, end),
                **labels[level],
                "chunk_id": chunk,
            }


def _parts(drivers: int, split: int) -> dict[str, list[int]]:
    """The drivers of each part. No driver is tested in two splits."""
    tested, validated = drivers // SPLITS, max(1, drivers // 6)
    order = np.roll(np.arange(1, drivers + 1), -split * tested).tolist()
    return {"test": order[:tested], "val": order[tested : tested + validated], "train": order[tested + validated :]}


def _write_table(path: Path, rows: list[_Row]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        table.writeheader()
        table.writerows(rows)
