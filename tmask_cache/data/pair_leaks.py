"""Whether unlabelled footage shares frames, people or events with a part of the manifest."""

import contextlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.videos import Video
from tmask_cache.errors import VideoError
from tmask_cache.manifest.checks import comparable_spans
from tmask_cache.manifest.clips import Manifest, distinct, flags
from tmask_cache.manifest.footage import content_id, stamp
from tmask_cache.manifest.leaks import shared_frames


class PairLeaks:
    """`footage` has `video`, `content`, `size`, `subject`, `event`, and each span both in frames and in seconds.

    Videos are matched by their content, so a copy or another path hides nothing. `known` saves hashing them.
    """

    def __init__(self, footage: pa.Table, manifest: Manifest, known: Mapping[str, Video]) -> None:
        self._footage, self._manifest = footage, manifest
        contents, sizes = set(footage["content"].to_pylist()), set(footage["size"].to_pylist())
        same = {}
        for name in distinct(manifest.table["video"]):
            with contextlib.suppress(OSError, VideoError):
                if video := known.get(name):
                    same[name] = video.content
                elif stamp(manifest.path(name))[0] in sizes:
                    same[name] = content_id(manifest.path(name))
        same = {name: content for name, content in same.items() if content in contents}
        places = pc.index_in(manifest.table["video"], pa.array(list(same), pa.string()))
        content = pa.array(list(same.values()), pa.int64()).take(places.drop_null())
        self.annotated = manifest.table.filter(places.is_valid()).append_column("content", content)
        """The manifest's rows, of any task and split, that lie in the footage's videos."""

    def shared(self, task: str, split: int, part: str) -> tuple[int, str] | None:
        """A row of the footage, and what it shares with the part."""
        footage, clips, rows = self._footage, self._manifest.select(task, split, parts=[part]), self.annotated
        inside = (pc.field("task") == task) & (pc.field("split") == split) & (pc.field("part") == part)
        if found := self._overlap(rows.filter(inside)):
            return found[0], f"shares frames with a {part} clip of {found[1]['video']}"
        if (named := flags(pc.is_in(_people(footage), _people(clips), skip_nulls=True))).any():
            return int(named.argmax()), f"shows {footage['subject'][int(named.argmax())]}, who is in the {part} part"

        theirs = flags(pc.is_in(rows["subject"], clips["subject"], skip_nulls=True))
        # A video of such people alone shows them between its clips too.
        others = rows.filter(~theirs & flags(rows["subject"].is_valid()))
        alone = theirs & ~flags(pc.is_in(rows["content"], others["content"]))
        if found := self._overlap(rows.filter(theirs)) or self._overlap(rows.filter(alone), anywhere=True):
            return found[0], "shows {subject}, who is in the {0} part, as {video} does".format(part, **found[1])
        if (named := flags(pc.is_in(footage["event"], clips["event"], skip_nulls=True))).any():
            event = footage["event"][int(named.argmax())].as_py()
            return int(named.argmax()), f"has the event {event!r}, which names a moment of the {part} part"
        return None

    def _overlap(self, clips: pa.Table, anywhere: bool = False) -> tuple[int, dict] | None:
        footage, count = self._footage, len(self._footage)
        videos = np.concatenate([table["content"].to_numpy() for table in (footage, clips)])
        ours = np.arange(len(videos)) < count
        for unit, (usable, starts, ends) in zip(("frame", "seconds"), comparable_spans(clips), strict=False):
            starts = np.append(footage[f"start_{unit}"], starts * (not anywhere))
            ends = np.append(footage[f"end_{unit}"], np.full_like(ends, np.inf) if anywhere else ends)
            if pair := shared_frames(videos, starts, ends, ours, np.append(np.zeros(count, bool), usable)):
                return pair[0], clips.slice(pair[1] - count, 1).to_pylist()[0]
        return None


def _people(table: pa.Table) -> pa.ChunkedArray:
    """Two tables that were typed apart may spell one person `S 1` and `s1`."""
    return pc.replace_substring_regex(pc.utf8_lower(table["subject"]), r"[\s_-]", "")
