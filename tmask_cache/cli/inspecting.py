"""`info` and `verify`."""

from typing import Annotated

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import Outcome, command
from tmask_cache.settings import CacheChoice, Task

app = typer.Typer()


@command(app, "info")
def info(task: Task, workspace: str | None) -> Outcome:
    """Show what the workspace holds and what is missing."""
    found = tmask_cache.workspace_info(task, workspace)

    def text() -> None:
        print(f"Workspace: {found.workspace}")
        if manifest := found.manifest:
            print(f"\nDataset: {manifest.root} ({manifest.kind})")
            print(f"Tasks: {', '.join(manifest.tasks)}. Splits: {', '.join(map(str, manifest.splits))}.")
            print(f"Task {manifest.task}, split {manifest.split}: {manifest.classes:,} classes.")
            show.clip_counts(manifest.clips)
            if manifest.missing_videos:
                print(f"{manifest.missing_videos:,} of their videos are not there.")
        else:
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
            rows = ([run["name"], run["status"], *own] for run, own in zip(found.runs, scores, strict=True))
            show.table(["run", "status", "trained view, balanced", "cross-view, balanced"], rows, names=2)
        print()
        show.next_step(found.next.removeprefix("tmask-cache "))

    return Outcome(found, text)


@command(app, "verify")
def verify(
    choice: CacheChoice,
    workspace: str | None,
    repair: Annotated[bool, typer.Option("--repair", help="Drop what is damaged, for extract to redo.")] = False,
) -> Outcome:
    """Check every byte of the caches, and that the videos are still the same."""
    found = tmask_cache.verify_workspace(choice, workspace, repair=repair)

    def text() -> None:
        for fault in found.faults:
            print(fault)
        state = "repaired" if found.repaired else "found"
        print(f"{found.frames:,} frames are sound. Faults {state}: {len(found.faults):,}.")
        if found.faults:
            show.next_step("extract" if repair else "verify --repair", **choice.given())

    return Outcome(found, text, failed=bool(found.faults) and not repair)
