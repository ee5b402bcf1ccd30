"""Sources that state no frame rate. Both stages refuse to count their seconds at a rate that nobody gave."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.videos import Video
from tmask_cache.errors import some
from tmask_cache.manifest.clips import Manifest
from tmask_cache.system.command_line import command_line
from tmask_cache.workspace import Workspace

_EDGES = ("start", "end")


def rate_fault(workspace: Workspace, manifest: Manifest, clips: pa.Table, videos: Mapping[str, Video]) -> str | None:
    """Why these videos' frame times must not be used for these clips, with a remedy that the caller's command ends."""
    unrated = {name: video for name, video in videos.items() if video.outside_fps}
    if unrated and manifest.video_fps is None:
        timed = clips.filter(pc.or_(*(pc.greater(clips[f"{edge}_seconds"].fill_null(0), 0) for edge in _EDGES)))
        if names := [name for name in timed["video"].unique().to_pylist() if name in unrated]:
            words = manifest.command or ["..."]
            command = command_line("import", *words, workspace=workspace.root, video_fps="RATE")
            return (
                f"No frame rate is stated by {some(names, 3)}, so the clips' seconds cannot be turned into frames. "
                f"Give the rate: `{command}`, then run"
            )
    for name, video in unrated.items():
        wanted = manifest.video_fps or (video.reading.nominal_fps if video.reading else video.outside_fps)
        if video.outside_fps != wanted:
            return (
                f"{manifest.path(name)} was extracted at {video.outside_fps:g} frames a second, and --video-fps is now "
                f"{manifest.video_fps or 'unset'}. With that video at hand, run"
            )
    return None
