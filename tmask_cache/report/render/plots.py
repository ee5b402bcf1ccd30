"""The look that all figures share, and their files."""

import io
import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from tmask_cache.report.render.document import Number
from tmask_cache.system.progress import log

MOST_NAMED = 60
"""Classes beyond which a figure has no room for their names."""
_COLOURS = "#4878a8 #e08a1e #3d9a5b #c4452d #8560b0 #7a5445 #d873b5 #6e6e6e #a5a520 #22aebf".split()  # noqa: SIM905
_MARKERS = "o^sDvP"
_MORE_SCRIPTS = ("Noto Sans CJK JP", "Hiragino Sans", "Microsoft YaHei", "Arial Unicode MS")
_LONGEST_LABEL = 48


@contextmanager
def house_style() -> Iterator[None]:
    """Figures are built and saved inside this, whatever the user's matplotlibrc says."""
    installed = get_font_names()
    style: dict[Any, Any] = {
        "text.parse_math": False,
        "font.family": ["DejaVu Sans", *(name for name in _MORE_SCRIPTS if name in installed), "sans-serif"],
        "font.size": 9,
        "axes.titlesize": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
        "pdf.fonttype": 42,
        # The browser draws the page's text, so that any script shows.
        "svg.fonttype": "none",
        "svg.hashsalt": "tmask-cache",
    }
    with matplotlib.rc_context(), warnings.catch_warnings(record=True) as caught:
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(style)
        warnings.filterwarnings("default", "Glyph .* missing")
        yield
    glyphs = [warning for warning in caught if str(warning.message).startswith("Glyph")]
    if glyphs:
        log.info("Some characters have no font here and are boxes in the PDF figures. The page shows them.")
    for warning in caught:
        if warning not in glyphs:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


def label(name: str, longest: int = _LONGEST_LABEL) -> str:
    """A user's name on one line, cut in the middle if long: names often differ only at their ends."""
    name = "".join(character if character.isprintable() else " " for character in name)
    half = longest // 2
    return name if len(name) <= longest else f"{name[: half - 1]}…{name[-half:]}"


def panels(count: int, columns: int, width: float, height: float, extra: float = 0) -> tuple[Figure, list[Axes]]:
    """A grid of panels, each of this size in inches, with `extra` inches of height for a legend."""
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(columns * width, rows * height + extra), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, number + 1) for number in range(count)]


def bare(axes: Axes) -> None:
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="#cccccc")


def symbols(count: int) -> list[tuple[str, str]]:
    """A marker and a colour for each of several series."""
    return list(itertools.islice(itertools.cycle(itertools.product(_MARKERS, _COLOURS)), count))


def series(axes: Axes, places: Sequence[float], scores: Sequence[Number | None], number: int = 0) -> ErrorbarContainer:
    """A line through the scores that exist, with their intervals or spreads as bars, in the style of this number."""

    def bars(score: Number) -> tuple[float, float]:
        ends = score.interval
        return (score.value - ends.low, ends.high - score.value) if ends else (score.spread or 0, score.spread or 0)

    points = [(x, score.value, *bars(score)) for x, score in zip(places, scores, strict=True) if score]
    x, y, *errors = np.reshape(points, (-1, 4)).T
    style: dict[str, Any] = {"color": _COLOURS[number], "marker": _MARKERS[number], "markersize": 4, "linewidth": 1}
    return axes.errorbar(x, y, errors, clip_on=False, **style)


def text_inches(names: list[str]) -> float:
    """Roughly the width of the longest at 8 points."""
    return 0.07 * float(np.max([len(name) + sum(ord(character) > 0x2E7F for character in name) for name in names]))


def saved(figure: Figure) -> tuple[bytes, bytes]:
    """As SVG and as PDF. They hold no date, so the same records give the same files."""
    svg, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(svg, format="svg", dpi=150, metadata={"Date": None})
    figure.set_layout_engine("none")  # The layout is done, and it is most of the cost.
    figure.savefig(pdf, format="pdf", dpi=200, metadata={"CreationDate": None})
    return svg.getvalue(), pdf.getvalue()
