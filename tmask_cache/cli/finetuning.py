"""`finetune`."""

import typer

import tmask_cache
from tmask_cache.cli.command import Outcome, command
from tmask_cache.cli.probing import run_outcome
from tmask_cache.finetune.settings import FinetuneSettings
from tmask_cache.settings import Compute

app = typer.Typer()


@command(app, "finetune")
def finetune(settings: FinetuneSettings, compute: Compute, workspace: str | None) -> Outcome:
    """Train an adapter or a whole network from the pixel cache, and score it on every view."""
    return run_outcome(tmask_cache.finetune_network(settings, workspace, compute))
