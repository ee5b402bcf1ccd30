"""A user's clip embeddings: an HDF5 file whose top-level datasets have one row per clip."""

from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import MAX_ROWS

CHECKED = ("label", "view", "part")
"""Optional, and compared with the manifest."""
_FRAMES = ("start_frame", "end_frame")
_AXES = {"embeddings": ("clips", "dim"), "augmented": ("clips", "variants", "dim")}


@dataclass(frozen=True)
class EmbeddingFile:
    path: Path
    embeddings: np.ndarray
    augmented: np.ndarray
    """[clips, variants, dim]; there may be no variants."""
    videos: list[str]
    spans: list[tuple[int, int]] | None
    """None where every row is a whole video."""
    checked: dict[str, list[str]]
    rows: np.ndarray | None = None
    """Each row's number in the file, where that is not its position here."""
    spreadsheet_rows: bool = False
    readings: np.ndarray | None = None
    """[2, clips], for logits that do not name their classes: the top class in the order taken, and in another."""

    def row_name(self, row: int) -> str:
        number = row if self.rows is None else self.rows[row]
        return f"Row {number}{'' if self.spreadsheet_rows else ' (from 0)'} of {self.path}"


def read_embedding_file(path: Path, free_bytes: int) -> EmbeddingFile:
    if not path.is_file():
        raise UserError(f"There is no file {path}. Give --embeddings an HDF5 file of clip embeddings.")
    try:
        with h5py.File(path, "r") as file:
            found = {name: file[name] for name in (*_AXES, "video", *_FRAMES, *CHECKED) if file.get(name) is not None}
            if lacking := [name for name in ("embeddings", "video") if name not in found]:
                raise UserError(
                    f"{path} has no top-level dataset {lacking[0]!r}; it holds: {some(file) or 'nothing'}. "
                    "Write `embeddings` [clips, dim] and `video` [clips], with `start_frame` and `end_frame`."
                )
            _check_layout(path, found, free_bytes)
            # A value beyond float32 becomes infinite, and is refused with its clip's name.
            with np.errstate(over="ignore"):
                numbers = {name: found[name][()].astype(np.float32, copy=False) for name in _AXES if name in found}
            texts = {name: found[name].asstr("utf-8")[()].tolist() for name in ("video", *CHECKED) if name in found}
            frames = [found[name][()].tolist() for name in _FRAMES if name in found]
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"{path} cannot be read as HDF5 with UTF-8 text: {error}. Write it again.") from None
    embeddings = numbers["embeddings"]
    return EmbeddingFile(
        path,
        embeddings,
        numbers.get("augmented", embeddings[:, None][:, :0]),
        texts.pop("video"),
        list(zip(*frames, strict=True)) if frames else None,
        texts,
    )


def _check_layout(path: Path, found: dict[str, h5py.Dataset], free_bytes: int) -> None:
    """From the shapes and types alone, before anything large is read."""
    sizes: dict[str, int] = {}
    for name, dataset in found.items():
        axes = _AXES.get(name, ("clips",))
        if not isinstance(dataset, h5py.Dataset) or dataset.ndim != len(axes) or not dataset.size:
            shape = f"has shape {dataset.shape}" if isinstance(dataset, h5py.Dataset) else "is no dataset"
            raise UserError(f"In {path}, {name} {shape}. Write it as [{', '.join(axes)}], with no axis empty.")
        for axis, size in zip(axes, dataset.shape, strict=True):
            if sizes.setdefault(axis, size) != size:
                raise UserError(
                    f"In {path}, {name} has {size:,} along {axis} and embeddings has {sizes[axis]:,}. Make them equal."
                )
        if name in _AXES:
            wanted, right = "floating-point numbers", dataset.dtype.kind == "f"
        elif name in _FRAMES:
            wanted, right = "integers", dataset.dtype.kind in "iu"
        else:
            wanted, right = "text", h5py.check_string_dtype(dataset.dtype) is not None
        if not right:
            raise UserError(f"In {path}, {name} has the type {dataset.dtype}. Write it as {wanted}.")
    if sum(name in found for name in _FRAMES) == 1:
        raise UserError(f"{path} has only one of start_frame and end_frame. Write both, or neither for whole videos.")
    # As stored, in float32, and the rows that are picked from that.
    size = sum(dataset.nbytes + 8 * dataset.size for dataset in found.values())
    if size > free_bytes or sizes["clips"] > MAX_ROWS:
        raise UserError(
            f"{path} has {sizes['clips']:,} rows and needs {size / 1e9:,.2f} GB. The limits are {MAX_ROWS:,} rows and "
            f"the {free_bytes / 1e9:,.2f} GB that are free. Write fewer views or variants."
        )
