"""Exports, read back with h5py and pyarrow alone."""

import json
import shutil

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import load_file

import tmask_cache as tc

ODD = "side/é 1%/.. $'a'.mp4"


def read(path):
    with h5py.File(path) as file:
        texts = {name for name in file if h5py.check_string_dtype(file[name].dtype)}
        return {name: (file[name].asstr() if name in texts else file[name])[:] for name in file}, dict(file.attrs)


def test_tokens_and_pooled_features_keep_their_video_frame_and_time(world, tmp_path, monkeypatch):
    (world.data / ODD).parent.mkdir()
    (world.data / "side" / "s4.mp4").rename(world.data / ODD)
    world.edit_manifest(lambda text: text.replace("side/s4.mp4", ODD))
    world.extract()
    monkeypatch.setattr("tmask_cache.export.tokens._VALUES_AT_ONCE", 5 * 16 * 128)
    cache = tc.open_cache(world.cache)
    done = world.json("export", "tokens", "--out", tmp_path / "t.h5")
    tokens, about = read(done["file"])
    pooled, _ = read(world.json("export", "pooled", "--out", tmp_path / "p.h5", "--dtype", "float16")["file"])

    assert about["format_version"] == 1 and json.loads(about["cache_identity"])["dim"] == 128
    assert ODD in tokens["video"] and done["rows"] == len(tokens["frame"])
    assert tokens["seconds"] == pytest.approx(tokens["frame"] / 30, abs=1e-6)
    for video in cache.videos:
        rows = tokens["video"] == video
        assert tokens["frame"][rows].tolist() == pooled["frame"][rows].tolist() == cache.frames(video).tolist()
        np.testing.assert_array_equal(tokens["tokens"][rows], cache.tokens(video, cache.frames(video)))
        np.testing.assert_array_equal(pooled["cls"][rows], cache.pooled(video, cache.frames(video))[:, 0])
    assert (tokens["tokens"].dtype, pooled["cls"].dtype) == (np.float32, np.float16)
    np.testing.assert_allclose(pooled["mean_patch"], tokens["tokens"].mean(1), atol=0.02)


def test_frames_are_chosen_by_video_view_and_part(world, tmp_path):
    world.edit_manifest(lambda text: text.replace("front/s3.mp4,left,front,s3,val,0,30,s3-0\n", ""))

    def exported(*words):
        return read(world.json("export", "pooled", "--out", tmp_path / "p.h5", *words)["file"])[0]

    assert set(exported("--view", "side")["video"]) == {"side/s4.mp4", "side/s5.mp4"}
    assert exported("--video", "front/s3.mp4")["frame"].min() == 0
    val = exported("--part", "val")
    assert (set(val["video"]), val["frame"].min()) == ({"front/s3.mp4"}, 32)


