"""`adapt`: a run labels its own camera's side of synchronised footage, and a new run learns the other sides."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import softmax

from tmask_cache.adapt.checks import check_footage, paired
from tmask_cache.adapt.cutting import cut, search_with
from tmask_cache.adapt.footage import BOUNDS, described, synchronised
from tmask_cache.adapt.plan import AdaptationPlan
from tmask_cache.cache.videos import Video
from tmask_cache.data.clip_set import locate_clips
from tmask_cache.data.clips import CachedClips
from tmask_cache.data.rates import rate_fault
from tmask_cache.errors import UserError, some
from tmask_cache.extract.job import extract_tokens
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.extract.sources import identify_all
from tmask_cache.manifest.clips import SCHEMA, distinct, flags
from tmask_cache.manifest.columns import Columns
from tmask_cache.manifest.draft import finished, with_column
from tmask_cache.manifest.pairs import read_pairs
from tmask_cache.runs.current import Present
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.predictions import vector_column
from tmask_cache.runs.record import Run, load_run, run_workspace
from tmask_cache.settings import Compute
from tmask_cache.system.files import PathLike, digest, user_path
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.memory import Budget
from tmask_cache.system.progress import log
from tmask_cache.train.cache_plan import clip_lengths
from tmask_cache.train.execution import execute_one
from tmask_cache.train.loading import load_probe
from tmask_cache.train.model import Model
from tmask_cache.train.scoring import apply_models
from tmask_cache.train.tensorboard import require_tensorboard

# No table can name this task, since a cell has no line breaks.
_TASK = "\npairs"


def adapt_run(
    run: PathLike,
    pairs: PathLike,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    root: PathLike | None = None,
    columns: Columns | None = None,
    cache: str | None = None,
    tensorboard: bool = False,
) -> Run:
    """Train a run again with other cameras' unlabelled footage, and score it. A finished run is reused.

    `pairs` is a table with `video`, `view` and `event`. Its paths start from `root`, or else from its folder.
    """
    base, compute = load_run(run, workspace), compute or Compute()
    if tensorboard:
        require_tensorboard()
    if base.kind != "probe":
        raise UserError(f"The run {base.name} is {base.kind}. Give a run of `tmask-cache train-probe`.")
    device, present = choose_device(compute.device), Present(run_workspace(base, workspace))
    model, data = load_probe(base, device), present.trained_on(base, cache)

    rows = read_pairs(user_path(pairs), data.manifest, None if root is None else user_path(root), columns or {})
    rows = paired(rows, data.train_views)
    videos = _identified(rows, data)
    rows = synchronised(described(rows, videos), videos).sort_by([("event", "ascending"), ("view", "ascending")])
    check_footage(rows, data)
    identity = _identity(base, rows, data)

    def holding(clips: pa.Table) -> CachedClips:
        """The run's clips, in a cache that has these too."""
        return present.trained_on(base, cache) if _extract(clips, videos, data, compute) else data

    data = holding(_test_clips(identity, data))
    plan = AdaptationPlan(base, identity, data, None)
    if not plan.trained():
        windows = cut(rows, videos, clip_lengths(data)["clip_range"][1], search_with(base, data, device))
        # The run's own side is only scored, which reads fewer frames.
        data = holding(with_column(windows, "part", pa.array(np.where(flags(windows["own"]), "val", "train"))))
        windows = _labelled(windows, base, model, data, Budget.measure(device, compute.memory_gb))
        plan = AdaptationPlan(base, identity, data, windows)
    return execute_one(plan, device, compute.memory_gb, tensorboard)


def _identified(rows: pa.Table, data: CachedClips) -> dict[str, Video]:
    manifest = data.manifest
    paths = {name: manifest.path(name) for name in distinct(rows["video"])}
    videos, unreadable = identify_all(paths, data.cache.videos, manifest.video_fps)
    if unreadable:
        listed = some(unreadable.values(), 20, "\n  ")
        raise UserError(f"{len(unreadable):,} videos cannot be read:\n  {listed}\nMend them, or remove their events.")
    # An offset needs every video's rate, as a span in seconds does.
    matched = with_column(rows, "end_seconds", pa.repeat(1.0, len(rows))) if rows["offset"].to_numpy().any() else rows
    if fault := rate_fault(data.workspace, manifest, matched, videos):
        raise UserError(f"{fault} this command again.")
    return videos


