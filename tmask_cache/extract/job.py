"""`extract`: from a manifest and settings to a filled cache."""

import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.layout import Layout
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import Video
from tmask_cache.cache.writer import clear_dead_claims, create_cache, record_depth, register
from tmask_cache.errors import UserError, some
from tmask_cache.extract.distribute import encode_on_workers
from tmask_cache.extract.encoder import Encoder
from tmask_cache.extract.loop import Work, encode_frames
from tmask_cache.extract.plan import plan_frames
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.extract.sources import identify_all
from tmask_cache.extract.target import target_cache, target_sampling
from tmask_cache.manifest.clips import Manifest
from tmask_cache.manifest.store import load_manifest
from tmask_cache.parallel.workers import Workers
from tmask_cache.settings import Compute
from tmask_cache.system.files import PathLike
from tmask_cache.system.progress import log, progress
from tmask_cache.workspace import Workspace


@dataclass(frozen=True)
class Extracted:
    cache: Path
    frames_needed: int
    """Wanted frames that the cache did not hold at the start."""
    frames_encoded: int
    frames_reused: int
    bytes: int
    """What all the wanted frames take in the cache."""
    bytes_needed: int
    seconds: float
    trimmed_clips: int
    skipped_views: list[str]
    failures: list[str] = field(default_factory=list)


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
    """Encode every frame that the chosen clips need and the cache lacks."""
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
    layout, backbone = target_cache(workspace, settings, device)
    sampling = target_sampling(workspace, layout, settings)
    cache = TokenCache(layout.path) if layout.path.exists() else None
    known: Mapping[str, Video] = cache.videos if cache else {}

    clips, skipped = _downloaded_views(manifest, clips, known, named=bool(set(settings.view) - {"all"}))
    paths = {name: manifest.path(name) for name in clips["video"].unique().to_pylist()}
    videos, unreadable = identify_all(paths, known)
    if replaced := [name for name, video in videos.items() if name in known and known[name].id != video.id]:
        log.info(f"These videos have other content than before, and are encoded anew: {some(replaced)}")
    plan = plan_frames(clips, videos, sampling, settings.augment, settings.flip)
    if cache:
        cache.index.refuse_damage("Nothing can be added to this cache")
    needed = plan.keys[~_held(cache, plan.keys)] if cache else plan.keys
    reused = len(plan.keys) - len(needed)
    log.info(
        f"{len(clips):,} clips need {len(plan.keys):,} frames ({layout.identity.summary()}; {sampling.options()}). "
        f"{reused:,} are cached; {len(needed):,} are to encode on {workers}, "
        f"{len(needed) * layout.frame_bytes / 1e9:,.2f} GB."
    )
    if plan.trimmed_clips:
        log.info(f"{plan.trimmed_clips:,} clips overran their video's end by a frame or two, and are trimmed.")
    _check_disk(layout, len(needed))

    work = Work()
    if not dry_run and (videos or cache):
        create_cache(layout)
        # A name whose file is now unreadable must not go on pointing at its old content.
        register(layout.path, videos.values(), sampling, forget=unreadable)
        if settings.layer and cache and not cache.identity.blocks:
            record_depth(layout)
        sources = {
            video.id: (paths[name], video) for name, video in sorted(videos.items(), key=lambda v: paths[v[0]].exists())
        }
        if len(needed) and workers.in_this_process:
            with progress("Encoding", len(needed), "frames") as advance:
                work = encode_frames(layout.path, needed, sources, Encoder(backbone, layout.identity, device), advance)
        elif len(needed):
            name = backbone.name
            del backbone  # Each worker loads its own.
            work = encode_on_workers(workers, workspace, layout, needed, sources, name, cache.index if cache else None)
        elif layout.claimed():
            with layout.lock():
                clear_dead_claims(layout)
    result = Extracted(
        cache=layout.path,
        frames_needed=len(needed),
        frames_encoded=work.frames_encoded,
        frames_reused=reused,
        bytes=len(plan.keys) * layout.frame_bytes,
        bytes_needed=len(needed) * layout.frame_bytes,
        seconds=time.perf_counter() - started,
        trimmed_clips=plan.trimmed_clips,
        skipped_views=skipped,
        failures=[*unreadable.values(), *work.failures.values(), *plan.faults],
    )
    if result.failures:
        raise IncompleteExtraction(result)
    return result


def _held(cache: TokenCache, keys: np.ndarray) -> np.ndarray:
    """Which keys the cache holds. A shard that is visibly damaged must not pass for reused."""
    rows = cache.index.rows(keys)
    cache.check_shards(rows[rows >= 0])
    return rows >= 0


def _downloaded_views(
    manifest: Manifest, clips: pa.Table, known: Mapping[str, Video], named: bool
) -> tuple[pa.Table, list[str]]:
    """Drive&Act's annotations cover all views, while each view's videos are a download of their own."""
    if named or manifest.kind != "driveact":
        return clips, []
    pairs = clips.group_by(["view", "video"]).aggregate([]).to_pylist()
    present = {pair["view"] for pair in pairs if pair["video"] in known or manifest.path(pair["video"]).exists()}
    if not present:
        return clips, []
    if skipped := sorted({pair["view"] for pair in pairs} - present):
        log.info(f"Skipping {', '.join(skipped)}: none of their videos is in {manifest.root}.")
    return clips.filter(pc.is_in(clips["view"], pa.array(sorted(present)))), skipped


def _check_disk(layout: Layout, frames: int) -> None:
    folder = next(path for path in (layout.path, *layout.path.parents) if path.exists())
    needed, free = frames * layout.frame_bytes, shutil.disk_usage(folder).free
    if needed > free:
        raise UserError(
            f"The tokens need {needed / 1e9:,.2f} GB, and {folder} has {free / 1e9:,.2f} GB free. Free some space, "
            "choose another disk with --workspace, or extract less with --view, --part or --sampling spread."
        )
