"""Saved frame strips: a few frames of one test clip per view, with the patches that a run's mask kept."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tmask_cache.errors import DamagedFile
from tmask_cache.runs.record import Run
from tmask_cache.system.files import digest
from tmask_cache.system.tensors import load_tensors, save_tensors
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
    save_tensors(_path(workspace, run), arrays, clips=clips)


def load_strips(workspace: Workspace, run: Run) -> list[Strip]:
    """Damaged strips count as absent, so that they are made again."""
    try:
        arrays, (clips,) = load_tensors(_path(workspace, run), "np", "clips")
    except DamagedFile:
        return []
    return [Strip(c[0], c[1], c[2], c[3], arrays["pixels"][n], arrays["keep"][n]) for n, c in enumerate(clips)]