def _identity(base: Run, rows: pa.Table, data: CachedClips) -> RunIdentity:
    """The last epoch is kept, since the validation clips are of the old camera and may be among the pairs."""
    views = distinct(rows["view"].filter(~flags(rows["own"])))
    scored = data.scored_views(base.identity.test_view)
    further = [view for view in views if view in data.manifest.views and view not in scored]
    events = rows.group_by("event", use_threads=False).aggregate(
        [(n, "list") for n in ("view", "content", *BOUNDS[:2])]
    )
    return base.identity.changed(
        kind="adapted",
        adapted_view=views,
        adapted_pairs=digest(sorted(map(repr, events.drop_columns("event").to_pylist())))[:16],
        keep_epoch="last",
        test_view=[*scored, *further] if further else base.identity.test_view,
    )


def _test_clips(identity: RunIdentity, data: CachedClips) -> pa.Table:
    """Of the new cameras, as far as their videos are at hand."""
    clips = data.clips(identity.adapted_view, ["test"])
    at_hand = [name for name in distinct(clips["video"]) if data.manifest.path(name).exists()]
    return clips.filter(pc.is_in(clips["video"], pa.array(at_hand, pa.string())))


def _extract(clips: pa.Table, videos: Mapping[str, Video], data: CachedClips, compute: Compute) -> bool:
    """Encode the clips' frames that the cache lacks. Returns whether there were any."""
    clips, held, manifest = finished(clips), data.cache.videos, data.manifest
    located, _ = locate_clips(clips, data.cache, data.sampling)
    needed, cached = located.cached_frames(flags(pc.equal(located.table["part"], "train")))
    replaced = any(
        name in held and held[name].id != videos[name].id for name in videos.keys() & distinct(clips["video"])
    )
    if len(located) == len(clips) and (needed == cached).all() and not replaced:
        return False
    for name, value in (("task", _TASK), ("split", 0)):
        clips = clips.set_column(SCHEMA.get_field_index(name), SCHEMA.field(name), pa.repeat(value, len(clips)))
    # With the manifest's own rows, so that a camera's grey range is the one that `extract` would measure.
    extended = replace(manifest, table=pa.concat_tables([manifest.table, clips]))
    settings = ExtractSettings(cache=str(data.cache.path), task=_TASK, view=tuple(distinct(clips["view"])))
    settings = settings.changed(**data.sampling.given())
    extract_tokens(settings, data.workspace.root, compute, manifest=extended)
    return True


def _labelled(windows: pa.Table, base: Run, model: Model, data: CachedClips, budget: Budget) -> pa.Table:
    """With the `logits`, `label` and `confidence` that the run gives each window, as the mean of its own cameras."""
    own, number = flags(windows["own"]), windows["window"].to_numpy()
    (outputs,) = apply_models(
        base, [model], data, locate_clips(windows.filter(own), data.cache, data.sampling)[0], budget
    )
    logits = np.zeros((number.max() + 1, len(base.classes)))
    np.add.at(logits, number[own], outputs.logits)
    if not np.isfinite(logits).all():
        raise UserError(f"The run {base.name} gives logits that are not finite on the pairs. Train it again.")
    means = logits[number] / np.bincount(number[own])[number, None]
    labels = pa.array(base.classes).take(means.argmax(1))
    log.info(
        f"{base.name} labelled {len(logits):,} windows with {len(distinct(labels)):,} of its {len(base.classes):,} "
        f"classes. {(~own).sum():,} clips of {some(distinct(windows['view'].filter(~own)))} inherit those labels."
    )
    windows = with_column(windows, "label", labels).append_column("logits", vector_column(means.astype(np.float32)))
    return windows.append_column("confidence", pa.array(softmax(means, axis=1).max(1)))
