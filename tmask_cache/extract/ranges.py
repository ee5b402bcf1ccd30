"""Which values of a view's 16-bit sources become black and white. The manifest decides, not what is extracted first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.choice import cache_paths
from tmask_cache.cache.layout import Layout, Measured
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.videos import Video
from tmask_cache.errors import UserError, VideoError, some
from tmask_cache.extract.sources import identify, identify_all, is_deep, with_range
from tmask_cache.manifest.clips import Manifest, distinct, flags
from tmask_cache.manifest.sampling import sample_clips
from tmask_cache.settings import PARTS, Sampling
from tmask_cache.system.progress import log
from tmask_cache.video.decode import FrameReader
from tmask_cache.video.grey import measure_range
from tmask_cache.video.pixels import Picture
from tmask_cache.video.timeline import Timeline
from tmask_cache.workspace import Workspace

_CLIPS_MEASURED = 32
_SAMPLING = Sampling(sampling="spread", frames=4)
_SPAN = ("video", "start_frame", "end_frame", "start_seconds", "end_seconds")


@dataclass(frozen=True)
class Ranged:
    videos: dict[str, Video]
    """The given ones with their ranges, and those of the caches whose tokens must not stay beside theirs."""
    unreadable: dict[str, str]
    measured: dict[str, Measured]


def apply_ranges(
    workspace: Workspace,
    manifest: Manifest,
    videos: Mapping[str, Video],
    known: Mapping[str, Video],
    caches: Sequence[TokenCache],
) -> Ranged:
    """`caches` are those to be filled."""
    # Once one video is read otherwise than format 1 read it, all that the caches hold from then are looked at.
    if not any(video.reading and (video.reading.deep_grey or video.reading.frames) for video in videos.values()):
        return Ranged(dict(videos), {}, {})
    pairs = manifest.table.group_by("video").aggregate([("view", "min")])
    view_of = dict(zip(pairs["video"].to_pylist(), pairs["view_min"].to_pylist(), strict=True))
    held = [video for cache in caches for video in cache.videos.values() if video.name in view_of]
    unexamined = {video.name for video in held if not video.reading}
    paths = {name: manifest.path(name) for name in sorted(unexamined - videos.keys())}
    examined, unreadable = identify_all(paths, known, manifest.video_fps)
    found = {video.name: known[video.name] for video in held if is_deep(video)} | examined | dict(videos)

    # Every cache of a workspace sees the same pixels. Where they disagree, the first to be filled decides.
    layouts = [*(cache.layout for cache in caches), *map(Layout.read, cache_paths(workspace))]
    recorded = {view: one for layout in reversed(layouts) for view, one in layout.measured.items()}
    ranges = _Ranges(manifest, {**known, **found})
    deep = [name for name, video in found.items() if is_deep(video)]
    measured = {view: ranges.of(view, recorded.get(view)) for view in sorted({view_of[name] for name in deep})}
    found |= {name: with_range(found[name], measured[view_of[name]].grey_range) for name in deep}

    # Without its file, a video of format 1 cannot be told from a 16-bit one.
    made_the_old_way = not unexamined.isdisjoint(deep)
    stale = {video.name for video in held if is_deep(video) and video.id != found.get(video.name, video).id}
    stale |= {name for name in unexamined if made_the_old_way or view_of[name] in measured}
    if gone := sorted(name for name in stale if not manifest.path(name).exists()):
        raise UserError(
            f"The 16-bit videos get a new range, and the cached tokens of {some(gone, 3)} cannot follow, since those "
            "files are missing. Put them back, or extract into another --workspace."
        )
    return Ranged(found, unreadable, measured)


class _Ranges:
    def __init__(self, manifest: Manifest, known: Mapping[str, Video]) -> None:
        self._manifest, self._known = manifest, known

    def of(self, view: str, recorded: Measured | None) -> Measured:
        rows = self._manifest.table.filter(pc.equal(self._manifest.table["view"], view))
        texts = [rows[name].cast(pa.string()).fill_null("") for name in _SPAN]
        rows = rows.append_column("clip", pc.binary_join_element_wise(*texts, "|"))
        tested = rows["clip"].filter(pc.equal(rows["part"], "test")).combine_chunks()
        pool, which = self._pool(rows, tested)
        if recorded:
            now_tested = (set(tested.to_pylist()) - set(pool["clip"].to_pylist())) & recorded.clips.keys()
            if not now_tested and not self._all_replaced(recorded):
                return recorded
        pool = pool.sort_by("clip")
        sample = pool.take(np.unique(np.linspace(0, len(pool) - 1, _CLIPS_MEASURED).round().astype(int)))
        clips: dict[str, int] = {}
        # Where the sample holds no 16-bit reading, as in a view that is mostly 8-bit video, the rest may.
        grey_range = measure_range(self._pictures(sample, clips)) or measure_range(self._pictures(pool, clips))
        if grey_range is None:
            raise UserError(
                f"The view {view} has 16-bit videos, whose range is measured on its {which}. None of those is a "
                "readable 16-bit video with values between 0 and the maximum. Put them back, or give the 16-bit "
                "videos a view of their own."
            )
        low, high = grey_range
        log.info(f"{view}: 16-bit values {low:,} to {high:,} become black to white, from {len(clips):,} {which}.")
        return Measured(grey_range, clips)

    def _pool(self, rows: pa.Table, tested: pa.Array) -> tuple[pa.Table, str]:
        """The clips that may decide a view's range, and what they are."""
        part = next(part for part in PARTS if part in distinct(rows["part"]))
        rows = rows.filter(pc.equal(rows["part"], part))
        which = {"train": "training clips", "val": "validation clips", "test": "test clips (it has no others)"}[part]
        untested = rows.filter(~flags(pc.is_in(rows["clip"], tested)))
        if part == "test" or len(untested):
            return _each_once(rows if part == "test" else untested), which
        # With folds every clip is tested in some split, and all splits share one cache.
        task = next(task for task in self._manifest.tasks if task in distinct(rows["task"]))
        rows = rows.filter(pc.equal(rows["task"], task))
        split = distinct(rows["split"])[0]
        return rows.filter(pc.equal(rows["split"], split)), f"{which} of split {split} (other splits test on them)"

    def _video(self, name: str) -> Video:
        return identify(name, self._manifest.path(name), self._known.get(name), self._manifest.video_fps)

    def _all_replaced(self, recorded: Measured) -> bool:
        contents = {clip.rsplit("|", len(_SPAN) - 1)[0]: content for clip, content in recorded.clips.items()}
        try:
            return all(self._video(name).content != content for name, content in contents.items())
        except VideoError:
            return False

    def _pictures(self, clips: pa.Table, used: dict[str, int]) -> Iterator[Picture]:
        """A few frames of each readable 16-bit clip, which is added to `used`. Others are reported when extracted."""
        for name in distinct(clips["video"]):
            rows = clips.filter(pc.equal(clips["video"], name))
            try:
                if not is_deep(video := self._video(name)):
                    continue
                spans, pools = sample_clips(rows, {name: video.microseconds}, _SAMPLING)
                sound = np.setdiff1d(np.arange(len(rows)), list(spans.faults))
                with FrameReader(self._manifest.path(name), Timeline(video.microseconds, video.seek)) as reader:
                    yield from reader.read(np.unique(pools.take(sound).frames).tolist())
            except VideoError:
                continue
            used |= dict.fromkeys(rows["clip"].take(sound).to_pylist(), video.content)


def _each_once(rows: pa.Table) -> pa.Table:
    return rows.take(pc.index_in(rows["clip"].unique(), rows["clip"].combine_chunks()))
