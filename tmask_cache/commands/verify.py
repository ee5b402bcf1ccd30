"""`verify`: every byte of the caches, and whether their source videos are still the same."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tmask_cache.cache.choice import cache_path, cache_paths, choose_cache
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.verify import verify_cache
from tmask_cache.cache.videos import Video
from tmask_cache.cache.writer import register
from tmask_cache.errors import CacheError, UserError, VideoError
from tmask_cache.extract.sources import content_id, stamp
from tmask_cache.manifest.clips import Manifest
from tmask_cache.manifest.store import load_manifest
from tmask_cache.settings import CacheChoice
from tmask_cache.system.files import PathLike
from tmask_cache.system.records import result
from tmask_cache.system.resources import cores
from tmask_cache.workspace import Workspace


@result
class Verified:
    caches: list[Path]
    frames: int
    """That are sound."""
    faults: list[str]
    repaired: bool


def verify_workspace(
    choice: CacheChoice | None = None, workspace: PathLike | None = None, *, repair: bool = False
) -> Verified:
    """Check the chosen cache, or all. `repair` drops what is damaged, so that `extract` encodes just that again."""
    choice, workspace = choice or CacheChoice(), Workspace(workspace)
    paths = cache_paths(workspace)
    if choice.cache or choice.backbone:
        paths = [cache_path(workspace, choice.cache) if choice.cache else choose_cache(workspace, choice).path]
    if not paths:
        raise UserError(f"{workspace.root} has no token cache to verify. Run `tmask-cache extract`.")
    frames = 0
    faults: list[str] = []
    for path in paths:
        sound, found = verify_cache(path, repair)
        frames, faults = frames + sound, faults + found
        replaced = _replaced_videos(path, load_manifest(workspace)) if workspace.manifest.exists() else []
        faults += [f"{name} is no longer the video that {path.name} encoded" for name in replaced]
        if repair and replaced:
            register(path, [], Layout.read(path).samplings[0], forget=replaced)
    return Verified(paths, frames, faults, repair and bool(faults))


def _replaced_videos(cache: Path, manifest: Manifest) -> list[str]:
    def replaced(video: Video) -> bool:
        path = manifest.path(video.name)
        try:
            return path.exists() and stamp(path)[1] != video.stamp and content_id(path) != video.id
        except VideoError:
            return True

    try:
        videos = list(TokenCache(cache).videos.values())
    except CacheError:
        return []  # Already among the faults.
    with ThreadPoolExecutor(cores()) as pool:
        return [video.name for video, changed in zip(videos, pool.map(replaced, videos), strict=True) if changed]
