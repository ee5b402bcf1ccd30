"""`predict`: label a new video with a trained run."""

import zlib
from pathlib import Path

import numpy as np
import torch

from tmask_cache.manifest.footage import stamp
from tmask_cache.predict.labeller import Labeller
from tmask_cache.predict.opening import Opened, open_to_label
from tmask_cache.predict.outputs import Outputs, imported_files, table_name
from tmask_cache.predict.overlay import is_our_overlay, write_overlay
from tmask_cache.predict.segments import Probabilities, Segment
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.predict.source import find_cache, open_source
from tmask_cache.system.destinations import destination
from tmask_cache.system.files import PathLike, digest, user_path
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.progress import log
from tmask_cache.system.records import result
from tmask_cache.video.container import reading


@result
class Predicted:
    segments: list[Segment]
    classes: list[str]
    logits: np.ndarray
    """[windows, classes]. Where the video is one clip: one row, which is what `evaluate` gives that clip."""
    spans: np.ndarray
    """[windows, 2]: each window's first source frame and its last."""
    whole: bool
    """Whether the video was treated as one clip."""
    frames_encoded: int
    out: Path | None
    timeline: Path | None
    overlay: Path | None
    probabilities: Probabilities
    probabilities_file: Path | None


class Session:
    """A model with its settings, loaded once for any number of videos."""

    def __init__(self, opened: Opened, settings: PredictSettings, device: torch.device) -> None:
        self.opened, self.settings, self.card = opened, settings, opened.predictor.card
        self.labeller = Labeller(opened.predictor, device, find_cache(self.card, opened.workspace))
        self._origins = Origins(opened, settings)
        if self.card.temperature is None:
            log.info(f"{self.card.name} had no validation clips, so its confidence is not calibrated.")

    def predict(self, path: Path, outputs: Outputs | None, overlay: Path | None = None) -> Predicted:
        video = open_source(path, self.card, self.settings, self.opened.workspace)
        origin, found = self._origins.of(path), self.labeller.label(path, video, self.settings, overlay is not None)
        slides = found.slides
        if outputs:
            outputs.write(found.segments, found.probabilities, path, self.card, origin)
        if overlay:
            write_overlay(overlay, path, video, self.card.backbone, found.segments, slides.pool, found.probed.masked)
        return Predicted(
            segments=found.segments,
            classes=self.card.classes,
            logits=found.probed.logits,
            spans=slides.pool[[[0, -1]]] if slides.whole else slides.spans,
            whole=slides.whole,
            frames_encoded=found.frames_encoded,
            out=outputs.table if outputs else None,
            timeline=outputs.picture if outputs else None,
            overlay=overlay,
            probabilities=found.probabilities,
            probabilities_file=outputs.arrays if outputs else None,
        )


class Origins:
    """Digests of all that decides a video's segments: the model, the settings and the video's file."""

    def __init__(self, opened: Opened, settings: PredictSettings) -> None:
        weights = opened.predictor.weights.items()
        checksums = {name: zlib.crc32(value.flatten().view(torch.uint8).numpy().data) for name, value in weights}
        deciding = settings.model_dump(exclude={"backbone", "trust_code"})
        card = opened.predictor.card.model_dump(mode="json")
        # Each process measures an earlier run's motion anew, and may round it otherwise.
        self._shared = digest([card | {"typical_motion": bool(card["typical_motion"])}, checksums, deciding])

    def of(self, path: Path) -> str:
        with reading(path):
            return digest([self._shared, stamp(path)])


def predict_video(
    run: PathLike,
    video: PathLike,
    settings: PredictSettings | None = None,
    workspace: PathLike | None = None,
    *,
    out: PathLike | None = None,
    format: str | None = None,
    overlay: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Predicted:
    """Label a video. `out` is the segments' file or folder. Probabilities and a timeline go beside them.

    No workspace is needed. Only with `overwrite` is a file replaced that `predict` did not leave as it is.
    """
    settings = settings or PredictSettings()
    opened, path = open_to_label(run, workspace, settings), user_path(video)
    inputs, outputs = (path, *opened.inputs), None
    if out is not None:
        if user_path(out).is_dir() or not user_path(out).suffix:
            out = user_path(out) / table_name(path.stem, format)
        outputs = Outputs.checked(out, format, inputs, imported_files(opened.workspace), overwrite)
    film = None if overlay is None else destination(overlay, (".mp4",), inputs, is_our_overlay, overwrite)
    return Session(opened, settings, choose_device(device)).predict(path, outputs, film)
