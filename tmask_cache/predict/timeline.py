"""A video's segments and probabilities as a picture."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from tmask_cache.manifest.clips import UNKNOWN
from tmask_cache.predict.segments import Probabilities, Segment

_MOST_INCHES = 60
_INCHES_PER_CLASS = 0.2
_LONGEST_NAME = 48
_COLUMNS = 1200
_GREY = (0.6, 0.6, 0.6)


def class_colours(segments: Sequence[Segment]) -> dict[str, tuple[float, float, float]]:
    """For the labels that occur, in sorted order. The dark half of the palette is used first."""
    labels = sorted({segment.label for segment in segments} - {UNKNOWN})
    colours = {label: colormaps["tab20"](2 * n % 20 + n // 10 % 2)[:3] for n, label in enumerate(labels)}
    return colours | {UNKNOWN: _GREY}


def timeline(segments: Sequence[Segment], found: Probabilities, classes: Sequence[str], title: str) -> Figure:
    """A row for each class, shaded by its probability, with its segments outlined; and their confidence below."""
    inches = min(_MOST_INCHES, 0.3 + _INCHES_PER_CLASS * len(classes))
    figure = Figure(figsize=(10, inches + 1.8), layout="constrained")
    rows, below = figure.subplots(2, sharex=True, height_ratios=[inches, 0.8])
    start, end = found.seconds[[0, -1]].tolist()
    shades = rows.imshow(
        _in_columns(found),
        colormaps["Blues"],
        aspect="auto",
        interpolation="nearest",
        extent=(start, end, len(classes) - 0.5, -0.5),
        vmin=0,
        vmax=1,
    )
    figure.colorbar(shades, cax=rows.inset_axes((1.01, 0, 0.015, 1)), label="Probability")
    for row, name in enumerate(classes):
        spans = [(segment.start, segment.end - segment.start) for segment in segments if segment.label == name]
        rows.broken_barh(spans, (row - 0.5, 1), facecolor="none", edgecolor="#e0701e", linewidth=0.9)
    names = [name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…" for name in classes]
    named = range(0, len(classes), 1 + int(_INCHES_PER_CLASS * len(classes) / _MOST_INCHES))
    rows.set_yticks(named, [names[row] for row in named], parse_math=False, usetex=False, fontsize="small")
    rows.set_title(title, parse_math=False, usetex=False, fontsize="medium")
    edges, confidence = [*(segment.start for segment in segments), end], np.array([s.confidence for s in segments])
    unknown = np.array([segment.label == UNKNOWN for segment in segments])
    below.stairs(confidence * ~unknown, edges, fill=True, color="#f0b080")
    if unknown.any():
        below.stairs(confidence * unknown, edges, fill=True, color=_GREY, label=UNKNOWN)
        below.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, frameon=False, fontsize="small")
    below.set(xlim=(start, end), ylim=(0, 1), xlabel="Time (s)", ylabel="Confidence")
    below.spines[["top", "right"]].set_visible(False)
    return figure


def _in_columns(found: Probabilities) -> np.ndarray:
    """[classes, columns]: the mean over equal stretches of time, so that a long video draws as fast as a short one."""
    edges, lengths = np.linspace(found.seconds[0], found.seconds[-1], _COLUMNS + 1), np.diff(found.seconds)
    sums = (np.interp(edges, found.seconds, np.append(0, np.cumsum(row * lengths))) for row in found.values.T)
    return np.diff(list(sums)) / np.diff(edges)
