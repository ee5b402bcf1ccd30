"""`predict` on whole videos."""

import csv
import json
import shutil
import threading
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import tmask_cache as tc
from tests import worlds
from tmask_cache.cache.quantise import dequantise
from tmask_cache.extract.encoder import Encoder
from tmask_cache.extract.feed import Feed
from tmask_cache.extract.sources import identify
from tmask_cache.manifest.store import load_manifest, save_manifest
from tmask_cache.predict import embedding, labeller
from tmask_cache.predict.frames import FRAMES_AT_ONCE
from tmask_cache.predict.likeness import Likeness
from tmask_cache.predict.model import Card, Predictor
from tmask_cache.probes.flow import scaled_motion
from tmask_cache.probes.motion import describe_motion, motion_widths
from tmask_cache.runs.current import Present
from tmask_cache.runs.predictions import vectors
from tmask_cache.workspace import Workspace

BACKGROUND = np.random.default_rng(1).integers(20, 120, (7, 7, 3)).repeat(8, 0).repeat(8, 1)


def film(path, length, label="right"):
    worlds.write_video(path, worlds.clip_frames(label, max(2, length), BACKGROUND, np.random.default_rng(0))[:length])
    return path


def predict(run, video, device="cpu", out=None, overlay=None, **settings):
    return tc.predict_video(run.folder, video, tc.PredictSettings(**settings), out=out, overlay=overlay, device=device)


def edit_run(run, **changes):
    run.model_copy(update=changes).save()


@pytest.mark.parametrize(
    ("encoding", "training"),
    [
        ({}, {"probe": "step"}),
        ({}, {"probe": "linear"}),
        ({"storage": "float16", "fit": "pad"}, {"probe": "attn", "mask": "random", "seed": 5}),
        ({"sampling": "spread"}, {"probe": "self-attn", "mask": "topk", "mask_option": {"k": 3}}),
        ({}, {"probe": "tempo", "mask": "tests.predict.rules:top_row"}),
    ],
)
def test_a_video_that_is_one_clip_gets_the_logits_of_evaluate(fresh_world, encoding, training, device):
    world, lengths = fresh_world, (1, 3, 10, 30, 47, 400)
    for length in lengths:
        film(world.data / f"{length}.mp4", length)
    world.edit_manifest(lambda text: text + "".join(f"{n}.mp4,right,front,s9,test,,,{n}\n" for n in lengths))
    world.extract(tc.Compute(device=device), **encoding)
    run = world.train(tc.Compute(device=device), epochs=1, **training)
    table = run.predictions()
    expected = dict(zip(table["video"].to_pylist(), vectors(table, "logits"), strict=True))
    for length in lengths:
        found = predict(run, world.data / f"{length}.mp4", device, whole=length == 400)
        logits = expected[f"{length}.mp4"]
        np.testing.assert_allclose(found.logits, [logits], atol=2e-5)
        (segment,), calibrated = found.segments, torch.tensor(logits) / Card.of(run).temperature
        assert (segment.label, segment.start_frame, segment.end_frame) == (run.classes[logits.argmax()], 0, length)
        assert segment.confidence == pytest.approx(calibrated.softmax(0).max().item(), abs=1e-4)


def test_a_calibrated_run_gets_the_logits_of_evaluate_too(world):
    video = film(world.data / "new.mp4", 47)
    world.edit_manifest(lambda text: text + "new.mp4,right,front,s9,test,,,new\n")
    world.extract()
    base = world.train(epochs=1, probe="attn", mask="random", seed=5)
    run = tc.calibrate_run(base.folder, tc.CalibrationSettings(epochs=2), compute=tc.Compute(device="cpu"))
    table = run.predictions()
    expected = vectors(table, "logits")[np.array(table["video"].to_pylist()) == "new.mp4"]
    np.testing.assert_allclose(predict(run, video).logits, expected, atol=1e-4)


