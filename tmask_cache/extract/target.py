"""The cache and the sampling that an extraction is for. What the user leaves out comes from the existing cache."""

import torch

from tmask_cache.backbones.catalogue import NAMED, Backbone, load_backbone
from tmask_cache.cache.choice import backbone_name, cache_path, cache_paths, listing, served_samplings
from tmask_cache.cache.layout import Layout
from tmask_cache.cache.settings import Encoding
from tmask_cache.errors import UserError
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.settings import Sampling
from tmask_cache.system.hardware import backbone_precision
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace


def target_cache(workspace: Workspace, settings: ExtractSettings, device: torch.device) -> tuple[Layout, Backbone]:
    """The cache may not exist yet."""
    given = settings.given(Encoding)
    if "backbone" in given and settings.backbone not in NAMED:
        given["backbone"] = backbone_name(settings.backbone)
    if "precision" in given:
        given["precision"] = backbone_precision(settings.precision, device)
    paths = [cache_path(workspace, settings.cache)] if settings.cache else cache_paths(workspace)
    existing = [Layout.read(path) for path in paths]

    matching = [layout for layout in existing if layout.identity.matches(given)]
    related = matching or [old for old in existing if given.get("backbone") in (None, old.identity.backbone)]
    if settings.cache:
        related = existing
    inherited = {Encoding(**{**layout.identity.encoding.model_dump(), **given}) for layout in related}
    if len(inherited) > 1:
        raise UserError(
            f"There are several caches:{listing(related)}\nChoose one with --cache NAME or --backbone, "
            "or give every setting in which they differ."
        )
    encoding = inherited.pop() if inherited else Encoding(**given)
    encoding = encoding.model_copy(update={"precision": backbone_precision(encoding.precision, device)})

    backbone = load_backbone(encoding.backbone, encoding.image_size)
    identity = backbone.identity(encoding)
    if same := [layout for layout in existing if layout.identity.fingerprint == identity.fingerprint]:
        return same[0].with_depth(identity.blocks), backbone
    if settings.cache:
        raise UserError(
            f"The cache {settings.cache} holds {existing[0].identity.summary()}, with weights "
            f"{existing[0].identity.weights}. These settings give {identity.summary()}, with weights "
            f"{identity.weights}. Leave out --cache to start another cache."
        )
    if matching:
        log.info(f"The weights or preprocessing differ from those of {matching[0].path.name}. Starting another cache.")
    return Layout.new(workspace.caches / identity.name, identity), backbone


def target_sampling(workspace: Workspace, layout: Layout, settings: Sampling) -> Sampling:
    given = settings.given(Sampling)
    if "fps" in given:
        given.setdefault("sampling", "window")
    related = served_samplings(layout, settings) or layout.samplings or _shared_sampling(workspace)
    options = {Sampling(**{**served.model_dump(), **given}).canonical() for served in related}
    if len(options) > 1:
        listed = "".join(f"\n  {option}" for option in sorted(option.options() for option in options))
        raise UserError(f"The cache {layout.path.name} serves several samplings. Choose one:{listed}")
    return options.pop() if options else Sampling(**given).canonical()


def _shared_sampling(workspace: Workspace) -> list[Sampling]:
    """The workspace's sampling, if it has only one, so that a second backbone sees the same frames."""
    used = {served for path in cache_paths(workspace) for served in Layout.read(path).samplings}
    if len(used) != 1:
        return []
    (shared,) = used
    if shared != Sampling().canonical():
        log.info(f"Sampling settings that were left out come from the workspace's other caches: {shared.options()}.")
    return [shared]
