"""`extract`: from a manifest and settings to filled caches."""

import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.backbones.backbone import Backbone
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import Video
from tmask_cache.cache.writer import clear_dead_claims, create_cache, record_depth, register
from tmask_cache.data.rates import rate_fault
from tmask_cache.data.replaced import SourceCheck
from tmask_cache.errors import UserError, some
from tmask_cache.extract.distribute import encode_on_workers
from tmask_cache.extract.estimate import estimate_all
from tmask_cache.extract.feed import Sources
from tmask_cache.extract.loop import Work, encode_frames, make_encoders
from tmask_cache.extract.notes import note_changes, note_crop, note_nominal_rates
from tmask_cache.extract.passes import Pass, plan_passes
from tmask_cache.extract.pixel_cache import serving_pixels, videos_in_pixels
from tmask_cache.extract.ranges import Ranged, apply_ranges
from tmask_cache.extract.regions import apply_regions, resolve_regions
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.extract.sources import identify_all
from tmask_cache.extract.target import Target, find_targets
from tmask_cache.manifest.clips import Manifest
from tmask_cache.manifest.store import load_manifest
from tmask_cache.parallel.workers import Workers
from tmask_cache.settings import Compute
from tmask_cache.system.files import PathLike
from tmask_cache.system.progress import log, progress
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace


@result
class Extracted:
    """A frame counts once for all image backbones, and once for each window of a video backbone that it is in.

    Bytes are summed over the caches.
    """

    cache: Path
    """The first of `caches`."""
    frames_needed: int
    """Wanted frames that a cache did not hold at the start."""
    frames_encoded: int
    frames_reused: int
    bytes: int
    """What all the wanted frames take."""
    bytes_needed: int
    seconds: float
    trimmed_clips: int
    skipped_views: list[str]
    failures: list[str] = field(default_factory=list)
    caches: list[Path] = field(default_factory=list)
    """Backbone by backbone, and layer by layer."""
    unfilled: list[Path] = field(default_factory=list)
    """Those of `caches` that lacked frames at the start."""
    estimated_videos: int = 0
    """Videos that a dry run had no time to read. If there are any, its figures are estimates."""


class IncompleteExtraction(UserError):
    """Some videos or clips failed. Everything else has been extracted."""

    def __init__(self, result: Extracted) -> None:
        self.result = result
        listed = some(result.failures, 200, "\n  ")
        super().__init__(
            f"{len(result.failures):,} videos or clips could not be extracted:\n  {listed}\n"
            "The others are unaffected. Mend these and run extract again, or train with --exclude-missing."
        )


