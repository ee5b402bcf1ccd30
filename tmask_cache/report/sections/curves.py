"""Loss and validation accuracy by epoch."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from tmask_cache.errors import DamagedFile
from tmask_cache.report.experiment import by_validation
from tmask_cache.report.methods import Method
from tmask_cache.report.render.document import Block, Plot
from tmask_cache.report.render.plots import label, panels, symbols
from tmask_cache.runs.record import CURVE

_MOST_LINES = 10
_LONGEST_SETUP = 40
"""Letters of the legend under each panel."""
_COLUMNS = {"train_loss": "Training loss", "val_loss": "Validation loss", "val_balanced": "Validation, balanced (%)"}


def curves_section(methods: Sequence[Method]) -> Iterator[Block]:
    trained = [m for m in methods if all(CURVE in run.checksums or (run.folder / CURVE).exists() for run in m.runs)]
    best, curves = by_validation(trained)[:_MOST_LINES], {}
    for method in (method for method in trained if method in best):
        try:
            curves[method] = [pa.Table.from_pylist(run.curve()) for run in method.runs]
        except DamagedFile as error:
            yield str(error)
    columns = [name for name in _COLUMNS if any(name in c.column_names for runs in curves.values() for c in runs)]
    if not columns:
        return
    several = len({method.setup for method in curves}) > 1
    names = [
        label(method.name) + f"; {label(method.setup, _LONGEST_SETUP * len(columns))}" * several for method in curves
    ]
    across = 1 if len(columns) == 1 or several else 2
    figure, all_axes = panels(
        len(columns), 3, 3.3 if len(columns) > 1 else 6, 2.7, 0.19 * -(-len(names) // across) + 0.1
    )
    colours = [colour for _, colour in symbols(len(curves))]
    for axes, name in zip(all_axes, columns, strict=True):
        for colour, runs in zip(colours, curves.values(), strict=True):
            if found := [curve[name].to_numpy() for curve in runs if name in curve.column_names]:
                mean = np.mean([values[: min(map(len, found))] for values in found], 0)
                axes.plot(np.arange(1, len(mean) + 1), mean, color=colour, linewidth=1.2, marker="o" * (len(mean) < 2))
        axes.set(xlabel="Epoch", ylabel=_COLUMNS[name], ylim=(0, 100 if name == "val_balanced" else None))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    keys = [Line2D([], [], color=colour) for colour in colours]
    figure.legend(keys, names, loc="outside lower center", ncols=across, fontsize=8)
    rest = f" These are the {_MOST_LINES} methods that validate best." * (len(trained) > _MOST_LINES)
    yield Plot("curves", "Training curves", f"The mean over each method's splits and seeds.{rest}", figure)
