import csv
import io

import h5py
import numpy as np
import pytest

import tmask_cache as tc
from tests.transdarc.test_calibrate import CPU, QUICK, calibrate, weights
from tests.worlds import LABELS
from tmask_cache.runs.predictions import vectors


@pytest.fixture
def columns(world):
    """Well separated classes, in shuffled rows."""
    random = np.random.default_rng(0)
    clips = list(random.permutation(list(csv.DictReader(io.StringIO(world.csv.read_text())))))
    found = {name: np.array([clip[name] for clip in clips], object) for name in ("video", "label", "view", "part")}
    found |= {name: np.array([int(clip[name]) for clip in clips]) for name in ("start_frame", "end_frame")}
    centres = np.eye(8)[[LABELS.index(label) for label in found["label"]]]
    return found | {"embeddings": 500 + 40 * centres + random.normal(size=centres.shape)}


def run_on(world, columns, model=None, **settings):
    path = world.root / "swin.h5"
    with h5py.File(path, "w") as file:
        file.update({name: values for name, values in columns.items() if values is not None})
    settings = tc.CalibrationSettings(**{**QUICK, "batch_size": 8, **settings})
    return tc.calibrate_run(model, settings, world.workspace, CPU, embeddings=path)


def rows(columns, keep):
    return {name: values[keep] for name, values in columns.items()}


def test_a_file_needs_no_cache_and_gives_a_run_that_can_be_evaluated(fresh_world, columns):
    run = run_on(fresh_world, columns)
    assert (run.validation.balanced, run.test.trained_view.balanced, run.test.cross_view.balanced) == (100, 100, 100)
    assert (run.settings["base_probe"], run.class_counts) == ("swin", [6, 6, 6])
    saved = run.predictions()
    for clip, embedding in zip(saved.to_pylist(), vectors(saved, "embedding"), strict=True):
        clip_rows = (columns["video"] == clip["video"]) & (columns["start_frame"] == clip["start_frame"])
        np.testing.assert_array_equal(embedding, columns["embeddings"][clip_rows][0].astype(np.float32))
    assert tc.evaluate_run(run.folder) == run.test
    assert list(tc.evaluate_run(run.folder, views=["side"]).views) == ["side"]
    assert tc.evaluate_run(run.folder, part="val").trained_view.clips == 6
    assert "no view" in fresh_world.cli("evaluate", run.name, "--part", "train").stderr
    assert run_on(fresh_world, rows(columns, slice(None, None, -1))).finished == run.finished
    fresh_world.edit_manifest(lambda text: text.replace("s5.mp4,blink", "s5.mp4,left"))
    assert "have changed" in fresh_world.cli("evaluate", run.name).stderr


def test_only_training_clips_shape_the_samples_and_test_clips_shape_nothing(world, columns):
    def moved(part):
        return columns | {"embeddings": columns["embeddings"] * np.where(columns["part"] == part, -3, 1)[:, None]}

    run = run_on(world, columns, epochs=1)
    expected = weights(run)
    assert weights(run_on(world, moved("val"), epochs=1)) == expected
    assert weights(run_on(world, moved("train"), epochs=1)) != expected
    rescored = run_on(world, moved("test"), epochs=1)
    assert rescored.folder == run.folder
    assert rescored.test_data != run.test_data


def test_variants_are_read_for_training_clips_only(world, columns):
    augmented = np.stack([columns["embeddings"] + 1, columns["embeddings"] - 1], 1)
    augmented[columns["part"] != "train"] = np.nan
    assert run_on(world, columns | {"augmented": augmented}).settings["calibration_augment"] == 2
    with pytest.raises(tc.UserError, match="has 2 variants"):
        run_on(world, columns | {"augmented": augmented}, augment=3)


def test_a_view_that_the_file_lacks_is_named_and_skipped(world, columns):
    run = run_on(world, rows(columns, columns["view"] == "front"))
    assert (run.test.skipped_views, run.test.cross_view) == (["side"], None)


