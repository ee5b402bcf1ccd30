"""Which of a workspace's caches, and which of a cache's samplings, a command means."""

from pathlib import Path

from tmask_cache.cache.layout import Layout
from tmask_cache.cache.reader import TokenCache
from tmask_cache.errors import UserError
from tmask_cache.settings import CacheChoice, Sampling
from tmask_cache.system.files import user_path
from tmask_cache.workspace import Workspace


class NotExtracted(UserError):
    """What is asked for needs `extract` first."""


def cache_paths(workspace: Workspace) -> list[Path]:
    return sorted(path for path in workspace.caches.glob("[!.]*") if path.is_dir())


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
    folder = user_path(typed)
    return str(folder.resolve()) if (folder / "config.json").exists() or any(folder.glob("open_clip*.json")) else typed


def listing(layouts: list[Layout]) -> str:
    return "".join(f"\n  {layout.path.name}  ({layout.identity.summary()})" for layout in layouts)


def choose_cache(workspace: Workspace, choice: CacheChoice) -> TokenCache:
    paths = [cache_path(workspace, choice.cache)] if choice.cache else cache_paths(workspace)
    caches = [TokenCache(path) for path in paths]
    if not caches:
        raise NotExtracted(f"{workspace.root} has no token cache. Run `tmask-cache extract`.")
    names = {choice.backbone, backbone_name(choice.backbone)} if choice.backbone else None
    matching = [cache for cache in caches if names is None or cache.identity.backbone in names]
    if not matching:
        raise NotExtracted(
            f"No cache was made with the backbone {choice.backbone}. There is:{listing([c.layout for c in caches])}\n"
            f"Run `tmask-cache extract --backbone {choice.backbone}`."
        )
    if len(matching) > 1:
        raise UserError(
            f"There are several caches:{listing([cache.layout for cache in matching])}\n"
            "Choose one with --cache NAME or --backbone."
        )
    return matching[0]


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
            f"Use one of those, or run `tmask-cache extract {asked.options()}`."
        )
    if len(matching) > 1:
        raise UserError(f"The cache {layout.path.name} serves several samplings. Choose one:{options}")
    return matching[0]
