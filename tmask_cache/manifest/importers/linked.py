"""What the files have in common that annotate one video and link to it: ELAN's, WebVTT and `predict`'s own."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tmask_cache.manifest.importers.table import Annotations, Unlabelled
from tmask_cache.manifest.sheet import Sheet

SUFFIXES = (".eaf", ".vtt")
NAMESAKE = "it names no video, so the one with the file's own name is meant."


class Span(NamedTuple):
    label: str
    """Empty where the span still needs one."""
    start: float
    end: float


def linked_video(path: Path, links: Sequence[str], root: Path) -> str:
    """The first of these paths that leads somewhere from the file's folder. Without any, the file's namesake."""
    places = [Path(os.path.normpath(path.parent / link)) for link in links or [path.stem]]
    place = next((place for place in places if os.access(place, os.F_OK)), places[0])
    return str(place.relative_to(root) if place.is_relative_to(root) else place)


def annotations(
    path: Path, form: str, video: str, spans: Sequence[Span], notes: list[str], label: str = "label", **others: str
) -> Annotations:
    """`label` heads the labels' column, and `others` are columns with one value."""
    columns = {"video": video, **others}
    rows = [(*columns.values(), *span) for span in spans if span.label]
    unlabelled = [Unlabelled(video, span.start, span.end) for span in spans if not span.label]
    names = (*columns, "label", "start_seconds", "end_seconds")
    headers = {name: f"linked {name}" if name == label else name for name in names} | {"label": label}
    sheet = Sheet.of_rows(path, list(headers.values()), rows)
    # `predict` names its files so, and an editor may drop the link.
    return Annotations(
        sheet,
        form,
        headers,
        notes=notes + [f"{len(unlabelled):,} spans have no label yet, and give no clips."] * bool(unlabelled),
        name_key=lambda stem: stem.removesuffix("-segments"),
        unlabelled=unlabelled,
    )
