"""`predict`: label a new video with a trained run."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tmask_cache.errors import UserError
from tmask_cache.extract.encoder import Encoder
from tmask_cache.manifest.store import earlier_manifest
from tmask_cache.predict.model import Card
from tmask_cache.predict.opening import open_model
from tmask_cache.predict.outputs import TABLES, is_our_timeline, may_be_our_table, write_segments
from tmask_cache.predict.overlay import is_our_overlay, write_overlay
from tmask_cache.predict.segments import Segment, find_segments
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.predict.source import open_source
from tmask_cache.predict.stream import Labeller
from tmask_cache.predict.windows import edge_seconds, plan_windows
from tmask_cache.system.destinations import destination
from tmask_cache.system.files import PathLike, user_path
from tmask_cache.system.hardware import choose_device, native_precision
from tmask_cache.system.progress import log, progress
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace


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


def predict_video(
    run: PathLike,
    video: PathLike,
    settings: PredictSettings | None = None,
    workspace: PathLike | None = None,
    *,
    out: PathLike | None = None,
    overlay: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Predicted:
    """Label a video with sliding windows. `out` is a CSV or JSON file, and gets a timeline picture beside it.

    No workspace is needed. Only with `overwrite` is a file replaced that `predict` did not leave as it is.
    """
    opened, path, settings = open_model(run, workspace, settings), user_path(video), settings or PredictSettings()
    found, inputs = opened.predictor.card, (path, *opened.inputs)
    table = picture = film = None
    if out is not None:
        table = destination(
            out, TABLES, inputs, lambda t: may_be_our_table(t) and not _imported(t, opened.workspace), overwrite
        )
        picture = destination(table.with_suffix(".png"), (".png",), inputs, is_our_timeline, overwrite)
    if overlay is not None:
        film = destination(overlay, (".mp4",), inputs, is_our_overlay, overwrite)
    where = choose_device(device)
    model = opened.predictor.model(where)

    source = open_source(path, found, settings, opened.workspace)
    slides = plan_windows(source.microseconds, found.sampling, found.clip_seconds, settings)
    seconds, frames = edge_seconds(source.microseconds), len(slides.needed())
    how = "as one clip" if slides.whole else f"in {len(slides.starts):,} windows"
    log.info(f"Labelling {seconds[-1]:,.1f} s {how}, from {frames:,} of its {len(seconds) - 1:,} frames, on {where}.")

    encoder = _load_encoder(found, where, settings.backbone)
    labeller = Labeller(encoder, model)
    with progress("Labelling", frames, "frames") as advance:
        probed = labeller.probe(path, source, slides, film is not None, advance)
    if not np.isfinite(probed.logits).all():
        raise UserError(
            f"The run {found.name} gives logits that are not finite on {path}. Its backbone ran in "
            f"{encoder.identity.precision}: extract with --precision bfloat16 or float32, and train again."
        )
    segments = find_segments(slides, probed.logits, found.classes, seconds)

    if table:
        write_segments(table, segments, path, found.name, overwrite)
    if film:
        write_overlay(film, path, source, encoder.identity, segments, slides.pool, probed.masked)
    spans = slides.pool[[[0, -1]] if slides.whole else slides.starts[:, None] + [0, slides.window - 1]]
    return Predicted(segments, found.classes, probed.logits, spans, slides.whole, frames, table, picture, film)


def _imported(table: Path, workspace: Workspace) -> bool:
    manifest = earlier_manifest(workspace)
    sources = [manifest.source, *(file.path for file in manifest.source_files)] if manifest else []
    return any(source and source.resolve() == table.resolve() for source in sources)


def _load_encoder(run: Card, device: torch.device, backbone: str | None) -> Encoder:
    identity = run.backbone
    if (precision := native_precision(identity.precision, device)) != identity.precision:
        log.info(f"The run's tokens were made in {identity.precision}, which {device} lacks. Using float32.")
    if backbone is None and Path(identity.backbone).is_absolute() and not Path(identity.backbone).is_dir():
        raise UserError(
            f"The run {run.name} was made with the backbone in {identity.backbone}, which is not on this machine. "
            "Copy that folder here and give it as --backbone FOLDER."
        )
    return Encoder.matching(replace(identity, precision=precision), device, backbone)
