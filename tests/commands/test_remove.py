"""`list` and `remove`."""

import json
import pickle
import shutil
from functools import partial

import numpy as np
import pytest
from filelock import FileLock
from typer.testing import CliRunner

import tmask_cache as tc
from tmask_cache.cache.shards import RowArray
from tmask_cache.cache.writer import Writer
from tmask_cache.cli.main import app


def files(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def kinds(world):
    return [item.kind for item in tc.list_stored(world.workspace)]


def answer(world, typed, *words):
    return CliRunner().invoke(app, ["remove", *words, "--workspace", str(world.workspace)], input=typed)


def test_list_has_sizes_and_shows_the_damaged_and_unfinished_too(world):
    world.json("fit-threshold")
    run = world.train(epochs=1)
    for name, file in (("begun", "checkpoint.safetensors"), ("broken", "run.json")):
        (world.workspace / "runs" / name).mkdir()
        (world.workspace / "runs" / name / file).write_text("{")
    (world.workspace / "caches" / "lost").mkdir()
    listed = world.json("list")
    statuses = {item["name"]: item["status"] for item in listed["stored"]}
    assert [statuses[name] for name in ("begun", "broken", "lost")] == ["unfinished", "damaged", "damaged"]
    sizes = {item["name"]: item["bytes"] for item in listed["stored"]}
    assert sizes[run.name] == sum(files(run.folder).values())
    assert sizes[run.settings["cache"]] > 500_000
    assert sizes[run.threshold] == sum(files(world.workspace / "thresholds").values())
    assert "2 caches, 3 runs, 1 threshold" in world.cli("list").stdout
    world.json("remove", "b*", "lost", run.threshold, "--yes")
    assert kinds(world) == ["cache", "run"] and not files(world.workspace / "thresholds")


def test_remove_shows_what_goes_and_what_depends_on_it_and_asks(world):
    run, cache = world.train(epochs=1), world.cache
    before = files(world.workspace)
    plan = world.json("remove", cache.name, "--dry-run")
    assert plan["bytes"] == sum(files(cache).values())
    assert [item["name"] for item in plan["dependents"]] == [run.name, run.threshold]
    for typed in ("", "\n", "n\n"):
        refused = answer(world, typed, cache.name)
        assert refused.exit_code == 1
        assert all(text in refused.stderr for text in (cache.name, run.name, "kB", "[y/N]", "--yes"))
    assert files(world.workspace) == before

    removed = json.loads(answer(world, "y\n", cache.name, "--json").stdout)["removed"]
    assert [item["path"] for item in removed] == [str(cache)] and kinds(world) == ["run", "threshold"]
    world.extract()
    world.json("remove", cache, "--dependents", "--yes")
    assert kinds(world) == [] and world.json("info")["next"].startswith("tmask-cache extract --workspace")


def test_nothing_outside_the_workspaces_own_entries_is_removed(world, tmp_path):
    run, outside = world.train(epochs=1, probe="linear"), tmp_path / "outside"
    shutil.copytree(run.folder, outside / "run")
    before = files(tmp_path)
    inside = (world.workspace, world.workspace / "runs", world.workspace / "manifest.parquet", world.cache / "tokens")
    for name in ("", ".", "..", "../data", run.folder / "..", outside / "run", world.data, *inside):
        with pytest.raises(tc.UserError, match="nothing was removed"):
            tc.remove_stored([run.name, name], world.workspace)
    assert files(tmp_path) == before

    (world.workspace / "runs" / "linked").symlink_to(outside / "run")
    (run.folder / "data").symlink_to(world.data)
    assert tc.remove_stored(["linked", run.name], world.workspace).bytes < 100_000
    assert kinds(world) == ["cache"] and (outside / "run" / "run.json").exists() and world.csv.exists()
    (world.workspace / "runs").rmdir()
    (world.workspace / "runs").symlink_to(outside)
    with pytest.raises(tc.UserError, match="outside the workspace"):
        tc.remove_stored("run", world.workspace)


def test_what_is_being_written_is_refused_until_its_writer_is_gone(world):
    run, cache = world.train(epochs=1, probe="linear"), world.cache
    with FileLock(run.folder / ".lock"), pytest.raises(tc.UserError, match="writing the run"):
        tc.remove_stored([cache.name, run.name], world.workspace)
    writer = Writer(cache, np.array([[1, 0, 0]]))
    claim = writer.claim()
    assert tc.list_stored(world.workspace)[0].status == "in use"
    with pytest.raises(tc.UserError, match="writing the cache"):
        tc.remove_stored(cache.name, world.workspace)
    claim.release()
    assert tc.list_stored(world.workspace)[0].status == "unfinished"
    tc.remove_stored("*", world.workspace)
    assert kinds(world) == []


def test_a_cache_is_refused_while_a_dataset_or_its_copy_lives(world):
    before, dataset = files(world.cache), tc.ClipDataset(workspace=world.workspace)
    sent = pickle.dumps(dataset)
    for _ in ("the dataset", "its copy"):
        assert tc.list_stored(world.workspace)[0].status == "in use"
        assert "is being read" in world.cli("remove", world.cache.name, "--yes").stderr
        assert files(world.cache) == before and dataset[0][0].any()
        del dataset
        dataset = pickle.loads(sent)
    del dataset
    assert tc.remove_stored(world.cache, world.workspace).bytes > 0 and kinds(world) == []


def test_a_cache_is_refused_during_training_scoring_and_export(world, tmp_path, monkeypatch):
    run, read, refusals = world.train(probe="linear", epochs=1), RowArray.read, []

    def reading(array, shard, count, offsets, *rest):
        if offsets and not refusals:
            with pytest.raises(tc.UserError, match="is being read") as refusal:
                tc.remove_stored(world.cache, world.workspace)
            refusals.append(refusal.type)
        return read(array, shard, count, offsets, *rest)

    monkeypatch.setattr(RowArray, "read", reading)
    for work in (
        partial(world.train, probe="attn", epochs=1),
        partial(tc.evaluate_run, run),
        partial(tc.export_tokens, tmp_path / "out.h5", workspace=world.workspace),
        partial(tc.export_embeddings, run, tmp_path / "out.h5"),
    ):
        work()
        assert refusals.pop()
    tc.remove_stored(world.cache, world.workspace)


def test_results_stand_for_what_they_stored(world):
    fitted, run = tc.fit_threshold(None, world.workspace), world.train(probe="linear", epochs=1)
    tc.remove_stored([fitted, run], world.workspace)
    tc.remove_stored(tc.list_stored(world.workspace), world.workspace)
    assert kinds(world) == []


@pytest.mark.parametrize("kind", ["cache", "run"])
def test_an_interrupted_removal_leaves_nothing_that_looks_damaged(world, monkeypatch, kind):
    run = world.train(epochs=1, probe="linear")

    def interrupted(folder):
        max(files(folder)).unlink()
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "rmtree", interrupted)
        tc.remove_stored(run.folder if kind == "run" else world.cache, world.workspace)
    assert world.json("info")[f"{kind}s"] == []
    world.extract()
    assert world.train(epochs=1, probe="linear").test == run.test
    (leftover,) = (item for item in tc.list_stored(world.workspace) if item.kind == "leftover")
    assert leftover.bytes > 0
    tc.remove_stored(leftover.name, world.workspace)
    assert kinds(world) == ["cache", "run"] and not list(world.workspace.glob("*/.removing"))