@pytest.mark.parametrize(
    "training",
    [
        {"mask": "random"},
        {"probe": "tempo", "tau": 0.1},
        {"probe": "flow", "tau": 0.1},
        {"probe": "tempo", "mask": "topk", "mask_option": {"k": 3}},
    ],
)
def test_each_sliding_window_gets_the_logits_of_that_span_as_a_clip(world, device, monkeypatch, training):
    monkeypatch.setitem(FRAMES_AT_ONCE, device, 3)
    video, starts = film(world.data / "new.mp4", 77, "blink"), range(0, 65, 4)
    world.edit_manifest(lambda text: text + "".join(f"new.mp4,blink,new,s9,test,{n},{n + 13},n{n}\n" for n in starts))
    world.extract()
    run = world.train(epochs=1, **training)
    table = run.predictions()
    expected = vectors(table, "logits")[np.array(table["video"].to_pylist()) == "new.mp4"]
    found = predict(run, video, device, stride=1)
    assert found.spans.tolist() == [[start, start + 12] for start in starts]
    np.testing.assert_allclose(found.logits, expected, atol=2e-5 if device == "cpu" else 1e-2)


def test_a_runs_folder_and_its_backbone_are_enough_to_label_a_long_video(world, tmp_path, monkeypatch):
    trained = world.train(epochs=30, batch_size=6, lr=0.003)
    away = tmp_path / "away"
    shutil.copytree(trained.folder, away / "run")
    shutil.copy(world.data / "front" / "s4.mp4", away / "new.mp4")
    shutil.rmtree(world.root)
    monkeypatch.chdir(away)
    printed = world.json("predict", "run", "new.mp4")

    labels = [s["label"] for s in printed["segments"] for _ in range(s["start_frame"], s["end_frame"])]
    assert len(labels) == sum(worlds.CLIP_LENGTHS)
    # The square blinks from frame 60 to 90. This small probe tells left from right only most of the time.
    assert set(labels[66:84]) == {"blink"} and "blink" not in labels[:54] + labels[96:126]
    rows = list(csv.DictReader((away / "new-segments.csv").open()))
    assert [(row["label"], float(row["end"])) for row in rows] == [(s["label"], s["end"]) for s in printed["segments"]]
    assert Image.open(away / "new-segments.png").width > 1000
    assert sorted(path.name for path in away.iterdir()) == [
        *(f"new-segments.{ending}" for ending in ("csv", "npz", "png")),
        *("new.mp4", "run"),
    ]
    with np.load(away / "new-segments.npz") as saved:
        by_frame = saved["probabilities"].repeat(np.diff(saved["frames"]), axis=0)
        assert saved["classes"][by_frame[75].argmax()] == "blink" and saved["seconds"][-1] == pytest.approx(148 / 30)
    np.testing.assert_allclose(by_frame.sum(1), np.ones(148), atol=1e-5)
    assert "Timeline: " in world.cli("predict", "run", "new.mp4", "--out", "a/b.json").stdout
    assert json.loads((away / "a" / "b.json").read_text())["segments"] == printed["segments"]


def test_a_backbone_that_moved_is_asked_for_and_must_be_the_same(world, tmp_path):
    run, video = world.train(epochs=1), film(tmp_path / "new.mp4", 70)
    expected = predict(run, video).segments
    edit_run(run, cache_identity={**run.cache_identity, "backbone": str(tmp_path / "gone")})
    with pytest.raises(tc.UserError, match="--backbone FOLDER"):
        predict(run, video)
    with pytest.raises(tc.UserError, match="does not have the weights"):
        predict(run, video, backbone=str(worlds.tiny_backbone(tmp_path / "other", seed=1)))
    assert predict(run, video, backbone=world.backbone).segments == expected


def test_a_run_from_a_gpu_cache_predicts_on_a_cpu_in_float32(world, tmp_path):
    run, video = world.train(epochs=1), film(tmp_path / "new.mp4", 70)
    expected = predict(run, video).logits
    edit_run(run, cache_identity={**run.cache_identity, "precision": "float16"})
    np.testing.assert_array_equal(predict(run, video).logits, expected)


