"""`info` and `verify`."""

from dataclasses import replace
from typing import Annotated

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import Outcome, command
from tmask_cache.settings import CacheChoice, Task
from tmask_cache.system.command_line import in_workspace

app = typer.Typer()


@command(app, "info")
def info(task: Task, workspace: str | None) -> Outcome:
    """Show what the workspace holds and what is missing."""
    found = tmask_cache.workspace_info(task, workspace)

    def text() -> None:
        print(f"Workspace: {found.workspace}")
        print(f"Device: {found.device}")
        if manifest := found.manifest:
            print(f"\nDataset: {manifest.root} ({manifest.kind})")
            print(f"Tasks: {', '.join(manifest.tasks)}. Splits: {', '.join(map(str, manifest.splits))}.")
            print(f"Task {manifest.task}, split {manifest.split}: {manifest.classes:,} classes.")
            show.clip_counts(manifest.clips)
            if manifest.missing_videos:
                print(f"{manifest.missing_videos:,} of their videos are not there.")
            for source in manifest.edited_sources:
                print(f"{source} has been edited since it was imported. The workspace has the earlier clips.")
        elif not found.damage:
            print("No dataset has been imported.")
        for cache in found.caches:
            held = f"{cache.summary}; {cache.frames:,} frames, {cache.bytes / 1e9:,.2f} GB"
            print(f"\nCache {cache.name}: {cache.damage or held}")
            for sampling, ready in cache.ready.items():
                print(f"Clips ready for {sampling}:")
                show.clip_counts(manifest.clips if manifest else {}, ready)
        if found.thresholds:
            print()
            rows = (
                [
                    t["settings"]["cache"],
                    ", ".join(t["settings"]["train_view"]),
                    t["settings"]["split"],
                    f"{t['tau']:.4f}",
                    f"{t['masked_fraction']:.1%}",
                ]
                for t in found.thresholds
            )
            show.table(["threshold for cache", "training views", "split", "tau", "masked"], rows, names=2)
        if found.runs:
            print()
            means = (
                [(run.get("test") or {}).get(name) for name in ("trained_view", "cross_view")] for run in found.runs
            )
            scores = ([f"{mean['balanced']:.2f}" if mean else "-" for mean in pair] for pair in means)
            rows = ([run["name"], run["status"], *pair] for run, pair in zip(found.runs, scores, strict=True))
            show.table(["run", "status", "trained view, balanced", "cross-view, balanced"], rows, names=2)
            show.problems((run["name"], run["status"], run["problem"]) for run in found.runs)
        print("", *found.damage, sep="\n")
        if not manifest:
            print("For your own videos: `tmask-cache import csv FILE` or `tmask-cache import folder ROOT`.")
        show.next_line(found.next)

    return Outcome(found, text)


@command(app, "verify")
def verify(
    choice: CacheChoice,
    workspace: str | None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Drop damaged files that are made again. No run is lost.")
    ] = False,
) -> Outcome:
    """Check every stored byte, and that the videos are still the same."""
    found = tmask_cache.verify_workspace(choice, workspace, repair=repair)

    def text() -> None:
        for fault in found.faults:
            print(fault)
        if found.without_checksum:
            print(f"{found.without_checksum:,} files of the first release have no checksum. They can be read.")
        mended = f"repaired: {len(found.faults) - len(found.remaining):,}. Faults left" if found.repaired else "found"
        print(
            f"{found.frames:,} frames and {found.files:,} other files are sound. "
            f"Faults {mended}: {len(found.remaining):,}."
        )
        for line in found.next:
            show.next_line(line)

    lines = [in_workspace(line, workspace) for line in found.next]
    return Outcome(replace(found, next=lines), text, failed=bool(found.remaining))
