import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import tmask_cache as tc
from tests.worlds import World
from tmask_cache.bench import commands, run, synthetic, textbook
from tmask_cache.bench.timing import Rig
from tmask_cache.cli.main import app
from tmask_cache.data.clips import CachedClips
from tmask_cache.train.thresholds import middle_windows
from tmask_cache.video.timeline import scan


def test_every_benchmark_runs_and_leaves_nothing_behind(tmp_path, device):
    world = World(tmp_path, "")
    found = world.json("bench", "--small", "--repeats", 1, "--device", device)
    compared = {row["work"]: row for row in found["rows"] if row["baseline"]}
    assert {"attn", "20 attn probes in a sweep", "step, exact", "self-attn, 256 queries", "linear", "extract"} <= set(
        compared
    )
    assert all(row["speed_up"] == row["ours"] / row["baseline"] for row in compared.values())
    assert {"pixel batches, held in memory", "st-adapter on dinov2-small, whole steps"} <= set(compared)
    searches = [row["work"].split()[-1] for row in found["rows"] if row["unit"] == "% of encoding"]
    assert searches == 2 * ["tempo", "flow", "step"]
    assert len(found["ceilings"]) >= 3
    assert not list(world.workspace.iterdir())


def test_quick_leaves_out_the_commands_and_repeats_only_if_asked(tmp_path, monkeypatch):
    ran = []

    def pretend(group):
        return lambda *given: ran.append((group, given[-1].repeats, given[-1].quick)) or []

    for name in ("training_rows", "extraction_rows", "decoding_rows", "reading_rows", "finetune_rows", "command_rows"):
        monkeypatch.setattr(run, name, pretend(name.removesuffix("_rows")))
    for name in ("paper_shaped_data", "make_video"):
        monkeypatch.setattr(run, name, lambda *given: None)
    World(tmp_path, "").json("bench", "--quick", "--small")
    World(tmp_path, "").json("bench", "--quick", "--small", "--only", "commands", "--repeats", 2)
    quick = [(group, 1, True) for group in ("training", "extraction", "decoding", "reading", "finetune")]
    assert ran == [*quick, ("command", 2, True)]


def test_the_commands_that_are_timed_at_ten_times_the_clips_work(tmp_path, monkeypatch):
    def in_this_process(workspace, words):
        result = CliRunner().invoke(app, [*words, "--workspace", str(workspace.root)])
        assert result.exit_code == 0, result.output

    monkeypatch.setattr(commands, "DRIVEACT_CLIPS", {"train": 4, "val": 1, "test": 1})
    monkeypatch.setattr(commands, "_run", in_this_process)
    assert len(list(commands._tenfold_rows(tmp_path, Rig(torch.device("cpu"), 1)))) == 7


def test_synthetic_tokens_are_masked_like_the_papers(tmp_path):
    data = CachedClips(synthetic.token_workspace(tmp_path, {"v": {"train": 8}}, 64, 32), tc.DataSettings())
    keep = textbook.textbook_mask(torch.stack(list(middle_windows(data, np.arange(8)))), synthetic.TAU)
    assert 1 - keep.float().mean().item() == pytest.approx(0.19, abs=0.015)


def test_the_repeated_video_runs_on_at_its_rate(tmp_path):
    synthetic.cabin_like_video(tmp_path / "a.mp4", 180, 64, 48)
    np.testing.assert_allclose(scan(tmp_path / "a.mp4").microseconds, np.arange(180) / 30 * 1e6, atol=1)
