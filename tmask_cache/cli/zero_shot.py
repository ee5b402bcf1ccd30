"""`zero-shot`."""

import typer

import tmask_cache
from tmask_cache.cli.command import Outcome, command
from tmask_cache.cli.probing import run_outcome
from tmask_cache.cli.splits import each_split
from tmask_cache.cli.sweeping import runs_outcome
from tmask_cache.commands.zero_shot_settings import ZeroShotSettings
from tmask_cache.settings import ALL_SPLITS, Compute

app = typer.Typer()


@command(app, "zero-shot")
def zero_shot(settings: ZeroShotSettings, compute: Compute, workspace: str | None) -> Outcome:
    """Score a CLIP cache against class names or prompts, with no training."""
    if settings.split == ALL_SPLITS:
        splits = each_split(settings, workspace).values()
        return runs_outcome([tmask_cache.score_zero_shot(one, workspace, compute) for one in splits])
    return run_outcome(tmask_cache.score_zero_shot(settings, workspace, compute))
