"""Which of a workspace's caches, and which of a cache's samplings, a command means."""

import math
from pathlib import Path

from tmask_cache.cache.layout import Layout
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.settings import PIXELS
from tmask_cache.errors import CacheError, UserError
from tmask_cache.settings import CacheChoice, Sampling
from tmask_cache.system.command_line import command_line
from tmask_cache.system.files import user_path
from tmask_cache.workspace import Workspace


class NotExtracted(UserError):
    """What is asked for needs `extract` first."""


def cache_paths(workspace: Workspace) -> list[Path]:
    return sorted(path for path in workspace.caches.glob("[!.]*") if path.is_dir())


def token_cache_paths(workspace: Workspace) -> list[Path]:
    """Those among which stage two chooses by itself. One that cannot be read may be a token cache."""

    def holds_pixels(path: Path) -> bool:
        try:
            return Layout.read(path).identity.is_pixels
        except CacheError:
            return path.name.startswith(f"{PIXELS}-")

    return [path for path in cache_paths(workspace) if not holds_pixels(path)]


def cache_path(workspace: Workspace, name: str) -> Path:
    """A cache given by its name in the workspace or by its path."""
    paths = cache_paths(workspace)
    path = next((path for path in paths if path.name == name), user_path(name))
    if not path.is_dir():
        names = ", ".join(path.name for path in paths) or "none"
        raise UserError(f"There is no cache {name!r}. The caches in {workspace.root} are: {names}.")
    return path


def backbone_name(typed: str) -> str:
    """A local folder goes by its absolute path, so that it means the same from any directory."""
    if typed == PIXELS:
        return typed
    folder = user_path(typed)
    return str(folder.resolve()) if (folder / "config.json").exists() or any(folder.glob("open_clip*.json")) else typed


def listing(layouts: list[Layout]) -> str:
    return "".join(f"\n  {layout.path.name}  ({layout.identity.summary()})" for layout in layouts)


def choose_cache(workspace: Workspace, choice: CacheChoice) -> TokenCache:
    """A pixel cache is chosen only by its name, or as the backbone `pixels`."""
    layouts = _candidates(workspace, choice)
    if choice.layer is None:
        finished = {layout.identity.at_any_layer for layout in layouts if layout.identity.early_block is None}
        matching = [one for one in layouts if not one.identity.early_block or one.identity.at_any_layer not in finished]
    else:
        matching = [layout for layout in layouts if layout.identity.block == choice.layer]
    if not matching:
        raise _missing_layer(layouts, choice)
    if len(matching) > 1:
        raise UserError(f"There are several caches:{listing(matching)}\nChoose one with {telling_apart(matching)}.")
    return TokenCache(matching[0].path)


def choose_pixels(
    workspace: Workspace, cache: str | None = None, image_size: int | None = None, **clips: object
) -> TokenCache:
    """The pixel cache with this name, or else the only one, of this size if one is given.

    Where there is none, `clips` are further options of the `extract` that is suggested.
    """
    tokens = [] if cache else token_cache_paths(workspace)
    paths = [cache_path(workspace, cache)] if cache else cache_paths(workspace)
    layouts = [Layout.read(path) for path in paths if path not in tokens]
    matching = [one for one in layouts if one.identity.is_pixels and image_size in (None, one.identity.image_size)]
    if not matching:
        wanted = f"pixel cache of {image_size} px" if image_size else "pixel cache"
        found = f"{cache} is no {wanted}" if cache else f"{workspace.root} has no {wanted}"
        command = command_line("extract", backbone=PIXELS, image_size=image_size, **clips)
        raise NotExtracted(f"{found}. Run `{command}`.")
    if len(matching) > 1:
        raise UserError(f"There are several pixel caches:{listing(matching)}\nChoose one with --cache NAME.")
    return TokenCache(matching[0].path)


def cached_layers(workspace: Workspace, choice: CacheChoice) -> list[int | None]:
    """The values of `layer` that find a cache for this choice, ascending. None is a last block of unknown number."""
    blocks = {layout.identity.block for layout in _candidates(workspace, choice)}
    return sorted(blocks, key=lambda block: block or math.inf)


def telling_apart(layouts: list[Layout]) -> str:
    """The options that choose among these caches."""
    if len({layout.identity.at_any_layer for layout in layouts}) == 1:
        return "--layer N or --cache NAME"
    return "--cache NAME or --backbone"


def with_depths(layouts: list[Layout]) -> list[Layout]:
    """An early cache does not record its backbone's depth. Another cache of the same weights may."""
    depths = {layout.identity.weights: layout.identity.blocks for layout in layouts if layout.identity.blocks}
    return [layout.with_depth(depths.get(layout.identity.weights)) for layout in layouts]


def _candidates(workspace: Workspace, choice: CacheChoice) -> list[Layout]:
    """The caches that a choice allows, at any layer."""
    among = cache_paths if choice.backbone == PIXELS else token_cache_paths
    paths = [cache_path(workspace, choice.cache)] if choice.cache else among(workspace)
    layouts = with_depths([Layout.read(path) for path in paths])
    command = command_line("extract", backbone=choice.backbone, layer=choice.layer)
    if not layouts:
        only = ", only pixels, on which only `finetune` trains" if cache_paths(workspace) else ""
        kind = "pixel" if choice.backbone == PIXELS else "token"
        raise NotExtracted(f"{workspace.root} has no {kind} cache{only}. Run `{command}`.")
    names = {choice.backbone, backbone_name(choice.backbone)} if choice.backbone else None
    matching = [layout for layout in layouts if names is None or layout.identity.backbone in names]
    if not matching:
        raise NotExtracted(
            f"No cache was made with the backbone {choice.backbone}. There is:{listing(layouts)}\nRun `{command}`."
        )
    return matching


def _missing_layer(layouts: list[Layout], choice: CacheChoice) -> UserError:
    depths = [layout.identity.blocks or math.inf for layout in layouts]
    if choice.layer and choice.layer > max(depths):
        return UserError(f"There is no layer {choice.layer}: the backbone has {max(depths)} blocks.")
    found = f"No cache is known to hold layer {choice.layer}. There is:{listing(layouts)}\n"
    if choice.cache:
        return UserError(f"{found}A cache holds one layer, so give --cache or --layer, not both.")
    backbones = {layout.identity.backbone for layout in layouts}
    commands = [command_line("extract", backbone=backbone, layer=choice.layer) for backbone in sorted(backbones)]
    return NotExtracted(f"{found}Run `{'` or `'.join(commands)}`.")


def served_samplings(layout: Layout, asked: Sampling) -> list[Sampling]:
    """The samplings of a cache that agree with every sampling setting that was given."""
    given = asked.given(Sampling)
    if given.get("sampling") == "spread":
        given.pop("fps", None)
    elif "fps" in given:
        given["sampling"] = "window"
    return [served for served in layout.samplings if all(getattr(served, k) == v for k, v in given.items())]


def choose_sampling(layout: Layout, asked: Sampling) -> Sampling:
    matching = served_samplings(layout, asked)
    options = "".join(f"\n  {sampling.options()}" for sampling in matching or layout.samplings) or " none"
    if not matching:
        raise NotExtracted(
            f"The cache {layout.path.name} was not extracted for this sampling. It serves:{options}\n"
            f"Use one of those, or run `{command_line('extract', cache=layout.path.name)} {asked.options()}`."
        )
    if len(matching) > 1:
        raise UserError(f"The cache {layout.path.name} serves several samplings. Choose one:{options}")
    return matching[0]
