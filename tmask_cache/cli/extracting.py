"""`extract`."""

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import DryRun, Outcome, command
from tmask_cache.extract.settings import ExtractSettings
from tmask_cache.parallel.cluster import Cluster
from tmask_cache.settings import Sampling, Task
from tmask_cache.workspace import Workspace

app = typer.Typer()


@command(app, "extract")
def extract(settings: ExtractSettings, compute: Cluster, workspace: str | None, dry_run: DryRun = False) -> Outcome:
    """Run the backbone over the frames that the clips need, and cache the tokens."""
    done = tmask_cache.extract_tokens(settings, workspace, compute, dry_run=dry_run)

    def text() -> None:
        from tmask_cache.cache.choice import cache_paths

        if dry_run:
            print(f"{done.frames_needed:,} frames to encode, {done.bytes_needed / 1e9:,.2f} GB, into {done.cache}")
            return
        print(f"Encoded {done.frames_encoded:,} frames and reused {done.frames_reused:,} in {done.seconds:,.1f} s.")
        print(f"Cache: {done.cache}")
        cache = done.cache.name if len(cache_paths(Workspace(workspace))) > 1 else None
        show.next_step("fit-threshold", cache=cache, **settings.given(Sampling), **settings.given(Task))

    return Outcome(done, text)
