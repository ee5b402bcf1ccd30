"""`import`."""

from typing import TYPE_CHECKING, Annotated

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import Outcome, command

if TYPE_CHECKING:
    from tmask_cache.manifest.importing import Imported

app = typer.Typer(help="Bring a dataset's labels into the workspace.", no_args_is_help=True)

Replace = Annotated[bool, typer.Option("--replace", help="Replace another dataset's manifest.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed of the split, where the data has none.")]
Folds = Annotated[int | None, typer.Option(help="Make this many splits, which test each subject once.")]
Poses = Annotated[str | None, typer.Option(metavar="FILE", help="Camera poses: view,x,y,z,qw,qx,qy,qz.")]


def _outcome(imported: "Imported") -> Outcome:
    def text() -> None:
        print(f"{imported.clips:,} clips in {imported.classes:,} classes.")
        show.clip_counts(imported.parts)
        show.next_step("extract")

    return Outcome(imported, text)


@command(app, "driveact")
def driveact(root: str, workspace: str | None, replace: Replace = False) -> Outcome:
    """Drive&Act: whichever views, levels and splits are under ROOT."""
    return _outcome(tmask_cache.import_driveact(root, workspace, replace=replace))


@command(app, "csv")
def csv(
    file: list[str],
    workspace: str | None,
    root: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Video paths start here. Default: FILE's folder.")
    ] = None,
    seed: Seed = 0,
    folds: Folds = None,
    poses: Poses = None,
    replace: Replace = False,
) -> Outcome:
    """A table with the columns video and label, or `path label` lists."""
    return _outcome(
        tmask_cache.import_csv(file, workspace, replace=replace, seed=seed, folds=folds, root=root, poses=poses)
    )


@command(app, "folder")
def folder(
    root: str, workspace: str | None, seed: Seed = 0, folds: Folds = None, poses: Poses = None, replace: Replace = False
) -> Outcome:
    """A folder of videos for each class."""
    return _outcome(tmask_cache.import_folder(root, workspace, replace=replace, seed=seed, folds=folds, poses=poses))


@command(app, "auto")
def auto(path: str, workspace: str | None, replace: Replace = False) -> Outcome:
    """Whichever of the three PATH is."""
    return _outcome(tmask_cache.import_auto(path, workspace, replace=replace))