def test_embeddings_cover_every_part_and_give_the_runs_logits(world, tmp_path, monkeypatch):
    monkeypatch.setattr("tmask_cache.export.embeddings._CLIPS_AT_ONCE", 7)
    run = world.train(epochs=1)
    found, _ = read(world.json("export", "embeddings", run.name, "--out", tmp_path / "e.h5")["file"])

    names = ("video", "label", "view", "subject", "part", "start_frame", "end_frame", "event")
    rows = {",".join(map(str, row)) for row in zip(*(found[name] for name in names), strict=True)}
    assert rows == set(world.csv.read_text().splitlines()[1:]) and len(found["video"]) == 48
    assert (found["embeddings"].dtype, found["start_frame"].dtype) == (np.float32, np.int64)
    assert found["end_seconds"] == pytest.approx(found["end_frame"] / 30, abs=2e-6)
    assert found["classes"].tolist() == run.classes
    weights = load_file(run.folder / "weights.safetensors")
    logits = found["embeddings"] @ weights["classifier.weight"].T + weights["classifier.bias"]
    np.testing.assert_allclose(found["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(logits[found["part"] != "train"], run.predictions()["logits"].to_pylist(), atol=1e-5)


def test_exported_embeddings_can_be_calibrated_and_that_run_exported(world, tmp_path):
    base = world.train(epochs=1, probe="linear")
    file = tc.export_embeddings(base.folder, tmp_path / "e.h5").file
    run = tc.calibrate_run("mine", tc.CalibrationSettings(epochs=2), world.workspace, embeddings=file)
    table = pq.read_table(tc.export_predictions(run.folder, tmp_path / "p.parquet").file)
    assert len(table) == 30
    assert table["end_seconds"].to_numpy() == pytest.approx(table["end_frame"].to_numpy() / 30, abs=2e-6)
    with pytest.raises(tc.UserError, match="no probe"):
        tc.export_embeddings(run.folder, tmp_path / "again.h5")


def test_predictions_have_frames_and_seconds_and_give_the_runs_accuracy(world, tmp_path):
    run = world.train(probe="linear")
    table = pq.read_table(world.json("export", "predictions", run.name, "--out", tmp_path / "p.parquet")["file"])
    about, rows = json.loads(table.schema.metadata[b"tmask_cache"]), table.to_pylist()
    assert (about["format_version"], about["classes"], len(rows)) == (1, run.classes, 30)
    hits = [row["predicted"] == row["label"] for row in rows if row["view"] == "side"]
    assert 100 * np.mean(hits) == pytest.approx(run.test.views["side"].top1)
    for row in rows:
        frames = row["start_frame"] / 30, row["end_frame"] / 30
        assert (row["start_seconds"], row["end_seconds"]) == pytest.approx(frames, abs=2e-6)
        assert row["confidence"] == pytest.approx(torch.tensor(row["logits"]).softmax(0).max().item())

    world.without_caches()
    result = world.cli("export", "predictions", run.name, "--out", tmp_path / "p.parquet")
    assert "seconds are null" in result.stderr
    assert pq.read_table(tmp_path / "p.parquet")["start_seconds"].null_count == 30


def test_the_disk_check_counts_a_wide_embedding(world, tmp_path, monkeypatch):
    run = world.train(epochs=1, probe="tempo")
    with h5py.File(world.json("export", "embeddings", run.name, "--out", tmp_path / "e.h5")["file"]) as file:
        usage = shutil.disk_usage(tmp_path)._replace(free=file["embeddings"].nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(tc.UserError, match="B free"):
        tc.export_embeddings(run.name, tmp_path / "e.h5", world.workspace)


def test_no_export_writes_labels_that_have_since_changed(world, tmp_path):
    run = world.train(epochs=1, probe="linear")
    world.edit_manifest(lambda text: text.replace("mp4,blink,side,s4", "mp4,left,side,s4"))
    with pytest.raises(tc.UserError, match="outdated: the annotations of side"):
        tc.export_predictions(run, tmp_path / "p.parquet")
    found, _ = read(tc.export_embeddings(run, tmp_path / "e.h5").file)
    assert set(found["label"][found["video"] == "side/s4.mp4"]) == {"left", "right"}
    world.edit_manifest(lambda text: text.replace("mp4,blink,front,s0", "mp4,left,front,s0"))
    with pytest.raises(tc.UserError, match="not those that"):
        tc.export_embeddings(run, tmp_path / "e.h5")
    (world.workspace / "manifest.parquet").unlink()
    assert (
        "no manifest to check" in world.cli("export", "predictions", run.name, "--out", tmp_path / "p.parquet").stderr
    )


def test_only_an_earlier_export_is_replaced_unasked(world, tmp_path):
    run, h5, parquet = world.train(epochs=1, probe="linear"), tmp_path / "x.h5", tmp_path / "x.parquet"

    def add_dataset():
        with h5py.File(h5, "a") as file:
            file["mine"] = [1]

    def add_column():
        pq.write_table(pq.read_table(parquet).append_column("mine", [range(30)]), parquet)

    for words, out, change in [
        (["pooled"], h5, add_dataset),
        (["tokens"], h5, lambda: h5.write_text("mine")),
        (["embeddings", run.name], h5, lambda: h5py.File(h5, "w").close()),
        (["predictions", run.name], parquet, add_column),
        (["predictions", run.name], parquet, lambda: shutil.copy(world.workspace / "manifest.parquet", parquet)),
        (["predictions", run.name], parquet, lambda: shutil.copy(run.folder / "predictions.parquet", parquet)),
    ]:
        world.json("export", *words, "--out", out)
        change()
        theirs = out.read_bytes()
        assert "--overwrite" in world.cli("export", *words, "--out", out).stderr and out.read_bytes() == theirs
        world.json("export", *words, "--out", out, "--overwrite")
        assert out.read_bytes() != theirs


def test_a_failed_export_leaves_the_earlier_file(world, tmp_path, monkeypatch):
    run, out = world.train(epochs=1, probe="linear"), tmp_path / "out" / "t.h5"
    out.parent.mkdir()
    earlier = tc.export_tokens(out, workspace=world.workspace, pooled=True).file.read_bytes()
    for words, cause in [
        (["tokens", "--out", out, "--video", "nope"], "no video 'nope'"),
        (["tokens", "--out", out, "--part", "dev"], "no part dev"),
        (["tokens", "--out", out, "--part", "val", "--view", "side"], "none of these frames"),
        (["tokens", "--out", out, "--dtype", "int8"], "float32, float16"),
        (["tokens", "--out", out.parent], "is a folder"),
        (["predictions", run.name, "--out", world.workspace / "manifest.parquet"], "is an input"),
        (["predictions", run.name, "--out", run.folder / "predictions.parquet"], "is an input"),
    ]:
        result = world.cli("export", *words)
        assert result.exit_code == 1 and cause in result.stderr
    max(world.cache.glob("tokens/c.*")).unlink()
    with pytest.raises(tc.CacheError, match="is missing"):
        tc.export_tokens(out, workspace=world.workspace)
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(tc.UserError, match="B free"):
        tc.export_tokens(out, workspace=world.workspace, pooled=True)
    assert [path.read_bytes() for path in out.parent.iterdir()] == [earlier]
