"""One extraction for several layers and backbones. The oracle is an extraction for each cache alone."""

import functools
import json
import os
import random
import re
import shlex
import shutil
import signal
import time
from collections import Counter

import pytest
import torch
import transformers
from typer.testing import CliRunner

import tmask_cache as tc
from tests.cache.contents import contents, leftovers
from tests.parallel.checks import wait_for
from tests.processes import Job
from tmask_cache.cache import layout
from tmask_cache.cli.main import app
from tmask_cache.commands.paper_settings import StudySettings
from tmask_cache.extract import feed
from tmask_cache.extract.encoder import Encoder
from tmask_cache.system.files import digest
from tmask_cache.video.decode import FrameReader

LAYERS = (1, 3)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Three blocks each, with patches of 14 and of 8 pixels."""
    folders = []
    for patch in (14, 8):
        shape = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 1, "mlp_ratio": 1}
        torch.manual_seed(patch)
        folders.append(str(tmp_path_factory.mktemp(f"patch {patch}")))
        config = transformers.Dinov2Config(**shape, patch_size=patch, image_size=56)
        transformers.AutoModel.from_config(config).save_pretrained(folders[-1])
    return tuple(folders)


def smaller(world):
    """One video for each part."""
    world.edit_manifest(lambda text: re.sub(r"(front/s[1245]|side/s5).*\n", "", text))
    return world.without_caches()


@pytest.fixture
def fresh_world(world):
    return smaller(world)


@pytest.fixture(scope="module")
def alone(_extracted, models, tmp_path_factory):
    world = smaller(_extracted.copy(tmp_path_factory.mktemp("alone") / "world"))
    return [contents(world.extract(backbone=model, layer=layer).cache) for model in models for layer in LAYERS]


@pytest.fixture
def counted(monkeypatch):
    """The frames that were decoded, and those that went through each backbone."""
    counts, read, start = Counter(), FrameReader.read, Encoder.start_all

    def reading(self, frames):
        counts["decoded"] += len(frames)
        return read(self, frames)

    def starting(self, pixels):
        counts[self.identity.backbone] += len(pixels)
        return start(self, pixels)

    monkeypatch.setattr(FrameReader, "read", reading)
    monkeypatch.setattr(Encoder, "start_all", starting)
    return counts


def as_before(world, **settings):
    return tc.extract_tokens(tc.ExtractSettings(**settings), world.workspace, tc.Compute(device="cpu"))


def as_on_a_gpu(world, **settings):
    """For a process of its own: many decoders, and so many pieces claimed at once."""
    feed.cores, feed._CORES_PER_DECODER_ON_CPU = lambda: 8, 1
    return world.extract(**settings)


def dying_with_claims(world, **settings):
    def die(*given):
        (world.root / "claimed").touch()
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)

    Encoder.start_all = die
    world.extract(**settings)


def check_whole(world, caches, expected):
    assert [contents(cache) for cache in caches] == expected
    assert not [file for cache in caches for file in leftovers(cache)]
    assert tc.verify_workspace(None, world.workspace).faults == []


def test_one_decode_and_one_pass_through_each_backbone_fill_every_cache(fresh_world, models, alone, counted):
    words = ["--backbone", models[0], "--backbone", models[1], "--layer", 1, "--layer", 3, "--layer", 1]
    done = fresh_world.json("extract", *words, "--image-size", 56, "--frames", 4, "--precision", "float32")
    assert [contents(cache) for cache in done["caches"]] == alone and done["cache"] == done["caches"][0]
    assert counted == dict.fromkeys(["decoded", *models], len(alone[0])) and done["frames_encoded"] == len(alone[0])
    assert done["bytes"] == sum(tc.open_cache(cache).layout.frame_bytes for cache in done["caches"]) * len(alone[0])


def test_caches_that_hold_different_frames_each_get_only_what_they_lack(
    fresh_world, models, alone, monkeypatch, counted
):
    held = []
    for rows, model, layer, part in ((7, 0, 1, "train"), (20, 0, 3, ("train", "val")), (33, 1, 1, "test")):
        monkeypatch.setattr(layout, "_MOST_SHARD_ROWS", rows)
        held.append(fresh_world.extract(backbone=models[model], layer=layer, part=part).frames_encoded)
    counted.clear()
    done = fresh_world.extract(backbone=models, layer=LAYERS)
    check_whole(fresh_world, done.caches, alone)
    assert counted == {"decoded": len(alone[0]), models[0]: len(alone[0]) - held[0], models[1]: len(alone[0])}
    assert fresh_world.extract(backbone=models, layer=LAYERS).unfilled == []


def test_each_cache_keeps_its_own_size_fit_and_sampling(fresh_world, models, tmp_path, counted):
    ways = [{"image_size": 28, "sampling": "spread"}, {"image_size": 40, "fit": "pad", "frames": 3}]
    apart = fresh_world.copy(tmp_path / "apart")
    expected = [contents(apart.extract(backbone=model, **way).cache) for model, way in zip(models, ways, strict=True)]
    for model, way in zip(models, ways, strict=True):
        fresh_world.extract(backbone=model, part="val", **way)
    counted.clear()
    done = as_before(fresh_world, backbone=models)
    check_whole(fresh_world, done.caches, expected)
    assert counted["decoded"] == done.frames_encoded == len({*expected[0], *expected[1]}) - done.frames_reused


def test_settings_that_are_left_out_mean_every_cached_layer(fresh_world, models):
    last = fresh_world.extract(backbone=models[0], part="val", sampling="spread").cache
    first = as_before(fresh_world, layer=1, part="val").cache
    assert tc.open_cache(first).layout.samplings == tc.open_cache(last).layout.samplings
    assert as_before(fresh_world).caches == [last, first]
    assert contents(first).keys() == contents(last).keys()
    assert as_before(fresh_world, layer=None).caches == as_before(fresh_world, layer=3).caches == [last]
    assert as_before(fresh_world, cache=first.name).caches == [first]
    assert len(as_before(fresh_world, backbone=models[1], image_size=56, part="val").caches) == 1


def test_a_layer_that_one_backbone_lacks_is_refused_before_any_cache_is_made(fresh_world, models):
    with pytest.raises(tc.UserError, match="no layer 3"):
        fresh_world.extract(backbone=(models[0], fresh_world.backbone), layer=LAYERS)
    with pytest.raises(tc.UserError, match="layer is 0"):
        tc.ExtractSettings(layer=(1, 0))
    assert not (fresh_world.workspace / "caches").exists()


def test_settings_give_back_what_they_were_given():
    assert (tc.ExtractSettings().backbone, tc.ExtractSettings(backbone="x").backbone) == ("dinov2-base", "x")
    assert tc.ExtractSettings(backbone=["x", "y"], layer=6).given() == {"backbone": ("x", "y"), "layer": 6}


def test_a_cache_without_a_depth_learns_it_without_encoding(world):
    for file in layout.DESCRIPTIONS:
        content = json.loads((world.cache / file).read_text())
        described = content["attributes"]
        del described["identity"]["blocks"], described["checksum"]
        described["checksum"] = digest(described)
        (world.cache / file).write_text(json.dumps(content))
    assert "extract" in world.cli("fit-threshold", "--layer", 1).stderr
    assert as_before(world, layer=1).frames_encoded == 0
    assert world.cli("fit-threshold", "--layer", 1).exit_code == 0


def test_the_suggested_command_runs_as_printed(fresh_world, models):
    fresh_world.edit_manifest(lambda text: text + "front/s1.mp4,left,rear view,s1,train,0,30,s1-0\n")
    words = ["--backbone", models[0], "--layer", 1, "--layer", 2, "--image-size", 56, "--frames", 4]
    assert "Next:" not in fresh_world.cli("extract", *words, "--part", "val").stdout
    suggested = fresh_world.cli("extract", "--view", "rear view").stdout.partition("Next: tmask-cache")[2]
    result = CliRunner().invoke(app, shlex.split(suggested))
    assert suggested and result.exit_code == 0, result.stderr


def test_writers_with_the_caches_in_any_order_finish_though_one_is_killed(fresh_world, models, alone):
    extract = functools.partial(fresh_world.extract, backbone=models, layer=LAYERS)
    greedy = functools.partial(as_on_a_gpu, fresh_world, backbone=models, layer=LAYERS)
    doomed = Job(dying_with_claims, world=fresh_world, backbone=models, layer=LAYERS)
    wait_for((fresh_world.root / "claimed").exists)
    jobs = [Job(greedy), Job(extract, backbone=models[::-1], layer=LAYERS[::-1]), Job(extract, layer=3, view="side")]
    results = [job.result() for job in jobs]
    assert doomed.result() is None
    assert extract().frames_encoded == 0
    check_whole(fresh_world, results[0].caches, alone)


@pytest.mark.parametrize("how", ["kill", "full disk"])
def test_a_rerun_completes_caches_that_were_stopped_at_different_points(fresh_world, models, alone, how):
    extract = functools.partial(fresh_world.extract, backbone=models, layer=LAYERS)
    greedy, draw = functools.partial(as_on_a_gpu, fresh_world, backbone=models, layer=LAYERS), random.Random(how)
    for stopped in (greedy, extract, greedy):
        assert Job(stopped, how, after_writes=draw.randrange(60, 130)).result() is None
    check_whole(fresh_world, extract().caches, alone)


def test_workers_fill_every_cache(fresh_world, models, alone, monkeypatch, tmp_path):
    monkeypatch.setattr(layout, "_MOST_SHARD_ROWS", 32)
    fresh_world.extract(backbone=models[1], layer=1, part="train")
    moved = str(shutil.copytree(models[1], tmp_path / "moved"))
    done = fresh_world.extract(tc.Cluster(devices="cpu,cpu"), backbone=(models[0], moved), layer=LAYERS)
    check_whole(fresh_world, done.caches, alone)
    assert done.frames_encoded == len(alone[0])


def test_paper_decodes_once_for_all_its_backbones_and_layers(fresh_world, models, tmp_path, counted):
    (tmp_path / "one.toml").write_text('[grid]\nprobe = "linear"\n')
    settings = StudySettings(backbone=models, image_size=56, frames=4, epochs=1, pipeline=str(tmp_path / "one.toml"))
    study = tc.run_paper(settings.changed(layer=(1, 2)), fresh_world.workspace, tc.Compute(device="cpu"))
    assert counted == dict.fromkeys(["decoded", *models], study.frames)
    assert len(study.runs) == len(list(fresh_world.workspace.glob("runs/*"))) == 4
    planned = tc.run_paper(settings, fresh_world.workspace, tc.Compute(device="cpu"), dry_run=True)
    assert (planned.frames, [run.status for run in planned.runs]) == (study.frames, ["needs extraction"] * 2)
