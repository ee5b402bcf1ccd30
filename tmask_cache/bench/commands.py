"""Whole commands on a workspace of Drive&Act's size in clips, rows and shards. Its frames have one patch each."""

import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tmask_cache.bench.synthetic import token_workspace
from tmask_cache.bench.timing import Rig, Row
from tmask_cache.bench.training import paper_shape, textbook_steps
from tmask_cache.commands.fit_threshold import fit_threshold
from tmask_cache.commands.train_probe import train_probe
from tmask_cache.data.clips import CachedClips
from tmask_cache.errors import UserError
from tmask_cache.settings import Compute, ProbeSettings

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

    def run(words: list[str]) -> None:
        done = subprocess.run(
            [sys.executable, "-m", "tmask_cache", "--workspace", workspace.root, *words], capture_output=True, text=True
        )
        if done.returncode:
            raise UserError(f"tmask-cache {words[0]} failed: {done.stderr}")

    typed = [
        ["--help"],
        ["import", "csv", str(folder / "clips.csv")],
        ["info"],
        ["list"],
        ["verify"],
        ["fit-threshold"],
    ]
    for words in typed[:1] if rig.small else [*typed, ["evaluate", runs[-1].name], ["report"]]:
        seconds = rig.median_seconds(partial(run, words))
        yield Row(f"tmask-cache {words[0]}", "s", seconds)
