"""Small datasets on disk. Import never opens a video, so empty files serve."""

import json
import zipfile
from datetime import timedelta

from tmask_cache.manifest.importing import import_auto, import_csv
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


def imported_file(path, text=None, videos=(), **options):
    """Import a file or folder as `import auto` does, with empty videos beside it."""
    for video in videos:
        write(path.parent / video)
    if text is not None:
        write(path, text if isinstance(text, str) else json.dumps(text))
    import_auto(path, path.parent / "workspace", replace=True, **options)
    return stored(path.parent / "workspace")


def timed(manifest):
    return rows(manifest.table, "video", "label", "start_seconds", "end_seconds")


def write_workbook(path, cells, merged="Z1:Z2"):
    """An .xlsx file by ECMA-376. A timedelta gets the format h:mm:ss, and text that starts with # is an error."""

    def cell(value):
        if isinstance(value, timedelta):
            return f'<c s="1"><v>{value / timedelta(days=1)}</v></c>'
        if not isinstance(value, str):
            return f"<c><v>{value}</v></c>"
        return f'<c t="e"><v>{value}</v></c>' if value[0] == "#" else f'<c t="inlineStr"><is><t>{value}</t></is></c>'

    office = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    data = "".join(f'<row r="{n}">{"".join(map(cell, row))}</row>' for n, row in enumerate(cells, 1))
    link = '<Relationships><Relationship Id="a" Type="' + office + '/{}" Target="{}"/></Relationships>'
    merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>'
    parts = {
        "_rels/.rels": link.format("officeDocument", "xl/workbook.xml"),
        "xl/workbook.xml": f'<workbook xmlns:r="{office}"><sheets><sheet name="A" r:id="a"/></sheets></workbook>',
        "xl/_rels/workbook.xml.rels": link.format("worksheet", "worksheets/a.xml"),
        "xl/styles.xml": '<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="21"/></cellXfs></styleSheet>',
        "xl/worksheets/a.xml": f"<worksheet><sheetData>{data}</sheetData>{merges}</worksheet>",
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path