@pytest.mark.parametrize("sampling", ["window", "spread"])
def test_each_frame_is_encoded_once_and_few_are_held(world, tmp_path, monkeypatch, sampling):
    world.extract(sampling=sampling)
    run, video = world.train(epochs=1, probe="attn", sampling=sampling), film(tmp_path / "long.mp4", 600)
    monkeypatch.setitem(FRAMES_AT_ONCE, "cpu", 8)
    decoded, encoded, ahead, held = [], [], [], []
    decode, start, batch = Feed._fill, Encoder.start, labeller.embed_windows

    def decoding(feed, keys, pixels):
        assert threading.current_thread() is not threading.main_thread()
        decoded.extend(keys[:, 2])
        ahead.append(len(decoded) - sum(encoded))
        return decode(feed, keys, pixels)

    monkeypatch.setattr(Feed, "_fill", decoding)
    monkeypatch.setattr(Encoder, "start", lambda self, pixels: encoded.append(len(pixels)) or start(self, pixels))
    monkeypatch.setattr(labeller, "embed_windows", lambda *given: held.append(len(given[2]["tokens"])) or batch(*given))
    found = predict(run, video)
    assert sum(encoded) == len(set(decoded)) == found.frames_encoded > 50
    assert max(held) <= 8 + 4 and max(ahead) <= 2 * 8


def test_cached_tokens_are_not_encoded_again(world, monkeypatch):
    run, video = world.train(epochs=1, probe="attn"), world.data / "front" / "s4.mp4"
    monkeypatch.setitem(FRAMES_AT_ONCE, "cpu", 2)
    partly = predict(run, video)
    cached = np.isin(np.arange(0, 148, 4), tc.open_cache(world.cache).frames("front/s4.mp4")).sum()
    world.without_caches()
    fresh = predict(run, video)
    assert (fresh.frames_encoded, partly.frames_encoded) == (37, 37 - cached) and 0 < cached < 37
    np.testing.assert_allclose(partly.logits, fresh.logits, atol=1e-5)


