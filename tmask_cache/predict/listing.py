"""The videos that a user means by some files and folders, and a name for each one's outputs."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from tmask_cache.errors import UserError
from tmask_cache.manifest.videos import IMAGE_SUFFIXES, VIDEO_SUFFIXES, files_below
from tmask_cache.system.files import PathLike, user_path


def videos_in(path: Path) -> list[Path]:
    """The path itself if it is one video, as a folder of images is. Else the video files, or folders of images."""
    if not path.is_dir():
        return [path]
    files = [Path(entry) for entry in files_below(path)]
    # A timeline of ours is no frame.
    frames = (f for f in files if f.suffix.lower() in IMAGE_SUFFIXES and not f.stem.endswith("-segments"))
    found = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES] or sorted({f.parent for f in frames})
    if not found:
        raise UserError(f"{path} holds no videos and no images. Give a video, or a folder that has some.")
    return [path] if path in found else found


def named_videos(typed: Iterable[PathLike]) -> dict[Path, Path]:
    """Each video once, with its place in the folder that was given. Videos that would share one get a longer one."""
    names: dict[Path, Path] = {}
    for given in (Path(os.path.normpath(user_path(one))) for one in typed):
        for video in videos_in(given):
            names.setdefault(video, _bare(video, given.parent if video == given else given))
    for longer in (_bare, Path.relative_to):
        sharing = defaultdict(list)
        for video, name in names.items():
            sharing[str(name).casefold()].append(video)
        for videos in (videos for videos in sharing.values() if len(videos) > 1):
            root = Path(os.path.commonpath([video.parent for video in videos]))
            names |= {video: longer(video, root) for video in videos}
    if len({str(name).casefold() for name in names.values()}) < len(names):
        raise UserError("Two of these videos would get outputs of one name. Label them into different folders.")
    return names


def _bare(video: Path, root: Path) -> Path:
    return video.relative_to(root) if video.is_dir() else video.relative_to(root).with_suffix("")
