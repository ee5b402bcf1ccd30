"""`import`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import Outcome, command
from tmask_cache.errors import UserError

if TYPE_CHECKING:
    from tmask_cache.manifest.importing import Imported

app = typer.Typer(help="Bring a dataset's labels into the workspace.", no_args_is_help=True)

Replace = Annotated[bool, typer.Option("--replace", help="Replace another dataset's manifest.")]
Seed = Annotated[
    int | None, typer.Option(min=0, help="Seed of the split, where the data has none. Default: as before, else 0.")
]
Root = Annotated[str | None, typer.Option(metavar="FOLDER", help="Video paths start here. Default: FILE's folder.")]
Column = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=HEADER", help="Read a column as NAME, such as end_seconds; ignore=HEADER skips one. Repeatable."
    ),
]
VideoFps = Annotated[
    float | None, typer.Option(metavar="RATE", help="Frames per second of image folders and videos that state none.")
]
Folds = Annotated[int | None, typer.Option(help="Make this many splits, which test each subject once.")]
Background = Annotated[str | None, typer.Option(metavar="NAME", help="Make a class from the gaps between spans.")]
Poses = Annotated[str | None, typer.Option(metavar="FILE", help="Camera poses: view,x,y,z,qw,qx,qy,qz.")]


def _outcome(imported: "Imported") -> Outcome:
    def text() -> None:
        print(f"{imported.clips:,} clips in {imported.classes:,} classes.")
        show.clip_counts(imported.parts)
        show.next_step("extract")

    return Outcome(imported, text)


def typed_columns(typed: list[str] | None) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {}
    for pair in typed or ():
        name, _, header = pair.partition("=")
        if not header:
            raise UserError(f"--column is {pair!r}. Write NAME=HEADER, or ignore=HEADER to leave a column out.")
        columns.setdefault(name.strip(), []).append(header)
    return columns


@command(app, "driveact")
def driveact(root: str, workspace: str | None, background: Background = None, replace: Replace = False) -> Outcome:
    """Drive&Act: whichever views, levels and splits are under ROOT."""
    return _outcome(tmask_cache.import_driveact(root, workspace, replace=replace, background=background))


@command(app, "csv")
def csv(
    file: list[str],
    workspace: str | None,
    root: Root = None,
    column: Column = None,
    background: Background = None,
    video_fps: VideoFps = None,
    seed: Seed = None,
    folds: Folds = None,
    poses: Poses = None,
    replace: Replace = False,
) -> Outcome:
    """A table with video and label, `path label` lists, or a known tool's annotations."""
    options: dict[str, Any] = {"replace": replace, "seed": seed, "folds": folds, "video_fps": video_fps}
    options["background"] = background
    return _outcome(
        tmask_cache.import_csv(file, workspace, root=root, poses=poses, columns=typed_columns(column), **options)
    )


@command(app, "folder")
def folder(
    root: str,
    workspace: str | None,
    video_fps: VideoFps = None,
    seed: Seed = None,
    folds: Folds = None,
    poses: Poses = None,
    replace: Replace = False,
) -> Outcome:
    """A folder of videos for each class."""
    return _outcome(
        tmask_cache.import_folder(
            root, workspace, replace=replace, seed=seed, folds=folds, poses=poses, video_fps=video_fps
        )
    )


@command(app, "auto")
def auto(
    path: str,
    workspace: str | None,
    root: Root = None,
    column: Column = None,
    background: Background = None,
    video_fps: VideoFps = None,
    seed: Seed = None,
    folds: Folds = None,
    replace: Replace = False,
) -> Outcome:
    """Whichever of the three PATH is."""
    options: dict[str, Any] = {"replace": replace, "seed": seed, "folds": folds, "video_fps": video_fps}
    options["background"] = background
    return _outcome(tmask_cache.import_auto(path, workspace, root=root, columns=typed_columns(column), **options))
