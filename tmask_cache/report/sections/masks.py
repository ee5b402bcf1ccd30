"""The fitted threshold, and where its mask falls."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from tmask_cache.errors import some
from tmask_cache.report.experiment import Experiment
from tmask_cache.report.methods import Method
from tmask_cache.report.render.document import Block, Number, Plot, Table
from tmask_cache.report.render.histogram import distance_histogram
from tmask_cache.report.render.plots import BASELINE, bare, label, panels, text_inches
from tmask_cache.report.strips import Strip, load_strips
from tmask_cache.runs.thresholds import Threshold, list_thresholds

_DIMMED = 0.3
_TINT = np.array([20, 40, 110])


def illustrated(experiment: Experiment) -> dict[int, Method]:
    """The T-Mask method of each featured setup that has one, by the setup's number."""
    leads = (experiment.leading(methods)[-1] for methods in experiment.featured)
    return {number: method for number, method in enumerate(leads, 1) if method.mask == "tmask"}


def threshold_section(experiment: Experiment) -> Iterator[Block]:
    saved = {threshold.name: threshold for threshold in list_thresholds(experiment.workspace)}
    shown = False
    for number, methods in enumerate(experiment.featured, 1):
        runs = [
            run for method in (*experiment.leading(methods), *methods) for run in (method.first, *method.candidates)
        ]
        if threshold := next((saved[run.threshold] for run in runs if run.threshold in saved), None):
            yield from threshold_blocks(threshold, methods[0].setup, number)
            shown = True
    if experiment.has_masks and not shown:
        yield "No run here used a fitted threshold, so there is no histogram of distances."


def threshold_blocks(threshold: Threshold, setup: str, number: int) -> Iterator[Block]:
    yield Plot(
        f"distances-{number}",
        f"Distances between frames: {setup}",
        f"The fit for split {threshold.settings['split']}. The last bin holds all larger distances. A run with another "
        "delta or tau masks another share.",
        distance_histogram(threshold),
    )
    if not threshold.convergence:
        yield "To see how few clips the fit needs, sweep a pipeline that has survey = true, such as probes."
        return
    clips, means, spreads = np.array([[own.clips, own.mean, own.spread] for own in threshold.convergence]).T
    figure, (axes,) = panels(1, 1, 5, 2.8)
    axes.errorbar(clips, means, spreads, color=BASELINE, marker="o", markersize=4, linewidth=1, capsize=2)
    axes.set(
        xscale="log", xlabel="Training clips in the sample", ylabel="KL(all clips || sample), nats", ylim=(0, None)
    )
    axes.set_xticks(clips, [f"{count:.0f}" for count in clips])
    axes.xaxis.set_minor_locator(NullLocator())
    caption = (
        "KL divergence between the histograms of all training clips and of a sample: mean ± SD over random draws. "
        "As in the fit, clips that are too short for a window count only where there are no others."
    )
    yield Plot(f"convergence-{number}", f"How few clips stand for all: {setup}", caption, figure)
    rows = [(own.clips, Number(own.mean, own.spread, 4)) for own in threshold.convergence]
    title = f"KL divergence by sample size: {setup}"
    yield Table(f"convergence-{number}", title, caption, ["Clips", "KL, nats"], rows, grouped=False, folded=True)


def masks_section(experiment: Experiment) -> Iterator[Block]:
    if experiment.has_masks and not illustrated(experiment):
        yield "No probe has run with T-Mask."
    for number, method in illustrated(experiment).items():
        run = method.first
        which = f"tau {run.tau:.3f}, split {run.settings['split']}"
        if frequency := run.mask_frequency():
            yield Plot(
                f"mask-frequency-{number}",
                f"How often each patch is masked: {method.setup}",
                f"Over all frames of the test clips, at {which}. A clip's first frame is never masked.",
                _heat_maps(frequency),
            )
        strips = load_strips(experiment.workspace, run)
        if strips:
            yield Plot(
                f"mask-strips-{number}",
                f"Masked patches, dimmed: {method.setup}",
                f"Frames of one test clip per view, as the backbone saw them, at {which}. Blue patches are masked.",
                strip_figure(strips),
            )
        if lacking := [view for view in frequency if view not in {strip.view for strip in strips}]:
            yield f"There is no frame strip for {some(lacking)}: that needs the videos and the cache."


def _square(patches: np.ndarray) -> np.ndarray:
    side = math.isqrt(patches.shape[-1])
    return patches.reshape(*patches.shape[:-1], side, side)


def _heat_maps(frequency: dict[str, np.ndarray]) -> Figure:
    width = max(1.7, text_inches([label(view) for view in frequency]), 3 / len(frequency))
    figure, all_axes = panels(len(frequency), max(1, int(10.5 / width)), width, 1.9, 0.1)
    for axes, (view, patches) in zip(all_axes, frequency.items(), strict=True):
        image = axes.imshow(100 * _square(patches), cmap="viridis", vmin=0, vmax=100, interpolation="nearest")
        axes.set_title(f"{label(view)}\n{patches.mean():.1%} masked", size=8)
        bare(axes)
    figure.colorbar(image, ax=all_axes, label="Masked (%)", shrink=0.75, aspect=12, pad=0.02)
    return figure


def dimmed(strip: Strip) -> np.ndarray:
    """The frames, with masked patches darkened and tinted: a grey video may be dark by itself."""
    keep = _square(strip.keep)
    patch = np.arange(strip.pixels.shape[1]) * keep.shape[-1] // strip.pixels.shape[1]
    kept = keep[:, patch][:, :, patch, None]
    return np.where(kept, strip.pixels, _DIMMED * strip.pixels + (1 - _DIMMED) * _TINT).astype(np.uint8)


def strip_figure(strips: list[Strip]) -> Figure:
    figure, all_axes = panels(len(strips), 1, max(6, 1.1 * len(strips[0].frames)), 1.35)
    for axes, strip in zip(all_axes, strips, strict=True):
        frames = np.pad(dimmed(strip), ((0, 0), (0, 0), (0, 2), (0, 0)), constant_values=255)
        axes.imshow(np.hstack(list(frames)), interpolation="none")
        axes.set_title(f"{label(strip.view)}: {label(strip.label)}", loc="left", size=8, pad=3)
        axes.set_axis_off()
    return figure
