"""A new import beside the manifest that it replaces: whether both are one dataset, what changed, and what stays."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.errors import some
from tmask_cache.manifest.clips import SCHEMA, Manifest

CLIP_KEY = ("video", "start_frame", "end_frame", "start_seconds", "end_seconds")


def row_ids(old: pa.Table, new: pa.Table, columns: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """For the rows of both tables, small numbers that are equal where these columns are."""
    ids, bound = np.zeros(len(old) + len(new), np.int64), 1
    for name in columns:
        values = pa.chunked_array([*old[name].chunks, *new[name].chunks], new[name].type).combine_chunks()
        encoded = values.dictionary_encode(null_encoding="encode")
        if bound * len(encoded.dictionary) >= 2**63:
            ids, bound = _renumbered(ids), len(ids)
        ids, bound = ids * len(encoded.dictionary) + encoded.indices.to_numpy(), bound * len(encoded.dictionary)
    ids = _renumbered(ids)
    return ids[: len(old)], ids[len(old) :]


def _renumbered(ids: np.ndarray) -> np.ndarray:
    return pa.array(ids).dictionary_encode().indices.to_numpy().astype(np.int64)


def in_earlier_order(new: pa.Table, old: pa.Table) -> pa.Table:
    """Rows that `old` has too are put in its order, since a run's identity depends on the order of its clips."""
    if new.equals(old):
        return new
    old_ids, new_ids = row_ids(old, new, SCHEMA.names)
    old_rows, new_rows = np.argsort(old_ids, kind="stable"), np.argsort(new_ids, kind="stable")
    old_ids, new_ids = old_ids[old_rows], new_ids[new_rows]
    # The nth copy of a repeated row takes the place of its nth copy.
    places = np.searchsorted(old_ids, new_ids) + np.arange(len(new)) - np.searchsorted(new_ids, new_ids)
    known = places < np.searchsorted(old_ids, new_ids, "right")
    order = np.arange(len(new))
    order[np.sort(new_rows[known])] = new_rows[known][np.argsort(old_rows[places[known]])]
    return new.take(order)


def share_clips(old: pa.Table, new: pa.Table) -> bool:
    return bool(np.isin(*row_ids(old, new, [*CLIP_KEY, "label"])).any())


def same_dataset(old: Manifest, new: Manifest) -> bool:
    if old.source and new.source and old.source.resolve() == new.source.resolve():
        return True
    if old.kind == new.kind == "driveact":  # Events name their run, whichever views and folders are present.
        return pc.any(pc.is_in(new.table["event"], old.table["event"])).as_py()
    if old.kind == new.kind == "table" and old.root.resolve() == new.root.resolve():
        return share_clips(old.table, new.table)
    clip = [name for name in SCHEMA.names if name not in ("split", "part")]
    background = pa.array([old.background, new.background], pa.string())
    annotated = (table.filter(pc.invert(pc.is_in(table["label"], background))) for table in (old.table, new.table))
    return old.table.equals(new.table) or not np.setxor1d(*row_ids(next(annotated), next(annotated), clip)).size


def differences(old: Manifest, new: Manifest) -> list[str]:
    found = [f"its root is now {new.root}"] if old.root.resolve() != new.root.resolve() else []
    for what, before, after in (("views", old.views, new.views), ("tasks", old.tasks, new.tasks)):
        for verb, these, others in (("added", after, before), ("removed", before, after)):
            if names := [name for name in these if name not in others]:
                found.append(f"{verb} the {what} {some(names)}")
    if not old.table.equals(new.table):
        old_ids, new_ids = row_ids(old.table, new.table, SCHEMA.names)
        added, gone = (~np.isin(new_ids, old_ids)).sum(), (~np.isin(old_ids, new_ids)).sum()
        found.append(
            f"{added:,} rows are new or changed, and {gone:,} earlier ones are gone "
            f"({len(old.table):,} rows before, {len(new.table):,} now)"
        )
    if old.draw and new.draw and old.draw != new.draw:
        found.append("the parts were drawn anew")
    if old.video_fps != new.video_fps:
        found.append(f"--video-fps is now {new.video_fps or 'unset'}")
    if old.background != new.background:
        found.append(f"--background is now {new.background or 'unset'}")
    if old.poses != new.poses:
        found.append("the camera poses changed")
    return found
