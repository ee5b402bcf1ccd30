"""`extract --preview`: what a backbone will see of each view. It loads no model and makes no cache."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tmask_cache.cache.regions import Region
from tmask_cache.cache.settings import Encoding
from tmask_cache.errors import UserError, some
from tmask_cache.extract.job import chosen_clips
from tmask_cache.extract.ranges import apply_ranges
from tmask_cache.extract.regions import apply_regions, resolve_regions
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.extract.sources import identify_all
from tmask_cache.extract.target import first_encoding
from tmask_cache.manifest.clips import Manifest, distinct
from tmask_cache.manifest.sampling import sample_clips
from tmask_cache.manifest.store import load_manifest
from tmask_cache.report.render.plots import house_style, label
from tmask_cache.settings import Sampling
from tmask_cache.system.destinations import destination
from tmask_cache.system.files import PathLike, replacing
from tmask_cache.system.pictures import picture_note, save_picture
from tmask_cache.system.progress import log
from tmask_cache.system.records import result
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.pixels import Picture, Pixels, Resizer, upright
from tmask_cache.video.timeline import Timeline
from tmask_cache.workspace import Workspace

_CLIPS_SHOWN = 4
_MOST_VIEWS = 64
_NOTE = {"content": "preview"}


@result
class Previewed:
    preview: Path
    views: list[str]
    skipped_views: list[str]
    """Those of which no video could be read."""


def preview_views(
    settings: ExtractSettings | None = None,
    workspace: PathLike | None = None,
    *,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Previewed:
    """Draw a frame of each view with its region, and the model's input from a few clips. Default: preview.png."""
    workspace = Workspace(workspace)
    manifest = load_manifest(workspace)
    settings = resolve_regions(manifest, settings or ExtractSettings())
    encoding = first_encoding(workspace, settings)
    path = destination(out or workspace.root / "preview.png", (".png",), [workspace.caches], _is_ours, overwrite)
    views = manifest.view_names(settings.view)
    if len(views) > _MOST_VIEWS:
        raise UserError(f"A preview shows up to {_MOST_VIEWS} views, and there are {len(views):,}. Choose with --view.")
    clips = chosen_clips(manifest, settings)
    chosen = {view: _examples(manifest, clips.filter(pc.equal(clips["view"], view))) for view in views}
    found = {view: _pictures(workspace, manifest, examples, encoding) for view, examples in chosen.items()}
    shown, skipped = {view: one for view, one in found.items() if one}, [view for view in found if not found[view]]
    if not shown:
        raise UserError(f"No video of {some(skipped)} can be read in {manifest.root}, so there is nothing to show.")
    if skipped:
        log.info(f"Skipping {some(skipped)}: none of their clips can be read.")
    with house_style(), replacing(path) as partial:
        save_picture(partial, _figure(shown, encoding), _NOTE)
    return Previewed(path, list(shown), skipped)


def _is_ours(path: Path) -> bool:
    return picture_note(path) == _NOTE


def _examples(manifest: Manifest, clips: pa.Table) -> pa.Table:
    """A few clips from all over a view. A region is a choice, so test clips are shown only if there are no others."""
    at_hand = [name for name in distinct(clips["video"]) if manifest.path(name).exists()]
    clips = clips.filter(pc.is_in(clips["video"], pa.array(at_hand, pa.string())))
    untested = clips.filter(pc.not_equal(clips["part"], "test"))
    clips = untested if len(untested) else clips
    return clips.take(np.linspace(0, len(clips) - 1, min(len(clips), _CLIPS_SHOWN)).astype(int))


def _pictures(workspace: Workspace, manifest: Manifest, clips: pa.Table, encoding: Encoding) -> list[Picture]:
    """Each clip's middle frame, read as `extract` reads it."""
    paths = {name: manifest.path(name) for name in distinct(clips["video"])}
    videos, unreadable = identify_all(paths, {}, manifest.video_fps)
    for cause in unreadable.values():
        log.info(cause)
    videos = apply_regions(manifest, apply_ranges(workspace, manifest, videos, {}, []).videos, encoding.regions)
    pictures: list[Picture] = []
    for name, video in videos.items():
        rows = clips.filter(pc.equal(clips["video"], name))
        spans, _ = sample_clips(rows, {name: video.microseconds}, Sampling())
        middles = np.delete((spans.starts + spans.ends) // 2, list(spans.faults))
        with FrameReader(paths[name], Timeline.of(video)) as reader:
            pictures += reader.read(np.unique(middles).tolist())
    return pictures


def _figure(views: dict[str, list[Picture]], encoding: Encoding) -> Figure:
    figure = Figure((3 + 2 * _CLIPS_SHOWN, 2.4 * len(views)), layout="constrained")
    rows = figure.subplots(len(views), 1 + _CLIPS_SHOWN, squeeze=False, width_ratios=[1.5] + [1] * _CLIPS_SHOWN)
    resize, size = Resizer(encoding.image_size, encoding.fit), encoding.image_size
    for (view, pictures), (whole, *squares) in zip(views.items(), rows, strict=True):
        _draw_frame(whole, view, upright(pictures[0]), pictures[0].region)
        for axes in squares:
            axes.set_axis_off()
        for axes, picture in zip(squares, pictures, strict=False):
            axes.imshow(resize(picture), interpolation="nearest" if size <= 300 else "antialiased")
        squares[0].set_title(f"The model's input: {size} px, {encoding.fit}", loc="left")
    return figure


def _draw_frame(axes: Axes, view: str, frame: Pixels, region: Region | None) -> None:
    """On axes in fractions of the frame, from which a region can be read."""
    height, width, _ = frame.shape
    axes.imshow(frame, extent=(0, 1, 1, 0), aspect=height / width)
    axes.set(title=f"{label(view)} ({width}x{height})", xticks=np.linspace(0, 1, 5), yticks=np.linspace(0, 1, 5))
    if region:
        axes.add_patch(Rectangle(region[:2], *region[2:], fill=False, edgecolor="#ff7f0e", linewidth=2))
