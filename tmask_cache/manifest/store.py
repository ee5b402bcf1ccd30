"""The manifest in a workspace: one Parquet file, with everything but the clips in its metadata."""

import json
import os
import re
import shlex
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tmask_cache.errors import UserError, some
from tmask_cache.manifest.clips import SCHEMA, Draw, EmptyRows, Manifest, video_path
from tmask_cache.manifest.importers.driveact import with_particulars
from tmask_cache.manifest.poses import Pose
from tmask_cache.manifest.reimport import differences, same_dataset
from tmask_cache.manifest.sources import SourceFile
from tmask_cache.system.files import check_version, digest, replacing
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace

VERSION = 1
_KEY = b"tmask_cache"
_PROBES = 64


def load_manifest(workspace: Workspace) -> Manifest:
    manifest = _read(workspace)
    if edited := manifest.edited_sources():
        command = ["tmask-cache", "import", *map(str, manifest.command), "--workspace", str(workspace.root)]
        _say_once(
            f"{some(edited, 3)} changed after the import, and the workspace still has the earlier clips. To use the "
            f"changes, run: {shlex.join(command)}"
        )
    return manifest


@cache
def _say_once(note: str) -> None:
    log.warning(note)


def earlier_manifest(workspace: Workspace) -> Manifest | None:
    """What an import is about to replace, if that can be read."""
    try:
        return _read(workspace)
    except UserError:
        return None


def _read(workspace: Workspace) -> Manifest:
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
        draw=_draw(about),
        background=about.get("background"),
        source_files=tuple(
            SourceFile(**file | {"path": _path(workspace, file["path"], place)})
            for file in about.get("source_files", ())
        ),
        command=tuple(
            word if isinstance(word, str) else _path(workspace, word, place) for word in about.get("command", ())
        ),
    )
    return with_particulars(manifest)


def _draw(about: dict[str, Any]) -> Draw | None:
    if "draw" in about:
        return about["draw"] and Draw(**about["draw"])
    # The first release recorded it in a note alone.
    pattern = r"(?:Made ([0-9]+) folds|No parts were given, so the clips were split) by \w+ with seed ([0-9]+)"
    found = next(filter(None, (re.match(pattern, note) for note in about["notes"])), None)
    return Draw(int(found[2]), int(found[1]) if found[1] else None) if found else None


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
        "draw": manifest.draw and manifest.draw._asdict(),
        "background": manifest.background,
        "source_files": [file._asdict() | {"path": _both_ways(workspace, file.path)} for file in manifest.source_files],
        "command": [word if isinstance(word, str) else _both_ways(workspace, word) for word in manifest.command],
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
        old = _read(workspace)
    except UserError:
        if not replace:
            raise
        return ["Replaced a manifest that could not be read."]
    if same_dataset(old, new):
        return [f"Imported this dataset again: {'; '.join(differences(old, new)) or 'the clips are unchanged'}."]
    held = f"another dataset ({old.kind}, {old.source or old.root})"
    if not replace:
        raise UserError(
            f"The workspace {workspace.root} holds {held}. Give {new.source or new.root} its own --workspace, "
            "or add --replace."
        )
    return [f"Replaced the manifest of {held}."]
