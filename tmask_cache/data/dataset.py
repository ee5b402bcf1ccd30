"""The manifest's clips over a token cache, as a PyTorch dataset."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import Dataset

from tmask_cache.cache.reader import TokenCache
from tmask_cache.data.clips import CachedClips
from tmask_cache.data.selection import CLIP_COLUMNS, label_numbers
from tmask_cache.errors import UserError
from tmask_cache.settings import PARTS, DataSettings, Part
from tmask_cache.system.files import PathLike
from tmask_cache.workspace import Workspace

Window = Literal["first", "middle", "last", "random"]
_WINDOWS: tuple[str, ...] = get_args(Window)


class ClipDataset(Dataset[tuple[Tensor, int]]):
    """Each item is a clip's float32 tokens [frames, patches, dim] and its label's place in `classes`.

    `views` defaults to the training views, and for `test` to all. `window` defaults to `random` for `train`, else to
    `middle`. Random windows come from PyTorch's generator, which a DataLoader seeds for each worker and epoch.
    A video backbone has time steps in place of frames.
    """

    def __init__(
        self,
        part: Part = "train",
        settings: DataSettings | None = None,
        workspace: PathLike | None = None,
        *,
        views: Sequence[str] = (),
        window: Window | None = None,
    ) -> None:
        if part not in PARTS:
            raise UserError(f"There is no part {part!r}. Give one of: {', '.join(PARTS)}.")
        self.window = window or ("random" if part == "train" else "middle")
        allowed = _WINDOWS if part == "train" else _WINDOWS[:3]
        if self.window not in allowed:
            raise UserError(f"The {part} clips have no window {window!r}. Give one of: {', '.join(allowed)}.")
        data = CachedClips(Workspace(workspace), settings or DataSettings())
        views = [views] if isinstance(views, str) else views
        clips = data.scored(part, views or (() if part == "test" else data.train_views)).clips
        if not len(clips):
            raise UserError(f"There are no extracted {part} clips. `tmask-cache info` shows what is missing.")
        self.cache: TokenCache = data.cache.require_tokens().hold()
        self.classes: list[str] = data.classes
        """Of the training clips. Any other label has a number past the end."""
        self.clips: pa.Table = clips.table.select(CLIP_COLUMNS)
        """One row per item."""
        self.labels: np.ndarray = label_numbers(clips.labels, data.classes)
        # Arrays and not lists: a forked worker that reads a list copies it, by touching its reference counts.
        videos = clips.table["video"].combine_chunks().dictionary_encode()
        self._names, self._videos = videos.dictionary.to_pylist(), videos.indices.to_numpy()
        self._pool, self._starts, self._length = clips.pools.sources, clips.pools.test_windows(), clips.pools.window
        self._stride = clips.pools.stride

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        starts = self._starts[index].tolist()
        if self.window == "random":
            start = self._stride * int(torch.randint(starts[0] // self._stride, starts[-1] // self._stride + 1, ()))
        else:
            start = starts[_WINDOWS.index(self.window)]
        tokens = self.cache.tokens(self._names[self._videos[index]], self._pool[start : start + self._length].ravel())
        return torch.from_numpy(tokens), int(self.labels[index])

    def __getstate__(self) -> dict[str, Any]:
        # The index and the frame times cover the whole cache. A spawned worker reads them from the disk.
        return {**vars(self), "cache": TokenCache(self.cache.path).hold()}
