"""Small datasets on disk. Import never opens a video, so empty files serve."""

from tmask_cache.manifest.importing import import_csv
from tmask_cache.manifest.store import load_manifest
from tmask_cache.workspace import Workspace


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def stored(workspace):
    return load_manifest(Workspace(workspace))


def imported(folder, text, **options):
    """Import `text` as a CSV, and return the manifest as it loads."""
    import_csv(write(folder / "clips.csv", text), folder / "workspace", replace=True, **options)
    return stored(folder / "workspace")


def rows(table, *columns):
    return list(zip(*(table[column].to_pylist() for column in columns), strict=True))


def said(manifest):
    return "\n".join(manifest.notes)