def test_the_overlay_keeps_the_frame_times_and_dims_what_the_model_does_not_see(fresh_world, tmp_path):
    fresh_world.extract(fit="crop")
    run = fresh_world.train(epochs=1, tau=0.1)
    random, frames = np.random.default_rng(0), np.full((41, 56, 84, 3), 200, np.uint8)
    # The centre crop starts at column 14. Only the patch in its first row and last column changes.
    frames[:, :14, 56:70] = random.integers(0, 256, (41, 14, 14, 3))
    worlds.write_video(tmp_path / "wide.mp4", list(frames), fps=25)
    found = predict(run, tmp_path / "wide.mp4", overlay=tmp_path / "seen.mp4", stride=1)

    with av.open(str(found.overlay)) as container:
        drawn = list(container.decode(video=0))
    assert [frame.time for frame in drawn] == pytest.approx(np.arange(41) / 25)
    first, later = (drawn[number].to_ndarray(format="rgb24") for number in (0, 20))

    def brightness(image, x, y):
        return image[y * 480 // 84 : (y + 10) * 480 // 84, x * 480 // 84 : (x + 10) * 480 // 84].mean()

    assert brightness(first, 16, 44) == pytest.approx(200, abs=6)
    assert brightness(later, 16, 44) == pytest.approx(200 / 3, abs=6)
    assert brightness(later, 58, 2) == pytest.approx(128, abs=20)
    assert brightness(first, 2, 44) == pytest.approx(200 / 3, abs=6)
    assert (later[324:, 30:200] > 200).all(-1).sum() > 30  # The label's letters.


@pytest.mark.parametrize("how", [{"stride": 1}, {"stride": 4}, {"whole": True}])
def test_the_overlay_shows_a_rule_that_masks_first_frames_too(world, tmp_path, how):
    run = world.train(epochs=1, probe="attn", mask="tests.predict.rules:top_row")
    worlds.write_video(tmp_path / "grey.mp4", list(np.full((29, 56, 56, 3), 200, np.uint8)))
    with av.open(str(predict(run, tmp_path / "grey.mp4", overlay=tmp_path / "seen.mp4", **how).overlay)) as container:
        drawn = np.stack([frame.to_ndarray(format="rgb24")[::20, 240] for frame in container.decode(video=0)])
    assert drawn[:, 1:5] == pytest.approx(200, abs=6) and drawn[:, 7:23] == pytest.approx(200 / 3, abs=6)


def test_only_what_predict_wrote_and_nobody_edited_is_replaced(world, tmp_path):
    run, video = world.train(epochs=1, probe="linear"), film(tmp_path / "new.mp4", 5)
    table, picture, overlay = (tmp_path / f"s.{ending}" for ending in ("csv", "png", "mp4"))

    def command(*words):
        return world.cli("predict", run.name, video, "--out", table, "--overlay", overlay, *words)

    def correct():
        table.write_bytes(table.read_bytes().replace(b",0,5", b",0,4"))

    def as_first_release():
        Figure(figsize=(10, 2)).savefig(picture, dpi=150)

    def imported():
        where = Workspace(world.workspace)
        save_manifest(where, replace(load_manifest(where), source=table), replace=True)

    assert command().exit_code == 0
    for harmless in (picture.unlink, as_first_release, lambda: predict(run, video, out=table.with_suffix(".json"))):
        harmless()
        assert command().exit_code == 0
    for changes in [
        [correct],
        [picture.unlink, correct],
        [as_first_release, correct],
        [lambda: shutil.copy(world.csv, table)],
        [lambda: Image.new("RGB", (1500, 9)).save(picture)],
        [lambda: shutil.copy(video, overlay)],
        [imported],
    ]:
        for change in changes:
            change()
        theirs = {path: path.read_bytes() for path in tmp_path.glob("s.*")}
        assert "--overwrite" in command().stderr and theirs == {path: path.read_bytes() for path in theirs}
        assert command("--overwrite").exit_code == 0


def test_labels_stay_text_in_the_table_the_timeline_and_the_overlay(world, tmp_path):
    run, video = world.train(epochs=1, probe="linear"), film(tmp_path / "$x_$ 'a'.mp4", 3)
    cases = {"=1+1": "'=1+1", "@a": "'@a", "-1": "-1", "-1+A1": "'-1+A1", 'a,"b"\n$\\frac$': 'a,"b"\n$\\frac$'}
    for label, cell in cases.items():
        edit_run(run, classes=[label] * 3)
        found = predict(run, video, out=tmp_path / "s.csv", overlay=tmp_path / "a:b %d.mp4")
        assert found.segments[0].label == label
        assert next(csv.DictReader(found.out.open(newline="")))["label"] == cell


def test_inputs_are_never_overwritten_and_bad_requests_write_nothing(world, tmp_path):
    run, video = world.train(epochs=1, probe="linear"), film(tmp_path / "in" / "new.mp4", 5)
    (tmp_path / "link").symlink_to(video.parent)
    (tmp_path / "frames").mkdir()
    Image.new("RGB", (56, 56)).save(tmp_path / "frames" / "0.png")
    (tmp_path / "cut.mp4").write_bytes(video.read_bytes()[:-500])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for source, options, cause in [
        (video, {"overlay": video}, "is an input"),
        (video, {"overlay": tmp_path / "link" / ".." / "in" / "new.mp4"}, "is an input"),
        (video, {"out": run.folder / "run.json"}, "is an input"),
        (tmp_path / "frames", {"out": tmp_path / "frames" / "0.csv"}, "is an input"),
        (video, {"out": tmp_path / "s.txt"}, ".csv or .json"),
        (video, {"out": world.csv / "s.csv"}, "not a writable folder"),
        (tmp_path / "absent.mp4", {"out": tmp_path / "s.csv"}, "is missing"),
        (tmp_path / "cut.mp4", {"out": tmp_path / "s.csv"}, "cut.mp4"),
    ]:
        with pytest.raises(tc.UserError, match=cause):
            predict(run, source, **options)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert len(predict(run, tmp_path / "frames", video_fps=30).segments) == 1


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kind": "external", "cache_identity": None}, "no probe"),
        ({"kind": "calibrated", "cache_identity": None}, "no probe"),
        ({"status": "diverged"}, "diverged"),
    ],
)
def test_a_run_without_a_probe_is_refused(world, tmp_path, changes, cause):
    run = world.train(epochs=1, probe="linear")
    edit_run(run, **changes)
    result = world.cli("predict", run.name, world.data / "front" / "s4.mp4", "--out", tmp_path / "s.csv")
    assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize("probe", ["tempo", "flow"])
