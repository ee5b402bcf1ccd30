"""Segments as a table and as a picture."""

import csv
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

from tmask_cache.predict.segments import Segment
from tmask_cache.system.files import no_formula, replacing, write_json

FORMAT_VERSION = 1
_MOST_INCHES = 60
_LONGEST_NAME = 48


def write_segments(path: Path, segments: Sequence[Segment], about: dict[str, str]) -> None:
    rows = [dataclasses.asdict(segment) for segment in segments]
    if path.suffix.lower() == ".json":
        write_json(path, {"format_version": FORMAT_VERSION, **about, "segments": rows})
        return
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow({**row, "label": no_formula(row["label"]), "confidence": round(row["confidence"], 4)})


def class_colours(segments: Sequence[Segment]) -> dict[str, tuple[float, float, float]]:
    """For the labels that occur, in sorted order. The dark half of the palette is used first."""
    labels = sorted({segment.label for segment in segments})
    return {label: colormaps["tab20"](2 * n % 20 + n // 10 % 2)[:3] for n, label in enumerate(labels)}


def timeline(segments: Sequence[Segment], title: str) -> Figure:
    """A row for each label that occurs, and the confidence below."""
    colours = class_colours(segments)
    inches = min(_MOST_INCHES, 0.3 + 0.26 * len(colours))
    figure = Figure(figsize=(10, inches + 1.8), layout="constrained")
    rows, below = figure.subplots(2, sharex=True, height_ratios=[inches, 0.8])
    for row, (label, colour) in enumerate(colours.items()):
        spans = [(segment.start, segment.end - segment.start) for segment in segments if segment.label == label]
        # The outline keeps a segment in sight that is narrower than a pixel.
        rows.broken_barh(spans, (row - 0.38, 0.76), color=colour, linewidth=0.4)
    names = [label if len(label) <= _LONGEST_NAME else label[: _LONGEST_NAME - 1] + "…" for label in colours]
    rows.set_yticks(range(len(colours)), names, parse_math=False, usetex=False)
    rows.set_ylim(len(colours) - 0.4, -0.6)
    rows.set_title(title, parse_math=False, usetex=False, fontsize="medium")
    edges = [*(segment.start for segment in segments), segments[-1].end]
    below.stairs([segment.confidence for segment in segments], edges, fill=True, color="#7fa8cf")
    below.set(xlim=(0, edges[-1]), ylim=(0, 1), xlabel="Time (s)", ylabel="Confidence")
    for axes in (rows, below):
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="x", alpha=0.25)
    return figure
