"""The distances between frames, with their mode and tau."""

import numpy as np
from matplotlib.figure import Figure

from tmask_cache.runs.thresholds import Threshold


def distance_histogram(threshold: Threshold) -> Figure:
    figure = Figure(figsize=(6.4, 3.6))
    figure.subplots_adjust(left=0.11, right=0.97, bottom=0.15, top=0.89)
    axes = figure.add_subplot()
    counts = np.array(threshold.histogram)
    edges = np.arange(len(counts) + 1) * threshold.bin_width
    axes.stairs(100 * counts / counts.sum(), edges, fill=True, color="#7fa8cf")
    axes.axvspan(
        0,
        threshold.tau,
        color="black",
        alpha=0.07,
        linewidth=0,
        label=f"masked: {threshold.masked_fraction:.1%} of all tokens",
    )
    axes.axvline(threshold.mode, color="#333333", linestyle="--", label=f"mode {threshold.mode:.3f}")
    axes.axvline(threshold.tau, color="#c4452d", label=f"tau {threshold.tau:.3f} = mode + {threshold.delta:g}")
    axes.set(
        xlim=(0, edges[-1]),
        xlabel="L1 distance between consecutive frames (mean over channels)",
        ylabel="Token pairs (%)",
        title=f"Token distances in {threshold.clips} training clips",
    )
    axes.margins(y=0.35)
    lines_right = threshold.tau > edges[-1] / 2
    axes.legend(loc="upper left" if lines_right else "upper right", framealpha=0.9, edgecolor="none", fontsize="small")
    axes.spines[["top", "right"]].set_visible(False)
    return figure