def test_a_search_does_not_reward_looking_like_the_validation_clips(world, probe):
    predictor, device = Predictor.of(world.train(epochs=1, probe=probe)), torch.device("cpu")
    card = predictor.card
    typical, dim = torch.tensor(card.typical_embedding), card.backbone.dim
    stranger, backwards = torch.cat([-typical[:dim], typical[dim:]]), torch.cat([typical[:dim], -typical[dim:]])
    found = Likeness(card, predictor.model(device), device).of_embeddings(torch.stack([stranger, backwards]))
    np.testing.assert_allclose(found, [1, -1], atol=1e-5)


@pytest.mark.parametrize("probe", ["step", "tempo"])
def test_a_tile_is_measured_by_its_whole_motion_against_that_of_whole_training_clips(world, probe, device, monkeypatch):
    monkeypatch.setitem(FRAMES_AT_ONCE, device, 3)
    run, path = world.train(epochs=1, probe=probe), world.data / "front" / "s4.mp4"
    data = Present(Workspace(run.folder.parents[1])).trained_on(run)

    def motion(tokens):
        four = torch.as_tensor(tokens).cpu()[np.linspace(0, len(tokens) - 1, 4).round().astype(int)]
        return scaled_motion(describe_motion(four[None]) / run.token_rms, motion_widths(4))[0]

    rows = np.split(data.train.clips.rows[0], data.train.clips.pools.firsts[1:])
    mean = torch.stack([motion(data.cache.tokens_in(clip)) for clip in rows]).mean(0)
    one, video = labeller.Labeller(Predictor.of(run), torch.device(device)), identify(path.name, path)
    found = one.label(path, video, tc.PredictSettings())
    slides = found.slides
    read = one.frames.read(path, video, slides.pool)
    tokens = torch.cat([dequantise(rows["tokens"], rows["scale"]) for _, rows in read])
    tiles = [tokens[slides.starts[w[0]] : slides.ends[w[-1]]] for w in slides.tiles.windows.reshape(-1, 3)]
    expected = torch.cosine_similarity(torch.stack([motion(tile) for tile in tiles]), mean[None])
    assert max(map(len, tiles)) > 4 + 3
    np.testing.assert_allclose(found.probed.likeness[-1].ravel(), expected, atol=0.02)


def test_step_searches_with_some_of_its_queries(world, device, monkeypatch):
    run, video = world.train(epochs=1, probe="step"), world.data / "front" / "s4.mp4"
    exact, slid = predict(run, video, device), predict(run, video, device, stride=2)
    monkeypatch.setattr(embedding, "_FEWEST_QUERIES", 16)
    rough = predict(run, video, device)
    assert 0 < np.abs(rough.logits - exact.logits).max() < np.ptp(exact.logits) / 2
    np.testing.assert_array_equal(predict(run, video, device, stride=2).logits, slid.logits)


@pytest.mark.parametrize("probe", ["step", "tempo"])
def test_a_run_of_an_earlier_release_searches_alike_until_its_cache_is_gone(world, probe, caplog):
    run, video = world.train(epochs=1, probe=probe), world.data / "front" / "s4.mp4"
    expected = predict(run, video).probabilities.values
    edit_run(run, typical_motion="", clip_range=None)
    np.testing.assert_array_equal(predict(run, video).probabilities.values, expected)
    world.without_caches()
    with caplog.at_level("INFO", "tmask_cache"):
        assert np.abs(predict(run, video).probabilities.values - expected).max() > 1e-4
    assert "The search is less accurate" in caplog.text