@pytest.mark.parametrize("part", ["train", "val", "test"])
def test_missing_clips_and_values_that_are_not_finite_are_refused(world, columns, part):
    row = np.flatnonzero(columns["part"] == part)[0]
    with pytest.raises(tc.UserError, match=rf"1 of \d+ {part} clips .*{columns['video'][row]}"):
        run_on(world, rows(columns, np.arange(48) != row))
    for value in (np.nan, 1e300):
        columns["embeddings"][row, 3] = value
        with pytest.raises(tc.UserError, match=f"not finite .*{columns['video'][row]}"):
            run_on(world, columns)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c | {"label": np.roll(c["label"], 1)}, "has the label"),
        (lambda c: c | {"part": np.roll(c["part"], 1)}, "has the part"),
        (lambda c: c | {"embeddings": None}, "no top-level dataset 'embeddings'"),
        (lambda c: c | {"embeddings": c["embeddings"][:, 0]}, r"Write it as \[clips, dim\]"),
        (lambda c: c | {"video": c["video"][1:]}, "47 along clips"),
        (lambda c: c | {"augmented": np.zeros((48, 1, 5))}, "5 along dim"),
        (lambda c: c | {"label": np.arange(48)}, "Write it as text"),
        (lambda c: c | {"start_frame": c["start_frame"] / 30}, "Write it as integers"),
        (lambda c: c | {"end_frame": None}, "only one of"),
        (lambda c: c | {"start_frame": None, "end_frame": None}, "only whole videos"),
        (lambda c: c | {"end_frame": c["end_frame"] - 1}, "are not in"),
        (lambda c: rows(c, [0, *range(48)]), "Write each clip once"),
    ],
)
def test_a_wrong_file_is_refused_before_any_run_is_made(world, columns, change, message):
    with pytest.raises(tc.UserError, match=message):
        run_on(world, change(columns))
    assert not list(world.workspace.glob("runs/*"))


def test_what_is_not_hdf5_or_is_too_large_is_refused(world):
    assert "cannot be read as HDF5" in world.cli("calibrate", "--embeddings", world.csv).stderr
    assert "There is no file" in world.cli("calibrate", "--embeddings", world.root / "absent.h5").stderr
    with h5py.File(world.root / "huge.h5", "w") as file:
        file.create_dataset("embeddings", (10**6, 10**7), "f4", chunks=(1, 100))
        file.create_dataset("video", (10**6,), "S8")
    assert "GB that are free" in world.cli("calibrate", "--embeddings", world.root / "huge.h5").stderr


def test_spans_in_seconds_are_paired_in_order(world, columns):
    expected = weights(run_on(world, columns))
    clips = list(csv.reader(io.StringIO(world.csv.read_text())))
    timed = [[*clip[:5], str(int(clip[5]) / 30), str(int(clip[6]) / 30), clip[7]] for clip in clips[1:]]
    world.edit_manifest(lambda _: "\n".join(map(",".join, [clips[0], *timed])).replace("_frame", "_seconds"))
    assert weights(run_on(world, columns, "timed")) == expected
    with pytest.raises(tc.UserError, match="paired in order of time"):
        run_on(world, rows(columns, slice(1, None)))


@pytest.mark.parametrize("with_frames", [False, True])
def test_whole_videos_match_with_or_without_frames_and_need_no_validation_clips(world, with_frames):
    videos = [f"front/s{number}.mp4" for number in range(6)]
    lines = [f"{video},{'ab'[n % 2]},{'train' if n < 4 else 'test'}" for n, video in enumerate(videos)]
    world.edit_manifest(lambda _: "\n".join(["video,label,part", *lines]))
    columns = {"video": np.array(videos, "S"), "embeddings": np.eye(2)[np.arange(6) % 2]}
    frames = {"start_frame": np.zeros(6, int), "end_frame": np.full(6, 148)} if with_frames else {}
    run = run_on(world, columns | frames)
    assert (run.test.trained_view.top1, run.validation, run.best_epoch) == (100, None, QUICK["epochs"])


def test_exported_embeddings_calibrate_as_their_run_does(world):
    base, path = world.train(probe="attn", epochs=1), world.root / "exported.h5"
    tc.export_embeddings(base.folder, path, workspace=world.workspace, compute=CPU)
    from_file = tc.calibrate_run(None, tc.CalibrationSettings(**QUICK), world.workspace, CPU, embeddings=path)
    logits = (vectors(run.predictions(), "logits") for run in (from_file, calibrate(world, base)))
    np.testing.assert_allclose(*logits, atol=1e-4)
