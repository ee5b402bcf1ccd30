"""`predict` on several videos, and on a stream."""

import io
import json
import os
import threading

import av
import numpy as np
import pytest
from scipy.special import softmax
from typer.testing import CliRunner

import tmask_cache as tc
from tests.predict.test_job import edit_run, film, predict
from tmask_cache.cli.main import app
from tmask_cache.extract.encoder import Encoder
from tmask_cache.predict import earlier_runs
from tmask_cache.predict.listing import named_videos
from tmask_cache.predict.model import Card


def test_the_model_loads_once_finished_videos_are_skipped_and_failures_are_listed(world, tmp_path, monkeypatch):
    run, out = world.train(epochs=1, probe="linear"), tmp_path / "out"
    videos = [film(tmp_path / "a.mp4", 9), film(tmp_path / "more" / "b.mp4", 70, "blink")]
    (tmp_path / "more" / "bad.mp4").write_bytes(b"no video")
    loads, matching = [], Encoder.matching
    monkeypatch.setattr(Encoder, "matching", lambda *given: loads.append(1) or matching(*given))

    def command(*words):
        done = world.cli("predict", run.name, videos[0], tmp_path / "more", "--out", out, "--json", *words)
        assert done.exit_code == 1
        return json.loads(done.stdout)

    first = command()
    assert [one["status"] for one in first["videos"]] == ["labelled", "labelled", "failed"] and len(loads) == 1
    assert first["failed"] == [str(tmp_path / "more" / "bad.mp4")] and "bad.mp4" in first["videos"][2]["error"]
    assert first["videos"][1]["segments"] == [vars(segment) for segment in predict(run, videos[1]).segments]

    (out / "b-segments.csv").write_text("corrected by a person")
    film(videos[0], 12)
    again = command()["videos"]
    assert [(one["status"], one["segments"][-1]["end_frame"]) for one in again[:2]] == [
        ("labelled", 12),
        ("skipped", 70),
    ]
    assert again[1]["segments"] == first["videos"][1]["segments"]
    changed = command("--min-confidence", 1)["videos"]
    assert changed[0]["segments"][0]["label"] == "unknown" and "--overwrite" in changed[1]["error"]
    assert (out / "b-segments.csv").read_text() == "corrected by a person"


def test_several_devices_share_the_videos(world, tmp_path):
    # Their tokens are cached, so that no worker has to load a backbone.
    videos = [film(world.data / f"{length}.mp4", length) for length in (5, 20, 30)]
    world.edit_manifest(lambda text: text + "".join(f"{v.name},right,front,s9,test,,,{v.stem}\n" for v in videos))
    world.extract()
    run = world.train(epochs=1, probe="linear")
    found = tc.predict_videos(run, videos, compute=tc.Cluster(devices="cpu,cpu"), out=tmp_path / "out", format="webvtt")
    for one, video in zip(found.videos, videos, strict=True):
        assert one.segments[0].confidence == pytest.approx(predict(run, video).segments[0].confidence, abs=1e-4)
        assert one.out.read_text().startswith("WEBVTT") and one.frames_encoded == 0
    assert len(list((tmp_path / "out").iterdir())) == 9


def test_an_earlier_runs_outputs_hold_where_its_motion_is_rounded_otherwise(world, tmp_path, monkeypatch):
    run, video = world.train(epochs=1, probe="tempo"), world.data / "front" / "s4.mp4"
    edit_run(run, typical_motion="")
    statuses = []
    for first in ("00", "01"):
        monkeypatch.setattr(earlier_runs, "typical_motion", lambda *_, first=first: first + run.typical_motion[2:])
        found = tc.predict_videos(run, [video], compute=tc.Compute(device="cpu"), out=tmp_path / "out")
        statuses.append(found.videos[0].status)
    assert statuses == ["labelled", "skipped"]


def test_videos_of_one_name_get_outputs_of_different_names(tmp_path):
    for name in ("a/x.mp4", "a/deep/x.mp4", "a/y.mp4", "a/y.avi", "b/x.mp4", "b/notes.txt", "c/one/1.png", "d/1.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    names = named_videos(tmp_path / name for name in ("a", "b", "a/y.mp4", "c", "d"))
    assert sorted(map(str, names.values())) == ["a/x", "b/x", "d", "deep/x", "one", "y.avi", "y.mp4"]


def transport_stream(video):
    with av.open(str(video)) as source, av.open(data := io.BytesIO(), "w", format="mpegts") as target:
        copy = target.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            packet.stream = copy
            target.mux(packet)
    return data.getvalue()


def test_a_streams_windows_are_those_of_the_file_and_come_before_its_end(world, tmp_path):
    run, video = world.train(epochs=1, probe="tempo"), film(tmp_path / "new.mp4", 90, "blink")
    expected, data = predict(run, video, stride=3), transport_stream(video)
    (reading, writing), answered, waited = os.pipe(), threading.Event(), []

    def send():
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(data[: len(data) // 2])
            pipe.flush()
            waited.append(answered.wait(60))
            pipe.write(data[len(data) // 2 :])

    threading.Thread(target=send, daemon=True).start()
    with os.fdopen(reading, "rb") as pipe:
        windows = [
            answered.set() or w for w in tc.predict_stream(run, pipe, tc.PredictSettings(stride=3), device="cpu")
        ]
    assert waited == [True] and [[w.start_frame, w.end_frame - 1] for w in windows] == expected.spans.tolist()
    chances = softmax(expected.logits / Card.of(run).temperature, axis=1)
    np.testing.assert_allclose([list(w.probabilities.values()) for w in windows], chances, atol=1e-4)


def test_standard_input_gives_a_json_line_for_each_window(world, tmp_path):
    world.extract(sampling="spread")
    run = world.train(epochs=1, probe="linear", sampling="spread")

    def command(data, *words):
        return CliRunner().invoke(app, ["predict", str(run.folder), "-", *words], input=data)

    lines = [json.loads(line) for line in command(transport_stream(film(tmp_path / "a.mp4", 60))).stdout.splitlines()]
    assert len(lines) > 3 and lines[0]["start"] == 0 and lines[-1]["end"] > 1.7
    assert [line["end"] - line["start"] for line in lines] == pytest.approx([run.clip_seconds] * len(lines), abs=0.04)
    assert "MPEG-TS" in command(b"no video").stderr and "printed" in command(b"", "--out", "a.csv").stderr
    assert "as a file" in command(transport_stream(film(tmp_path / "b.mp4", 5))).stderr
