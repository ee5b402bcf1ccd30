"""`extract`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from pydantic import Field

import tmask_cache
from tmask_cache.cache.settings import Encoding
from tmask_cache.cli import show
from tmask_cache.cli.command import DryRun, Outcome, Overwrite, command
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.parallel.cluster import Cluster
from tmask_cache.settings import Names, Sampling, Task
from tmask_cache.workspace import Workspace

app = typer.Typer()


class ExtractOptions(ExtractSettings):
    """On the command line, what may repeat is always a list."""

    backbone: Names = Field(
        default=(),
        description=f"{Encoding.model_fields['backbone'].description} Repeatable. Default: {Encoding().backbone}.",
    )
    layer: tuple[int, ...] = Field(
        default=(), description="Stop after this block, from 1; repeatable. Default: those cached, else the last."
    )


@command(app, "extract")
def extract(
    settings: ExtractOptions,
    compute: Cluster,
    workspace: str | None,
    picture: Annotated[str | None, typer.Argument(metavar="[FILE.png]", help="Where --preview draws.")] = None,
    preview: Annotated[
        bool, typer.Option("--preview", help="Only draw what the model will see of each view, in preview.png.")
    ] = False,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
) -> Outcome:
    """Run the backbone over the frames that the clips need, and cache the tokens."""
    if preview and dry_run:
        raise typer.BadParameter("--preview writes a picture, and --dry-run writes nothing. Give one of them.")
    if preview:
        drawn = tmask_cache.preview_views(settings, workspace, out=picture, overwrite=overwrite)
        return Outcome(drawn, lambda: print(f"Preview: {drawn.preview}\nNothing was extracted."))
    if picture is not None:
        raise typer.BadParameter(f"{picture!r} belongs to no option. Only --preview takes a file.")
    done = tmask_cache.extract_tokens(settings, workspace, compute, dry_run=dry_run)

    def text() -> None:
        if dry_run:
            caches = ", ".join(map(str, done.caches))
            about = "About " * bool(done.estimated_videos)
            print(f"{about}{done.frames_needed:,} frames to encode, {done.bytes_needed / 1e9:,.2f} GB, into {caches}")
            return
        print(f"Encoded {done.frames_encoded:,} frames and reused {done.frames_reused:,} in {done.seconds:,.1f} s.")
        for cache in done.caches:
            print(f"Cache: {cache}")
        for cache in [cache for cache in done.caches if not tmask_cache.open_cache(cache).identity.is_pixels][:1]:
            _suggest(cache, settings, Workspace(workspace))

    return Outcome(done, text)


def _suggest(cache: Path, settings: ExtractSettings, workspace: Workspace) -> None:
    """`fit-threshold`, if this extraction covered the training clips of a view."""
    from tmask_cache.cache.choice import token_cache_paths
    from tmask_cache.manifest.clips import distinct
    from tmask_cache.manifest.store import load_manifest

    manifest = load_manifest(workspace)
    task, splits = manifest.resolve_all(settings.task, settings.split)
    clips = manifest.select(task, splits[0], parts=["train"])
    cached = tmask_cache.open_cache(cache).videos
    trainable, named = distinct(clips["view"]), manifest.view_names(settings.view)
    videos = zip(clips["view"].to_pylist(), clips["video"].to_pylist(), strict=True)
    views = [
        view for view, _ in Counter(view for view, video in videos if view in named and video in cached).most_common()
    ]
    if not views or (settings.part and "train" not in settings.part):
        return
    name = cache.name if cache.parent == workspace.caches else cache
    show.next_step(
        "fit-threshold",
        cache=None if token_cache_paths(workspace) == [cache] else name,
        train_view=None if len(trainable) == 1 or manifest.default_train_view in views else views[0],
        **settings.given(Sampling),
        **settings.given(Task),
    )
