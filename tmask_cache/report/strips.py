"""Saved frame strips: a few frames of one test clip per view, with the patches that a run's T-Mask kept."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from tmask_cache.errors import UserError
from tmask_cache.runs.record import Run
from tmask_cache.system.files import digest, replacing
from tmask_cache.workspace import Workspace


@dataclass(frozen=True)
class Strip:
    view: str
    label: str
    video: str
    frames: list[int]
    pixels: np.ndarray
    """[frames, height, width, 3], as the backbone saw them."""
    keep: np.ndarray
    """[frames, patches]"""


def _path(workspace: Workspace, run: Run) -> Path:
    return workspace.strips / f"{digest([run.name, run.test_data])}.safetensors"


def save_strips(workspace: Workspace, run: Run, strips: list[Strip]) -> None:
    arrays = {name: np.stack([getattr(strip, name) for strip in strips]) for name in ("pixels", "keep")}
    clips = [[strip.view, strip.label, strip.video, strip.frames] for strip in strips]
    with replacing(_path(workspace, run)) as partial:
        save_file(arrays, partial, {"clips": json.dumps(clips)})


def load_strips(workspace: Workspace, run: Run) -> list[Strip]:
    path = _path(workspace, run)
    if not path.exists():
        return []
    try:
        with safe_open(path, "numpy") as file:
            parts = json.loads(file.metadata()["clips"]), file.get_tensor("pixels"), file.get_tensor("keep")
        return [Strip(clip[0], clip[1], clip[2], clip[3], *arrays) for clip, *arrays in zip(*parts, strict=True)]
    except (SafetensorError, ValueError, LookupError) as error:
        raise UserError(f"{path} is damaged. Delete it, and run `tmask-cache report` again.") from error