def extract_tokens(
    settings: ExtractSettings | None = None,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    dry_run: bool = False,
    manifest: Manifest | None = None,
) -> Extracted:
    """Encode every frame that the chosen clips need and a cache lacks. `manifest` replaces the workspace's."""
    started = time.perf_counter()
    settings, workspace, compute = settings or ExtractSettings(), Workspace(workspace), compute or Compute()
    manifest = manifest or load_manifest(workspace)
    settings, workers = resolve_regions(manifest, settings), Workers(compute)
    device = workers.planning_device
    clips = chosen_clips(manifest, settings)
    targets, backbones = find_targets(workspace, settings, device)
    caches = [TokenCache(target.layout.path) if target.layout.path.exists() else None for target in targets]
    existing = [cache for cache in caches if cache]
    check = SourceCheck(workspace, manifest)
    own = _known_videos(existing, check)
    pixels = serving_pixels(workspace, [target.layout for target in targets])
    known = videos_in_pixels(workspace, pixels, check) | own

    clips, skipped = _downloaded_views(manifest, clips, known, named=bool(set(settings.view) - {"all"}))
    paths, fps = {name: manifest.path(name) for name in clips["video"].unique().to_pylist()}, manifest.video_fps
    videos, unreadable, estimated = (
        estimate_all(clips, paths, known, fps) if dry_run else (*identify_all(paths, known, fps), 0)
    )
    if fault := rate_fault(workspace, manifest, clips, videos):
        raise UserError(f"{fault} this command again.")
    ranged = apply_ranges(workspace, manifest, videos, known, existing)
    ranged = replace(ranged, videos=apply_regions(manifest, ranged.videos, targets[0].layout.identity.encoding.regions))
    videos, unreadable = {name: ranged.videos[name] for name in videos}, unreadable | ranged.unreadable
    note_changes(ranged.videos, own)
    note_nominal_rates(manifest, videos, targets)
    note_crop(manifest, clips, videos, targets, asked="fit" in settings.given())
    passes = plan_passes(targets, caches, clips, videos, settings)
    todo = [one.remaining() for one in passes if one.lacking.any()]
    unfilled, needed = {t.layout.path for one in todo for t in one.targets}, sum(one.frames for one in todo)
    # Which clips are trimmed or faulty does not depend on the sampling.
    plan = passes[0].plan
    done = Extracted(
        cache=targets[0].layout.path,
        caches=[target.layout.path for target in targets],
        unfilled=[target.layout.path for target in targets if target.layout.path in unfilled],
        frames_needed=needed,
        frames_encoded=0,
        frames_reused=sum(one.frames for one in passes) - needed,
        bytes=sum(one.bytes for one in passes),
        bytes_needed=sum(one.bytes for one in todo),
        seconds=0,
        trimmed_clips=plan.trimmed_clips,
        skipped_views=skipped,
        estimated_videos=estimated,
    )
    _announce(done, len(clips), targets, workers)
    for stored in (cache for cache in pixels if cache.path not in unfilled):
        if held := sum(int((stored.index.rows(one.frame_keys) >= 0).sum()) for one in todo):
            log.info(f"{stored.path.name} holds the pixels of {held:,} of them, which need no decoding.")
    _check_disk(done)

    if not dry_run and (videos or any(caches)):
        for target, cache in zip(targets, caches, strict=True):
            # A read-only cache may have records that are merely old, as after a copy or an upgrade.
            if not cache or target.layout.path in done.unfilled or os.access(cache.path, os.W_OK):
                _prepare(target, cache, manifest, videos, ranged, unreadable, by_number=any(settings.each("layer")))
    encoded, causes = 0, dict[int, str]()
    for one in () if dry_run else todo:
        sources = {v.id: (paths[name], v) for name, v in sorted(videos.items(), key=lambda v: paths[v[0]].exists())}
        work = _encode(one, sources, [cache.path for cache in pixels], backbones, workers, workspace, compute.memory_gb)
        encoded, causes = encoded + work.frames_encoded * one.frames_per_row, work.failures | causes
    failures = [*unreadable.values(), *causes.values(), *plan.faults]
    done = replace(done, frames_encoded=encoded, seconds=time.perf_counter() - started, failures=failures)
    if done.failures:
        raise IncompleteExtraction(done)
    return done


def _known_videos(caches: list[TokenCache], check: SourceCheck) -> dict[str, Video]:
    """The first cache's record of each name. What stage two has hashed is not hashed again."""
    records = {name: video for cache in reversed(caches) for name, video in cache.videos.items()}
    return {name: check.restamped(video) for name, video in records.items()}


def _encode(
    todo: Pass,
    sources: Sources,
    pixel_caches: list[Path],
    backbones: dict[str, Backbone],
    workers: Workers,
    workspace: Workspace,
    memory_gb: float | None,
) -> Work:
    if not workers.in_this_process:
        backbones.clear()  # Each worker loads its own.
        return encode_on_workers(workers, workspace, todo, sources, pixel_caches)
    identities = ((target.backbone, target.layout.identity) for target in todo.targets)
    encoders = make_encoders(identities, workers.planning_device, backbones)
    with progress("Encoding", todo.frames, "frames") as advance:
        return encode_frames(
            [target.layout.path for target in todo.targets],
            todo.keys,
            sources,
            encoders,
            lambda rows: advance(rows * todo.frames_per_row),
            wanted=todo.lacking,
            windows=todo.windows,
            pixel_caches=pixel_caches,
            memory_gb=memory_gb,
        )


