"""`finetune`."""

import typer

import tmask_cache
from tmask_cache.cli.command import Outcome, command
from tmask_cache.cli.probing import run_outcome
from tmask_cache.cli.sweeping import Tensorboard, in_all_splits
from tmask_cache.finetune.settings import FinetuneSettings
from tmask_cache.settings import ALL_SPLITS, Compute

app = typer.Typer()


@command(app, "finetune")
def finetune(
    settings: FinetuneSettings, compute: Compute, workspace: str | None, tensorboard: Tensorboard = False
) -> Outcome:
    """Train an adapter or a whole network from the pixel cache, and score it on every view."""
    if settings.split == ALL_SPLITS:
        return in_all_splits(settings.given() | {"method": settings.method}, workspace, compute, tensorboard)
    return run_outcome(tmask_cache.finetune_network(settings, workspace, compute, tensorboard=tensorboard))
