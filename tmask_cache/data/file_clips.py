"""A selection of clips joined with another model's file, which has a row for each clip."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.data.embedding_file import EmbeddingFile
from tmask_cache.data.matching import describe, match_rows
from tmask_cache.data.selection import LeftOut, Selection
from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import distinct, flags


class FileClips:
    """Labels and parts come from the manifest. A view is scored whole, or is absent from the file and skipped."""

    def __init__(self, selection: Selection, file: EmbeddingFile, clips: pa.Table) -> None:
        self.selection, self.file, self.clips = selection, file, clips
        self.rows = match_rows(file, clips)
        """For each of `clips`, its row in the file, or -1."""
        testing = flags(pc.equal(clips["part"], "test"))
        annotated, self.test_views = (distinct(clips["view"].filter(c)) for c in (testing, testing & (self.rows >= 0)))
        self.skipped_views = [v for v in selection.scored_views() if v in annotated and v not in self.test_views]

    def part(
        self, part: str, views: Sequence[str], exclude_missing: bool | None = None
    ) -> tuple[np.ndarray, dict[str, LeftOut]]:
        """The numbers of a part's clips in some views, and what each view lacks.

        `exclude_missing` is None where the command has no such option.
        """
        in_part, left_out = flags(pc.equal(self.clips["part"], part)), {}
        for view in views:
            clips = np.flatnonzero(in_part & flags(pc.equal(self.clips["view"], view)))
            missing = clips[self.rows[clips] < 0]
            if len(missing) and not exclude_missing:
                raise UserError(
                    f"{len(missing):,} of {len(clips):,} {part} clips of {view} are not in {self.file.path}: "
                    f"{self.named(missing)}. Write a row for each, with its video and frames as in the manifest "
                    f"(the file's first video is {self.file.videos[0]!r})"
                    + ("." if exclude_missing is None else ", or leave them out with --exclude-missing.")
                )
            left_out[view] = LeftOut(missing=len(missing), zero_length=self.selection.empty_clips(view, part))
        in_views = flags(pc.is_in(self.clips["view"], pa.array(views, pa.string())))
        return np.flatnonzero(in_part & in_views & (self.rows >= 0)), left_out

    def named(self, clips: np.ndarray) -> str:
        return some(map(describe, self.clips.take(clips).to_pylist()), 3)

    def unused_rows(self, clips: np.ndarray) -> int:
        return len(self.file.videos) - len(np.unique(self.rows[clips]))
