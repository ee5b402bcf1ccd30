"""What `extract` says of the sources before it encodes them."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from tmask_cache.cache.settings import Encoding
from tmask_cache.cache.videos import Video
from tmask_cache.errors import VideoError, some
from tmask_cache.extract.target import Target
from tmask_cache.manifest.clips import Manifest
from tmask_cache.system.progress import log
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.pixels import discarded_share
from tmask_cache.video.timeline import Timeline


def note_changes(videos: Mapping[str, Video], known: Mapping[str, Video]) -> None:
    changed = [name for name, video in videos.items() if name in known and known[name].id != video.id]
    if replaced := [name for name in changed if known[name].content != videos[name].content]:
        log.info(f"These videos have other content than before, and are encoded anew: {some(replaced)}")
    if reread := [name for name in changed if known[name].content == videos[name].content]:
        log.info(f"These videos have other frames, another rate, region or 16-bit range than before: {some(reread)}")
        log.info("Their earlier tokens are no longer used, and runs on those tokens are outdated.")


def note_nominal_rates(manifest: Manifest, videos: Mapping[str, Video], targets: Sequence[Target]) -> None:
    rates = {name: video.outside_fps for name, video in videos.items() if video.outside_fps}
    if rates and manifest.video_fps is None and any(target.sampling.sampling == "window" for target in targets):
        nominal = " or ".join(f"{rate:g}" for rate in sorted(set(rates.values())))
        log.info(
            f"No frame rate is stated by {some(rates, 3)}. Their frames are spaced for --fps as if there were "
            f"{nominal} a second. To space them by time, import again with --video-fps."
        )


def note_crop(
    manifest: Manifest, clips: pa.Table, videos: Mapping[str, Video], targets: Sequence[Target], asked: bool
) -> None:
    """Where `crop` was asked for, or a new cache takes it from the others. One video stands for each view."""
    cropped = [target for target in targets if target.layout.identity.fit == "crop"]
    if not cropped or (not asked and all(target.layout.path.exists() for target in cropped)):
        return
    sizes = {}
    for view, name in zip(clips["view"].to_pylist(), clips["video"].to_pylist(), strict=True):
        if view not in sizes and name in videos and videos[name].reading:
            try:
                with FrameReader(manifest.path(name), Timeline.of(videos[name])) as reader:
                    left, top, right, bottom = next(reader.read([0])).kept
                sizes[view] = right - left, bottom - top
            except VideoError:
                continue  # It is reported if its frames are needed.
    shares = [f"{discarded_share(*size):.0%} of {view} ({size[0]}x{size[1]})" for view, size in sizes.items()]
    if not asked:
        log.info("The workspace's other caches are cropped. So is the new one, so that their results compare fairly.")
    if shares:
        log.info(f"--fit crop discards {some(shares)}. For the whole frame, give --fit {Encoding().fit}.")
