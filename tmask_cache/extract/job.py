"""`extract`: from a manifest and settings to filled caches."""

import os
import shutil
import time
from collections.abc import Mapping
from dataclasses import field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.index import KeyLookup
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import Video
from tmask_cache.cache.writer import clear_dead_claims, create_cache, record_depth, register
from tmask_cache.data.rates import rate_fault
from tmask_cache.data.replaced import SourceCheck
from tmask_cache.errors import UserError, some
from tmask_cache.extract.distribute import encode_on_workers
from tmask_cache.extract.estimate import estimate_all
from tmask_cache.extract.loop import Work, encode_frames, make_encoders
from tmask_cache.extract.notes import note_changes, note_crop, note_nominal_rates
from tmask_cache.extract.pixel_cache import serving_pixels, videos_in_pixels
from tmask_cache.extract.plan import joined, plan_frames
from tmask_cache.extract.ranges import Ranged, apply_ranges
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
    """A frame counts once, however many caches it is for. Bytes are summed over the caches."""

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
) -> Extracted:
    """Encode every frame that the chosen clips need and a cache lacks."""
    started = time.perf_counter()
    settings, workspace, compute = settings or ExtractSettings(), Workspace(workspace), compute or Compute()
    manifest = load_manifest(workspace)
    workers = Workers(compute)
    device = workers.planning_device
    clips = manifest.select(
        *manifest.resolve(settings.task, settings.split), manifest.view_names(settings.view), settings.part
    )
    if not len(clips):
        raise UserError("No clip has the chosen view and part. `tmask-cache info` lists what there is.")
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
    if fault := rate_fault(workspace, manifest, clips, videos, "this command again"):
        raise UserError(fault)
    ranged = apply_ranges(workspace, manifest, videos, known, existing)
    videos, unreadable = {name: ranged.videos[name] for name in videos}, unreadable | ranged.unreadable
    note_changes(ranged.videos, own)
    note_nominal_rates(manifest, videos, targets)
    note_crop(manifest, clips, videos, targets, asked="fit" in settings.given())
    samplings = dict.fromkeys(target.sampling for target in targets)
    plans = {sampling: plan_frames(clips, videos, sampling, settings.augment, settings.flip) for sampling in samplings}
    keys = joined([plan.keys for plan in plans.values()], videos)
    planned = {sampling: _among(keys, plan.keys) for sampling, plan in plans.items()}
    wanted = np.stack([planned[target.sampling] for target in targets])
    lacking = np.stack([_lacking(cache, keys, row) for cache, row in zip(caches, wanted, strict=True)])
    needed, unfilled = lacking.any(0), np.flatnonzero(lacking.any(1)).tolist()
    frame_bytes = np.array([target.layout.frame_bytes for target in targets])
    # Which clips are trimmed or faulty does not depend on the sampling.
    plan = plans[targets[0].sampling]
    done = Extracted(
        cache=targets[0].layout.path,
        caches=[target.layout.path for target in targets],
        unfilled=[targets[place].layout.path for place in unfilled],
        frames_needed=int(needed.sum()),
        frames_encoded=0,
        frames_reused=int((~needed).sum()),
        bytes=int(wanted.sum(1) @ frame_bytes),
        bytes_needed=int(lacking.sum(1) @ frame_bytes),
        seconds=0,
        trimmed_clips=plan.trimmed_clips,
        skipped_views=skipped,
        estimated_videos=estimated,
    )
    _announce(done, len(clips), targets, workers)
    for cache in pixels if needed.any() else ():
        if cache.path not in done.unfilled and (held := int((cache.index.rows(keys[needed]) >= 0).sum())):
            log.info(f"{cache.path.name} holds the pixels of {held:,} of them, which need no decoding.")
    _check_disk(done)

    work = Work()
    if not dry_run and (videos or any(caches)):
        for target, cache in zip(targets, caches, strict=True):
            # A read-only cache may have records that are merely old, as after a copy or an upgrade.
            if not cache or target.layout.path in done.unfilled or os.access(cache.path, os.W_OK):
                _prepare(target, cache, manifest, videos, ranged, unreadable, by_number=any(settings.each("layer")))
    if not dry_run and needed.any():
        sources = {
            video.id: (paths[name], video) for name, video in sorted(videos.items(), key=lambda v: paths[v[0]].exists())
        }
        # A cache that lacks nothing must not make its backbone run, or run deeper.
        targets, keys, lacking = [targets[place] for place in unfilled], keys[needed], lacking[unfilled][:, needed]
        stored = [cache.path for cache in pixels]
        if workers.in_this_process:
            encoders = make_encoders(((one.backbone, one.layout.identity) for one in targets), device, backbones)
            with progress("Encoding", len(keys), "frames") as advance:
                folders = [target.layout.path for target in targets]
                work = encode_frames(
                    folders,
                    keys,
                    sources,
                    encoders,
                    advance,
                    wanted=lacking,
                    pixel_caches=stored,
                    memory_gb=compute.memory_gb,
                )
        else:
            backbones.clear()  # Each worker loads its own.
            before = [cache.index if (cache := caches[place]) else None for place in unfilled]
            work = encode_on_workers(workers, workspace, targets, keys, lacking, sources, before, stored)
    failures = [*unreadable.values(), *work.failures.values(), *plan.faults]
    done = replace(done, frames_encoded=work.frames_encoded, seconds=time.perf_counter() - started, failures=failures)
    if done.failures:
        raise IncompleteExtraction(done)
    return done


def _known_videos(caches: list[TokenCache], check: SourceCheck) -> dict[str, Video]:
    """The first cache's record of each name. What stage two has hashed is not hashed again."""
    records = {name: video for cache in reversed(caches) for name, video in cache.videos.items()}
    return {name: check.restamped(video) for name, video in records.items()}


def _among(keys: np.ndarray, subset: np.ndarray) -> np.ndarray:
    return np.ones(len(keys), bool) if len(subset) == len(keys) else KeyLookup(subset).find(keys) >= 0


def _lacking(cache: TokenCache | None, keys: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Which of the wanted keys a cache lacks. A shard that is visibly damaged must not pass for reused."""
    if cache is None:
        return wanted
    cache.index.refuse_damage("Nothing can be added to this cache")
    rows = cache.index.rows(keys)
    cache.check_shards(rows[wanted & (rows >= 0)])
    return wanted & (rows < 0)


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