def _announce(result: Extracted, clips: int, targets: list[Target], workers: Workers) -> None:
    described = [f"{target.layout.identity.summary()}; {target.sampling.options()}" for target in targets]
    listed = f" ({described[0]}). " if len(targets) == 1 else "".join(f"\n  {line}" for line in described) + "\n"
    log.info(
        f"{clips:,} clips need {result.frames_needed + result.frames_reused:,} frames"
        f"{f' in {len(targets)} caches:' * (len(targets) > 1)}{listed}{result.frames_reused:,} are cached; "
        f"{result.frames_needed:,} are to encode on {workers}, {result.bytes_needed / 1e9:,.2f} GB."
    )
    if result.estimated_videos:
        log.info(
            f"These figures are estimates: {result.estimated_videos:,} videos were not read, and are taken to be "
            "sound and like the others."
        )
    if result.trimmed_clips:
        log.info(f"{result.trimmed_clips:,} clips overran their video's end by a frame or two, and are trimmed.")


def _prepare(
    target: Target,
    cache: TokenCache | None,
    manifest: Manifest,
    videos: Mapping[str, Video],
    ranged: Ranged,
    unreadable: Mapping[str, str],
    by_number: bool,
) -> None:
    """Make the cache or bring its records up to date. One that needs nothing is not written to."""
    layout = target.layout
    create_cache(layout)
    held: Mapping[str, Video] = cache.videos if cache else {}
    # Of a file that is gone, another cache's record is no better than this one's.
    current = {
        name: video
        for name, video in ranged.videos.items()
        if (manifest.path(name).exists() if name in held else name in videos)
    }
    # While a video of format 1 is left, the cache may hold 16-bit tokens that were made with the whole range.
    examined = all(video.reading for name, video in {**held, **current}.items() if name not in unreadable)
    measured = ranged.measured if ranged.measured or examined else None
    # A name whose file is now unreadable must not go on pointing at its old content.
    register(layout.path, current.values(), target.sampling, forget=unreadable, measured=measured)
    if by_number and cache and not cache.identity.blocks:
        record_depth(layout)
    if layout.claimed():
        with layout.lock():
            clear_dead_claims(layout)


def chosen_clips(manifest: Manifest, settings: ExtractSettings) -> pa.Table:
    """A clip of several splits comes once: as a training clip if it ever is one, since those need the most frames."""
    task, splits = manifest.resolve_all(settings.task, settings.split)
    views = manifest.view_names(settings.view)
    clips = pa.concat_tables(manifest.select(task, split, views, settings.part) for split in splits)
    if not len(clips):
        raise UserError("No clip has the chosen view and part. `tmask-cache info` lists what there is.")
    if len(splits) == 1:
        return clips
    order = pc.sort_indices(pc.not_equal(clips["part"], "train"))
    spans = ["video", "view", "start_frame", "end_frame", "start_seconds", "end_seconds"]
    firsts = (
        clips.take(order).append_column("row", order).group_by(spans, use_threads=False).aggregate([("row", "first")])
    )
    return clips.take(firsts["row_first"].sort())


def _downloaded_views(
    manifest: Manifest, clips: pa.Table, known: Mapping[str, Video], named: bool
) -> tuple[pa.Table, list[str]]:
    """Drive&Act's annotations cover all views, while each view's videos are a download of their own."""
    if named or not manifest.separate_downloads:
        return clips, []
    pairs = clips.group_by(["view", "video"]).aggregate([]).to_pylist()
    present = {pair["view"] for pair in pairs if pair["video"] in known or manifest.path(pair["video"]).exists()}
    if not present:
        return clips, []
    if skipped := sorted({pair["view"] for pair in pairs} - present):
        log.info(f"Skipping {', '.join(skipped)}: none of their videos is in {manifest.root}.")
    return clips.filter(pc.is_in(clips["view"], pa.array(sorted(present)))), skipped


def _check_disk(result: Extracted) -> None:
    folder = next(path for path in (result.cache, *result.cache.parents) if path.exists())
    needed, free = result.bytes_needed, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The tokens need {needed / 1e9:,.2f} GB, and {folder} has {free / 1e9:,.2f} GB free. Free some space, "
            "choose another disk with --workspace, or extract less with --view, --part or --sampling spread."
        )
