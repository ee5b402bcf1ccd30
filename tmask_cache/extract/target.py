"""The caches and samplings that an extraction is for. What the user leaves out comes from the existing caches."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from tmask_cache.backbones.catalogue import NAMED, Backbone, load_backbone
from tmask_cache.cache.choice import backbone_name, cache_path, cache_paths, listing, served_samplings
from tmask_cache.cache.identity import Identity
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.settings import PIXELS, Encoding
from tmask_cache.errors import UserError
from tmask_cache.extract.pixel_cache import pixel_identity
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.settings import MAX_FRAMES, Sampling
from tmask_cache.system.hardware import backbone_precision, training_precision
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace


@dataclass(frozen=True)
class Target:
    layout: Layout
    """The cache may not exist yet."""
    sampling: Sampling
    backbone: str
    """The name that loads the model now. The cache may have been made under another."""


def find_targets(
    workspace: Workspace, settings: ExtractSettings, device: torch.device
) -> tuple[list[Target], dict[str, Backbone]]:
    """Backbone by backbone and layer by layer, as they were given; and the loaded backbones by name."""
    given, existing = _given(settings), _existing(workspace, settings)
    if "precision" in given:
        given["precision"] = backbone_precision(settings.precision, device)

    backbones: dict[str, Backbone] = {}
    found: dict[str, tuple[Layout, str]] = {}
    for typed in _backbones(existing, settings):
        encoding, layers = _encoding_for(typed, existing, given, settings)
        if typed == PIXELS:
            identity = pixel_identity(encoding)
            found[identity.fingerprint] = _cache_for(identity, existing, workspace, settings.cache), PIXELS
            continue
        backbone = backbones[encoding.backbone] = load_backbone(encoding.backbone, encoding.image_size)
        resolve = training_precision if backbone.overflows_float16 else backbone_precision
        asked = settings.precision if "precision" in given else encoding.precision
        encoding = encoding.changed(precision=resolve(asked, device))
        for layer in layers:
            identity = backbone.identity(encoding.changed(layer=layer))
            layout = _cache_for(identity, existing, workspace, settings.cache)
            found.setdefault(identity.fingerprint, (layout, encoding.backbone))
    chosen = [layout for layout, _ in found.values()]
    if len({layout.identity.region for layout in chosen}) > 1:
        raise UserError(
            f"These caches have different regions:{listing(chosen)}\nExtract each by itself, or give --region."
        )
    samplings = [_sampling_for(layout, settings, chosen, existing) for layout in chosen]
    for layout, sampling in zip(chosen, samplings, strict=True):
        _check_window(layout, sampling.frames)
    # Only where inheriting made a difference, and once.
    unaided = _completed(Sampling(), settings)
    for sampling in {one for layout, one in zip(chosen, samplings, strict=True) if not layout.samplings} - {unaided}:
        log.info(f"Sampling settings that were left out come from the workspace's other caches: {sampling.options()}.")
    targets = [Target(layout, one, name) for (layout, name), one in zip(found.values(), samplings, strict=True)]
    return targets, backbones


def first_encoding(workspace: Workspace, settings: ExtractSettings) -> Encoding:
    """The size, fit and regions of the first of `find_targets`, without loading its backbone."""
    given, existing = _given(settings), _existing(workspace, settings)
    return _encoding_for(_backbones(existing, settings)[0], existing, given, settings)[0]


def _given(settings: ExtractSettings) -> dict[str, Any]:
    return {name: value for name, value in settings.given(Encoding).items() if name not in ("backbone", "layer")}


def _existing(workspace: Workspace, settings: ExtractSettings) -> list[Layout]:
    paths = [cache_path(workspace, settings.cache)] if settings.cache else cache_paths(workspace)
    return [Layout.read(path) for path in paths]


def _backbones(existing: list[Layout], settings: ExtractSettings) -> tuple[str | None, ...]:
    """None stands for that of the existing token caches."""
    return settings.each("backbone") or (PIXELS if settings.cache and existing[0].identity.is_pixels else None,)


def _check_window(layout: Layout, frames: int) -> None:
    """A window has at least two time steps, so that tokens have distances, and lies in one shard."""
    name, tubelet = layout.identity.backbone, layout.identity.tubelet
    most = min(layout.shard_rows * tubelet, MAX_FRAMES)
    if layout.identity.by_window and (frames % tubelet or not 2 * tubelet <= frames <= most):
        raise UserError(
            f"{name} joins {tubelet} frames into each time step, and cannot take {frames}. At this image size, give "
            f"--frames a multiple of {tubelet} from {2 * tubelet} to {most}."
        )


def _encoding_for(
    typed: str | None, existing: list[Layout], given: dict[str, Any], settings: ExtractSettings
) -> tuple[Encoding, list[int | None]]:
    if typed != PIXELS:
        named = given if typed is None else given | {"backbone": typed if typed in NAMED else backbone_name(typed)}
        return _inherited_encoding(existing, named, settings)
    if settings.each("layer") not in ((), (None,)) and len(settings.each("backbone")) < 2:
        raise UserError("Pixels have no layers. Leave out --layer.")
    picture = {name: value for name, value in given.items() if name not in ("storage", "precision")}
    return _inherited_encoding(existing, picture | {"backbone": PIXELS}, ExtractSettings(cache=settings.cache))


def _inherited_encoding(
    every: list[Layout], given: dict[str, Any], settings: ExtractSettings
) -> tuple[Encoding, list[int | None]]:
    """The encoding of one backbone, and its layers: those given, else all that it has caches of, else the last."""
    layers = list(settings.each("layer"))
    existing = [layout for layout in every if layout.identity.is_pixels == (given.get("backbone") == PIXELS)]
    matching = [layout for layout in existing if layout.identity.matches(given)]
    related = (
        [layout for layout in matching if any(layout.identity.matches({"layer": layer}) for layer in layers)]
        or matching
        or [
            layout for layout in existing if settings.cache or given.get("backbone") in (None, layout.identity.backbone)
        ]
    )
    inherited = {layout.identity.encoding.changed(**given, layer=None) for layout in related}
    if len(inherited) > 1:
        raise UserError(
            f"There are several caches:{listing(related)}\nChoose with --cache NAME or --backbone, "
            "or give every setting in which they differ."
        )
    cached = {layout.identity.early_block for layout in related}
    deepest_first = sorted(cached, key=lambda block: block or math.inf, reverse=True)
    # Another backbone must see the same part of the picture as the others, or their scores would not compare.
    seen = {name: {getattr(layout.identity, name) for layout in _tokens(every) or every} for name in ("fit", "region")}
    agreed = {name: values.pop() for name, values in seen.items() if len(values) == 1}
    return inherited.pop() if inherited else Encoding(**agreed | given), layers or deepest_first or [None]


def _cache_for(identity: Identity, existing: list[Layout], workspace: Workspace, named: str | None) -> Layout:
    if same := [layout for layout in existing if layout.identity.fingerprint == identity.fingerprint]:
        return same[0].with_depth(identity.blocks)
    if named:
        raise UserError(
            f"The cache {named} holds {existing[0].identity.summary()}, with weights "
            f"{existing[0].identity.weights}. These settings give {identity.summary()}, with weights "
            f"{identity.weights}. Leave out --cache to start another cache."
        )
    if alike := [layout for layout in existing if layout.identity.encoding == identity.encoding]:
        log.info(f"The weights or preprocessing differ from those of {alike[0].path.name}. Starting another cache.")
    return Layout.new(workspace.caches / identity.name, identity)


def _sampling_for(layout: Layout, asked: Sampling, chosen: list[Layout], existing: list[Layout]) -> Sampling:
    """A new cache sees the same frames as its backbone's other layers, or else as caches that agree on one sampling."""
    layers = [other for other in existing if other.identity.at_any_layer == layout.identity.at_any_layer]
    agreeing = next((group for group in (chosen, _tokens(existing), existing) if len(_samplings(group)) == 1), [])
    donors = [layout] if layout.samplings else layers if _samplings(layers) else agreeing
    related = [served for donor in donors for served in served_samplings(donor, asked)] or _samplings(donors)
    options = {_completed(served, asked) for served in related or [Sampling()]}
    if len(options) > 1:
        listed = "".join(f"\n  {option}" for option in sorted(option.options() for option in options))
        names = ", ".join(donor.path.name for donor in donors)
        raise UserError(f"There are several samplings in {names}. Choose one:{listed}")
    return options.pop()


def _tokens(layouts: list[Layout]) -> list[Layout]:
    return [layout for layout in layouts if not layout.identity.is_pixels]


def _samplings(layouts: list[Layout]) -> list[Sampling]:
    return list({served for layout in layouts for served in layout.samplings})


def _completed(base: Sampling, asked: Sampling) -> Sampling:
    given = asked.given(Sampling)
    if "fps" in given:
        given.setdefault("sampling", "window")
    return Sampling(**{**base.model_dump(), **given}).canonical()
