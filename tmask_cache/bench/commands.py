"""Whole commands on a workspace of Drive&Act's size in clips, rows and shards. Its frames have one patch each."""

import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from tmask_cache.bench.synthetic import token_workspace
from tmask_cache.bench.timing import Rig, Row
from tmask_cache.bench.training import paper_shape, textbook_steps
from tmask_cache.commands.fit_threshold import fit_threshold
from tmask_cache.commands.results import results
from tmask_cache.commands.train_probe import train_probe
from tmask_cache.data.clips import CachedClips
from tmask_cache.errors import UserError
from tmask_cache.settings import Compute, ProbeSettings
from tmask_cache.workspace import Workspace

DRIVEACT_CLIPS = {"train": 6642, "val": 1430, "test": 2222}


def command_rows(folder: Path, paper_shaped: CachedClips, rig: Rig) -> Iterator[Row]:
    parts = {"train": 34, "val": 4, "test": 4} if rig.small else DRIVEACT_CLIPS
    views = {"trained": parts} | {f"unseen{number}": {"test": parts["test"]} for number in range(5)}
    workspace = token_workspace(folder, views, 1, paper_shape(rig).dim)
    settings, runs = ProbeSettings(probe="linear"), []

    def train() -> None:
        shutil.rmtree(workspace.runs, ignore_errors=True)
        runs.append(train_probe(settings, workspace, Compute(device=str(rig.device))))

    plain, precision = textbook_steps(paper_shaped, rig, "linear")
    plain()
    seconds, baseline = rig.in_turn([lambda: rig.seconds(train), plain])
    rate = sorted(run.train_clips_per_second or 0 for run in runs)[len(runs) // 2]
    yield Row("linear", "clips/s", rate, baseline, f"the same from patch tokens, {precision}")
    yield Row(f"linear, {settings.epochs} epochs on {parts['train']:,} clips, validated and scored", "s", seconds)

    for where, timed in (("small cache of full tokens", paper_shaped.workspace), ("large cache", workspace)):
        seconds = rig.median_seconds(partial(fit_threshold, None, timed))
        yield Row(f"fit-threshold beyond start-up, {where}", "s", seconds)

    typed = [
        ["--help"],
        ["import", "csv", str(folder / "clips.csv")],
        ["info"],
        ["list"],
        ["verify"],
        ["fit-threshold"],
    ]
    for words in typed[:1] if rig.small else [*typed, ["evaluate", runs[-1].name], ["report"]]:
        seconds = rig.median_seconds(partial(_run, workspace, words))
        yield Row(f"tmask-cache {words[0]}", "s", seconds)
    if not rig.small:
        shutil.rmtree(folder)
        yield from _tenfold_rows(folder, rig)


def _tenfold_rows(folder: Path, rig: Rig) -> Iterator[Row]:
    """One epoch of `linear` on narrow tokens, so that what is timed is the work around training."""
    parts = {part: 10 * count for part, count in DRIVEACT_CLIPS.items()}
    views = {f"view{number}": parts if number < 2 else {"test": parts["test"]} for number in range(6)}
    # In shards of the usual size, writing it would take longer than all that is timed.
    workspace, device = token_workspace(folder, views, 1, 32, shard_rows=2**15), ["--device", str(rig.device)]
    brief = ["--probe", "linear", "--epochs", "1", "--batch-size", "256", *device]

    def afresh(words: list[str]) -> None:
        shutil.rmtree(workspace.runs, ignore_errors=True)
        _run(workspace, [*words, *brief])

    def row(work: str, timed: Callable[[], object]) -> Row:
        return Row(f"{work}, at ten times the clips", "s", rig.median_seconds(timed))

    yield row(
        "tmask-cache sweep shots, 12 runs", partial(afresh, ["sweep", "shots", "--train-view", "view0", "--seeds", "1"])
    )
    yield row("tmask-cache list runs, 12 runs", partial(_run, workspace, ["list", "runs"]))
    yield row("results(), 12 runs", partial(results, workspace))
    yield row("tmask-cache sweep views, 2 runs", partial(afresh, ["sweep", "views"]))
    run = min(workspace.runs.iterdir()).name
    yield row("tmask-cache evaluate --fuse", partial(_run, workspace, ["evaluate", run, "--fuse", *device]))
    sides = ["train_view=view0", "train_view=view1"]
    yield row("tmask-cache compare", partial(_run, workspace, ["compare", *sides]))
    yield row("tmask-cache report, 2 runs", partial(_run, workspace, ["report"]))


def _run(workspace: Workspace, words: list[str]) -> None:
    done = subprocess.run(
        [sys.executable, "-m", "tmask_cache", "--workspace", workspace.root, *words], capture_output=True, text=True
    )
    if done.returncode:
        raise UserError(f"tmask-cache {words[0]} failed: {done.stderr}")
