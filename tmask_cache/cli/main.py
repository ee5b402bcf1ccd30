"""The `tmask-cache` program. Commands import what they need when they run, so that `--help` is quick."""

from importlib import metadata
from typing import Annotated

import typer

from tmask_cache.cli import (
    adapting,
    benchmarking,
    comparing,
    exporting,
    extracting,
    finetuning,
    importing,
    inspecting,
    predicting,
    probing,
    studying,
    sweeping,
    using,
)
from tmask_cache.cli.command import Json, WorkspaceOption, shared

app = typer.Typer(
    help="Run a frozen image model over your videos once, then train and compare probes across camera views.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.add_typer(importing.app, name="import")
for group in (
    extracting,
    inspecting,
    probing,
    sweeping,
    finetuning,
    adapting,
    comparing,
    studying,
    predicting,
    using,
    benchmarking,
):
    app.add_typer(group.app)
app.add_typer(exporting.app, name="export")


def _version(asked: bool) -> None:
    if asked:
        print(f"tmask-cache {metadata.version('tmask-cache')}")
        raise typer.Exit


@app.callback()
def _before_the_command(
    workspace: WorkspaceOption = None,
    json: Json = False,
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    shared.update(workspace=workspace, json=json)


def main() -> None:
    app(prog_name="tmask-cache")
