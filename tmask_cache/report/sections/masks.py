"""The fitted threshold, and where its mask falls."""

import math
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from tmask_cache.errors import UserError, some
from tmask_cache.report.experiment import Experiment
from tmask_cache.report.methods import T_MASK, Method, grouped, mask_name
from tmask_cache.report.render.document import Block, Number, Plot, Table
from tmask_cache.report.render.histogram import distance_histogram
from tmask_cache.report.render.plots import bare, label, panels, series, text_inches
from tmask_cache.report.strips import Strip, load_strips
from tmask_cache.runs.thresholds import Threshold

_MOST_RULES = 4
_DIMMED = 0.3
_TINT = np.array([20, 40, 110])


def illustrated(experiment: Experiment) -> dict[str, Method]:
    """A method for each mask of each featured setup, T-Mask first, by the ending of its files' names."""
    found: dict[str, Method] = {}
    for number, methods in enumerate(experiment.featured, 1):
        rules = grouped((m for m in methods if m.masked and m.first.kind == "probe"), lambda m: mask_name(m.identity))
        leads = sorted(
            (experiment.leading(same)[-1] for same in rules.values()), key=lambda m: m.identity.mask != T_MASK
        )
        found |= {f"{number}-{n}" if n > 1 else str(number): lead for n, lead in enumerate(leads[:_MOST_RULES], 1)}
    return found


def threshold_section(experiment: Experiment) -> Iterator[Block]:
    for number, methods in enumerate(experiment.featured, 1):
        runs = (run for m in (*experiment.leading(methods), *methods) for run in (m.first, *m.candidates))
        paths = (experiment.workspace.thresholds / f"{run.threshold}.json" for run in runs if run.threshold)
        try:
            if path := next((path for path in paths if path.exists()), None):
                yield from threshold_blocks(Threshold.read(path), methods[0].setup, number)
            elif any(method.first.tau is not None for method in methods):
                yield f"{methods[0].setup}: no fitted threshold is saved, so there is no histogram of distances."
        except UserError as error:
            yield str(error)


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
    clips = [size.clips for size in threshold.convergence]
    divergences = [Number(size.mean, size.spread, 4) for size in threshold.convergence]
    figure, (axes,) = panels(1, 1, 5, 2.8)
    series(axes, clips, divergences)
    axes.set(
        xscale="log", xlabel="Training clips in the sample", ylabel="KL(all clips || sample), nats", ylim=(0, None)
    )
    axes.set_xticks(clips, list(map(str, clips)))
    axes.xaxis.set_minor_locator(NullLocator())
    caption = (
        "KL divergence between the histograms of all training clips and of a sample: mean ± SD over random draws. "
        "As in the fit, clips that are too short for a window count only where there are no others."
    )
    yield Plot(f"convergence-{number}", f"How few clips stand for all: {setup}", caption, figure)
    rows = list(zip(clips, divergences, strict=True))
    title = f"KL divergence by sample size: {setup}"
    yield Table(f"convergence-{number}", title, caption, ["Clips", "KL, nats"], rows, grouped=False, folded=True)


def masks_section(experiment: Experiment) -> Iterator[Block]:
    for number, method in illustrated(experiment).items():
        run, name = method.first, f"{mask_name(method.identity)}; {method.setup}"
        which = f"in split {run.identity.split}" + ("" if run.tau is None else f", at tau {run.tau:.3f}")
        if frequency := run.mask_frequency():
            yield Plot(
                f"mask-frequency-{number}",
                f"How often each patch is masked: {name}",
                f"Over all frames of the test clips, {which}.",
                _heat_maps({view: frequency[view] for view in experiment.views if view in frequency}),
            )
        strips = sorted(load_strips(experiment.workspace, run), key=lambda strip: experiment.views.index(strip.view))
        if strips:
            yield Plot(
                f"mask-strips-{number}",
                f"Masked patches, dimmed: {name}",
                f"Frames of one test clip per view, as the backbone saw them, {which}. Blue patches are masked.",
                strip_figure(strips),
            )
        if lacking := [view for view in frequency if view not in {strip.view for strip in strips}]:
            yield f"{name}: no frame strip for {some(lacking)}. That needs the videos, the cache and the rule's code."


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
