"""`finetune` and `zero-shot`."""

import typer

import tmask_cache
from tmask_cache.cli.command import Outcome, command
from tmask_cache.cli.probing import run_outcome
from tmask_cache.cli.splits import each_split
from tmask_cache.cli.sweeping import Tensorboard, in_all_splits, runs_outcome
from tmask_cache.commands.zero_shot_settings import ZeroShotSettings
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


@command(app, "zero-shot")
def zero_shot(settings: ZeroShotSettings, compute: Compute, workspace: str | None) -> Outcome:
    """Score a CLIP cache against class names or prompts, with no training."""
    if settings.split == ALL_SPLITS:
        splits = each_split(settings, workspace).values()
        return runs_outcome([tmask_cache.score_zero_shot(one, workspace, compute) for one in splits])
    return run_outcome(tmask_cache.score_zero_shot(settings, workspace, compute))
