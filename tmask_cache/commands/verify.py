"""`verify`: every stored byte, and whether the caches' source videos are still the same."""

from pathlib import Path

from tmask_cache.cache.choice import cache_path, cache_paths, choose_cache
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.verify import verify_cache
from tmask_cache.cache.writer import register
from tmask_cache.commands.verify_files import Checked, check_files
from tmask_cache.data.replaced import SourceCheck
from tmask_cache.errors import CacheError, UserError
from tmask_cache.manifest.store import earlier_manifest
from tmask_cache.runs.options import cache_options
from tmask_cache.settings import CacheChoice
from tmask_cache.system.command_line import command_line
from tmask_cache.system.files import PathLike
from tmask_cache.system.records import result
from tmask_cache.workspace import Workspace


@result
class Verified:
    caches: list[Path]
    frames: int
    """That are sound."""
    faults: list[str]
    repaired: bool
    """Whether any fault was."""
    remaining: list[str]
    """Those of `faults` that are still there. Each that `repair` cannot mend names its remedy."""
    files: int
    """Outside the caches, that pass their checksums."""
    without_checksum: int
    """Files of the first release that can be read, which is all that can be checked of them."""
    next: list[str]
    """The commands that repair, or that encode again what was dropped."""


def verify_workspace(
    choice: CacheChoice | None = None, workspace: PathLike | None = None, *, repair: bool = False
) -> Verified:
    """Check everything, or only the chosen cache. `repair` drops damaged files that are made again, never a run."""
    choice, workspace = choice or CacheChoice(), Workspace(workspace)
    if not any(choice.given().values()):
        paths, checked = cache_paths(workspace), check_files(workspace, repair)
    else:
        paths = [cache_path(workspace, choice.cache) if choice.cache else choose_cache(workspace, choice).path]
        checked = Checked()
    if not paths and checked == Checked():
        raise UserError(f"{workspace.root} holds nothing to verify. `tmask-cache info` says how to begin.")
    manifest, frames, refills = earlier_manifest(workspace), 0, []
    sources = manifest and SourceCheck(workspace, manifest)
    for path in paths:
        try:
            sound, faults = verify_cache(path, repair)
        except CacheError as error:
            checked.lasting.append(str(error))
            continue
        replaced = _replaced_videos(path, sources) if sources else []
        faults += [f"{name} is no longer the video that {path.name} encoded" for name in replaced]
        frames += sound
        checked.mendable += faults
        if repair and faults:
            samplings = Layout.read(path).samplings
            if replaced:
                register(path, [], samplings[0], forget=replaced)
            refills += [command_line("extract", **cache_options(workspace, path, one)) for one in samplings]
    faults = checked.mendable + checked.lasting
    return Verified(
        caches=paths,
        frames=frames,
        faults=faults,
        repaired=repair and bool(checked.mendable),
        remaining=checked.lasting if repair else faults,
        files=checked.files,
        without_checksum=checked.without_checksum,
        next=[command_line("verify --repair", **choice.given())] if checked.mendable and not repair else refills,
    )


def _replaced_videos(cache: Path, sources: SourceCheck) -> list[str]:
    try:
        videos = list(TokenCache(cache).videos.values())
    except CacheError:
        return []  # Already among the faults.
    return sources.replaced(videos)
