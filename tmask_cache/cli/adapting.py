"""`adapt`."""

from typing import Annotated

import typer

import tmask_cache
from tmask_cache.cli.command import Outcome, command
from tmask_cache.cli.importing import Column, typed_columns
from tmask_cache.cli.probing import run_outcome
from tmask_cache.cli.sweeping import Tensorboard
from tmask_cache.settings import Compute

app = typer.Typer()


@command(app, "adapt")
def adapt(
    run: Annotated[str, typer.Argument(help="A run's folder or name.")],
    pairs: Annotated[str, typer.Option(metavar="FILE", help="Synchronised footage: a table of video, view and event.")],
    compute: Compute,
    workspace: str | None,
    root: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Where its paths start. Default: beside it.")
    ] = None,
    column: Column = None,
    cache: Annotated[str | None, typer.Option(help="The run's cache, if it is outside the workspace.")] = None,
    tensorboard: Tensorboard = False,
) -> Outcome:
    """Teach a run other cameras from synchronised footage without labels, and score the result on every view."""
    adapted = tmask_cache.adapt_run(
        run, pairs, workspace, compute, root=root, columns=typed_columns(column), cache=cache, tensorboard=tensorboard
    )
    return run_outcome(adapted)
