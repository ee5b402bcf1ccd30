"""The manifest in a workspace: one Parquet file, with everything but the clips in its metadata."""

import json
import os
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import SCHEMA, EmptyRows, Manifest, video_path
from tmask_cache.manifest.importers.driveact import with_particulars
from tmask_cache.manifest.poses import Pose
from tmask_cache.system.files import check_version, digest, replacing
from tmask_cache.workspace import Workspace

VERSION = 1
_KEY = b"tmask_cache"
_PROBES = 64


def load_manifest(workspace: Workspace) -> Manifest:
    path = workspace.manifest
    if not path.exists():
        raise UserError(
            f"The workspace {workspace.root} has no manifest. Make one with `tmask-cache import driveact ROOT`, "
            "`tmask-cache import csv FILE` or `tmask-cache import folder ROOT`, or choose another --workspace."
        )
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            about = json.loads((file.schema_arrow.metadata or {})[_KEY])
            check_version(path, about["version"], VERSION)
            table = file.read().replace_schema_metadata()
        if about.pop("digest") != digest(about) or len(table) != about["rows"] or not table.schema.equals(SCHEMA):
            raise ValueError("its description does not match its content")
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException) as error:
        cause = "it has no description" if isinstance(error, KeyError) else str(error).strip()
        raise UserError(
            f"The manifest {path} is damaged or unreadable ({cause}). Import the dataset again with --replace; "
            "cached tokens are kept."
        ) from None
    place = _where_now(workspace, about["root"], table["video"])
    manifest = Manifest(
        table=table,
        kind=about["kind"],
        root=_path(workspace, about["root"], place),
        default_task=about["default_task"],
        default_views=tuple(about["default_views"]),
        notes=tuple(about["notes"]),
        left_out=tuple(EmptyRows(**entry) for entry in about["left_out"]),
        poses={view: Pose.from_json(pose) for view, pose in about["poses"].items()},
        view_aliases=about["view_aliases"],
        source=about["source"] and _path(workspace, about["source"], place),
        video_fps=about.get("video_fps"),
    )
    return with_particulars(manifest)


def save_manifest(workspace: Workspace, manifest: Manifest, replace: bool = False) -> list[str]:
    """Store the manifest, and return notes on what that changed. Another dataset's is kept unless `replace`."""
    changes = _compare(workspace, manifest, replace) if workspace.manifest.exists() else []
    about = {
        "version": VERSION,
        "kind": manifest.kind,
        "rows": len(manifest.table),
        "root": _both_ways(workspace, manifest.root),
        "source": manifest.source and _both_ways(workspace, manifest.source),
        "video_fps": manifest.video_fps,
        "default_task": manifest.default_task,
        "default_views": manifest.default_views,
        "view_aliases": manifest.view_aliases,
        "notes": manifest.notes,
        "left_out": [entry._asdict() for entry in manifest.left_out],
        "poses": {view: pose.to_json() for view, pose in manifest.poses.items()},
    }
    described = json.dumps({**about, "digest": digest(about)})
    table = manifest.table.select(SCHEMA.names).cast(SCHEMA).replace_schema_metadata({_KEY: described})
    try:
        with replacing(workspace.manifest) as partial:
            pq.write_table(table, partial, write_page_checksum=True)
    except OSError as error:
        raise UserError(
            f"{workspace.manifest} cannot be written: {error.strerror or error}. Choose a --workspace that is a "
            "writable folder with free space."
        ) from None
    return changes


def _both_ways(workspace: Workspace, path: Path) -> dict[str, str]:
    return {"absolute": str(path), "relative": os.path.relpath(path.resolve(), workspace.root.resolve())}


def _path(workspace: Workspace, stored: dict[str, str], place: str) -> Path:
    return Path(stored[place]) if place == "absolute" else (workspace.root / stored[place]).resolve()


def _where_now(workspace: Workspace, root: dict[str, str], videos: pa.ChunkedArray) -> str:
    """Whether the dataset stayed where it was or moved with the workspace, judged by a few of its videos."""
    roots = {place: _path(workspace, root, place) for place in ("absolute", "relative")}
    if os.path.realpath(roots["absolute"]) == str(roots["relative"]):
        return "absolute"
    probes = [videos[row].as_py() for row in range(0, len(videos), len(videos) // _PROBES + 1)]

    def evidence(place: str) -> tuple[int, bool]:
        found = sum(os.access(video_path(roots[place], video), os.F_OK) for video in probes)
        return found, os.access(roots[place], os.F_OK)

    return max(roots, key=evidence)


def _compare(workspace: Workspace, new: Manifest, replace: bool) -> list[str]:
    try:
        old = load_manifest(workspace)
    except UserError:
        if not replace:
            raise
        return ["Replaced a manifest that could not be read."]
    if _same_dataset(old, new):
        return [f"Imported this dataset again: {'; '.join(_differences(old, new)) or 'the clips are unchanged'}."]
    held = f"another dataset ({old.kind}, {old.source or old.root})"
    if not replace:
        raise UserError(
            f"The workspace {workspace.root} holds {held}. Give {new.source or new.root} its own --workspace, "
            "or add --replace."
        )
    return [f"Replaced the manifest of {held}."]


def _same_dataset(old: Manifest, new: Manifest) -> bool:
    if old.source and new.source and old.source.resolve() == new.source.resolve():
        return True
    if old.kind == new.kind == "driveact":  # Events name their run, whichever views and folders are present.
        return pc.any(pc.is_in(new.table["event"], old.table["event"])).as_py()
    clip = [name for name in SCHEMA.names if name not in ("split", "part")]
    return old.table.equals(new.table) or _rows(old.table, clip).sort().equals(_rows(new.table, clip).sort())


def _rows(table: pa.Table, columns: list[str]) -> pa.Array:
    """The distinct rows, each as one string."""
    texts = [table[name].cast(pa.string()).fill_null("") for name in columns]
    return pc.unique(pc.binary_join_element_wise(*texts, "\0"))


def _differences(old: Manifest, new: Manifest) -> list[str]:
    found = [f"its root is now {new.root}"] if old.root.resolve() != new.root.resolve() else []
    named: dict[str, tuple[Any, Any]] = {"views": (old.views, new.views), "tasks": (old.tasks, new.tasks)}
    for what, (before, after) in named.items():
        for verb, these, others in (("added", after, before), ("removed", before, after)):
            if names := [name for name in these if name not in others]:
                found.append(f"{verb} the {what} {some(names)}")
    if not old.table.equals(new.table):
        before, after = _rows(old.table, SCHEMA.names), _rows(new.table, SCHEMA.names)
        common = pc.is_in(after, before).true_count
        found.append(
            f"{len(after) - common:,} rows are new or changed, and {len(before) - common:,} earlier ones are gone "
            f"({len(old.table):,} rows before, {len(new.table):,} now)"
        )
    if old.poses != new.poses:
        found.append("the camera poses changed")
    return found
