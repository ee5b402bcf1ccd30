import re
from collections import Counter

import numpy as np
import pytest

import tmask_cache as tc
from tests.worlds import LABELS
from tmask_cache.data import clips
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.current import Present
from tmask_cache.runs.predictions import vectors
from tmask_cache.sweep.pipeline import Pipeline
from tmask_cache.sweep.summary import Summaries
from tmask_cache.train import scoring
from tmask_cache.workspace import Workspace

CPU = tc.Compute(device="cpu")
QUICK = tc.ProbeSettings(probe="linear", epochs=2)


def on_views(world, count):
    """The front videos' clips, dealt out to cameras. `cam0` never films `blink`."""
    header, *rows = world.csv.read_text().splitlines()
    dealt = [row.replace(",front,", f",cam{n % count},") for n, row in enumerate(rows) if ",front," in row]
    kept = [row for row in dealt if ",blink,cam0," not in row]
    world.edit_manifest(lambda _: "\n".join([header, *kept]))


def trained_on(swept):
    return sorted(run.settings["train_view"] for run in swept.runs)


def test_views_take_turns_alone_and_left_out_even_where_one_lacks_a_class(world, monkeypatch):
    on_views(world, 4)
    locate, located = clips.locate_clips, []
    monkeypatch.setattr(clips, "locate_clips", lambda *given: located.append(given[:2]) or locate(*given))
    swept, views = tc.run_sweep("views", world.workspace, CPU, overrides=QUICK), [f"cam{n}" for n in range(4)]
    assert trained_on(swept) == sorted([[v] for v in views] + [[o for o in views if o != v] for v in views])
    assert all(run.chosen and set(run.test.views) == set(views) for run in swept.runs)
    assert len({id(cache) for _, cache in located}) == 1
    assert sum(table["part"][0].as_py() == "test" for table, _ in located if len(table)) == 1
    lacking = tc.load_run(swept.runs[0])
    assert "blink" not in lacking.classes
    assert lacking.test.views["cam1"].unknown_labels == 1

    two = tc.run_sweep("views", world.workspace, CPU, overrides=QUICK.changed(train_view=views[:2]))
    assert (trained_on(two), {run.status for run in two.runs}) == ([["cam0"], ["cam1"]], {"reused"})


@pytest.mark.parametrize(
    ("grid", "readings"),
    [
        ('probe = ["tempo", "flow"]\nshots = [1, 2]\nseed = [0, 1]', 1),
        ('probe = ["tempo", "attn"]\ntrain_view = ["cam0", "cam1"]', 1),
        ('probe = "attn"\nmask = ["tmask", "random"]\nseed = [0, 1]', 2),
    ],
    ids=["shots", "views with other classes", "draws of each seed"],
)
def test_runs_that_train_apart_score_on_one_reading_what_they_score_alone(world, monkeypatch, grid, readings):
    on_views(world, 3)
    apply, parts = scoring.apply_models, []
    monkeypatch.setattr(
        scoring, "apply_models", lambda *given: parts.append(given[3].table["part"][0].as_py()) or apply(*given)
    )
    (path := world.root / "pipeline.toml").write_text(f"[base]\nepochs = 3\nlr = 0.01\n[grid]\n{grid}")
    views = {} if "train_view" in grid else {"train_view": "cam1"}
    swept = tc.run_sweep(path, world.workspace, CPU, overrides=tc.ProbeSettings(precision="float32", **views))
    assert parts.count("test") == readings
    for run in map(tc.load_run, swept.runs):
        together = vectors(run.predictions(), "logits")
        tc.evaluate_run(run, compute=CPU)
        np.testing.assert_allclose(vectors(tc.load_run(run.folder).predictions(), "logits"), together, atol=1e-4)
    assert parts.count("test") == readings + len(swept.runs) >= 5


def test_one_view_cannot_take_turns(world):
    with pytest.raises(tc.UserError, match="at least two need training clips, and here there is only front"):
        tc.run_sweep("views", world.workspace, CPU)


def drawn(world, run):
    table = Present(Workspace(world.workspace)).trained_on(tc.load_run(run)).train.clips.table
    return set(zip(*(table[name].to_pylist() for name in ("video", "start_frame", "label")), strict=True))


def test_shots_are_seeded_nested_and_current_side_by_side(world):
    swept = tc.run_sweep("shots", world.workspace, CPU, overrides=QUICK)
    runs = {(run.settings["seed"], run.settings["shots"]): run for run in swept.runs}
    assert set(runs) == {(seed, shots) for seed in range(3) for shots in (1, 2, 4, 6)}
    draws = {key: drawn(world, run) for key, run in runs.items()}
    for (seed, shots), some in draws.items():
        assert Counter(label for *_, label in some) == dict.fromkeys(LABELS, shots)
        assert tc.load_run(runs[seed, shots]).class_counts == [shots] * 3
        assert all(some < more for (other, count), more in draws.items() if other == seed and count > shots)
    assert len({frozenset(draws[seed, 2]) for seed in range(3)}) == 3
    assert {item.status for item in tc.list_stored(world.workspace)} == {"done"}
    assert tc.train_probe(QUICK.changed(shots=2, seed=1), world.workspace, CPU).folder == runs[1, 2].folder


def test_a_few_shot_run_learns_from_no_other_label(world):
    few = {"probe": "attn", "shots": 2, "lr": 0.01}
    before = world.train(**few)
    kept = {f"{video},{label},front,{video[6:8]},train,{start}," for video, start, label in drawn(world, before)}

    def scrambled(row):
        """Validation labels go round, and the other training clips are gone."""
        if ",val," in row:
            video, label, rest = row.split(",", 2)
            return f"{video},{LABELS[LABELS.index(label) - 1]},{rest}"
        return row if ",train," not in row or row.startswith(tuple(kept)) else ""

    world.edit_manifest(lambda text: "\n".join(map(scrambled, text.splitlines())))
    after = world.train(**few, tau=before.tau)
    assert after.name != before.name
    assert (before.best_epoch, before.settings["keep_epoch"]) == (3, "last")
    np.testing.assert_array_equal(vectors(after.predictions(), "logits"), vectors(before.predictions(), "logits"))


def test_a_class_with_too_few_clips_is_used_whole_and_named(world, caplog):
    with caplog.at_level("INFO"):
        assert world.train(probe="linear", shots=7).class_counts == [6, 6, 6]
    assert "under 7 training clips, and all are used: left (6)" in caplog.text


def test_every_fold_has_the_same_points_on_the_curve(world):
    tc.import_csv(world.csv, world.workspace, folds=3)
    overrides = tc.ProbeSettings(split="all", train_view="all")
    runs = Pipeline.read("shots").expand(load_manifest(Workspace(world.workspace)), overrides, [0])
    points = {split: [run.shots for run in runs if run.split == split] for split in range(3)}
    assert points[0] == points[1] == points[2] != []


def test_every_command_takes_all_splits(fresh_world):
    world, on_cpu, everywhere = fresh_world, ["--device", "cpu"], ["--split", "all"]
    # Long clips, of which testing needs fewer frames than training.
    rows = [
        f"front/s{n}.mp4,{label},front,s{n},{n * 2 + k},{k * 70},{k * 70 + 70}"
        for n in range(6)
        for k, label in enumerate("ab")
    ]
    world.csv.write_text("\n".join(["video,label,view,subject,event,start_frame,end_frame", *rows]))
    tc.import_csv(world.csv, world.workspace, folds=3, replace=True)
    first = world.extract()
    linear = ["train-probe", "--probe", "linear", "--epochs", 2, *on_cpu]
    assert "--split 1" in world.cli(*linear, *everywhere).stderr and not list(world.workspace.glob("runs/*"))
    rest = world.json("extract", *everywhere, *on_cpu, "--backbone", world.backbone)
    assert rest["frames_reused"] == first.frames_encoded and rest["frames_encoded"] > 0

    fitted = world.json("fit-threshold", *everywhere)["splits"]
    assert [one["split"] for one in fitted] == [0, 1, 2] and len({one["record"] for one in fitted}) == 3
    alone = world.json(*linear, "--split", 1)["run"]
    assert "in split 0, 2" in world.cli("evaluate", alone, *everywhere).stderr
    trained = world.json(*linear, *everywhere)
    assert [run["settings"]["split"] for run in trained["runs"]] == [0, 1, 2] and trained["runs"][1]["run"] == alone
    assert trained["methods"][0]["intervals"]["trained_view"]["top1"]["people"] == 6
    scored = world.json("evaluate", alone, *everywhere, *on_cpu)
    assert [one["test"] for one in scored["splits"]] == [run["test"] for run in trained["runs"]]
    assert scored["intervals"] == trained["methods"][0]["intervals"]
    quick = ["--epochs", 1, "--rare-samples", 2, "--common-samples", 2]
    calibrated = world.json("calibrate", alone, *everywhere, *quick, *on_cpu)["runs"]
    assert [(run["settings"]["probe"], run["settings"]["split"]) for run in calibrated] == [
        ("transdarc", n) for n in range(3)
    ]
    assert "one split at a time" in world.cli("info", *everywhere).stderr
    assert "a number from 0, or all" in world.cli(*linear, "--split", "first").stderr


def test_the_summary_has_one_row_for_each_method_with_the_chosen_values(world):
    file = world.root / "rates.toml"
    file.write_text('[base]\nprobe = "linear"\nepochs = 4\n[grid]\nlr = [1e-9, 1e30, 0.01]\nshots = [1, 6]')
    words = ["sweep", file, "--seeds", 3, "--device", "cpu"]
    printed = world.cli(*words)
    assert len(re.findall(r"Run \d+ of 18: linear-none-\w+ \(lr .*, seed \d, shots \d\)", printed.stderr)) == 18
    swept = world.json(*words)
    assert [method["settings"]["shots"] for method in swept["methods"]] == [1, 6]
    tried, methods = (
        [line for line in part.splitlines() if line.startswith("linear")] for part in printed.stdout.split("With those")
    )
    assert (len(tried), sum("*" in line for line in tried), sum("diverged" in line for line in tried)) == (6, 2, 2)
    for method, line in zip(swept["methods"], methods, strict=True):
        chosen = [
            run for run in swept["runs"] if run["chosen"] and run["settings"]["shots"] == method["settings"]["shots"]
        ]
        scores = [run["test"]["cross_view"]["balanced"] for run in chosen]
        assert method["runs"] == [run["run"] for run in chosen] and len(chosen) == 3
        assert method["spread"]["cross_view"] == pytest.approx(np.std(scores, ddof=1))
        assert f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f} (" in line
    assert "3 reused" in world.cli(*words, "--dry-run").stdout


def test_a_sweep_over_the_epoch_to_keep_has_a_row_for_each_rule(world):
    pipeline = {"grid": {"keep_epoch": ["best", "last"], "seed": [0, 1]}}
    methods = Summaries(tc.run_sweep(pipeline, world.workspace, CPU, overrides=QUICK).runs).methods
    assert [(row.shared_settings["keep_epoch"], len(row.runs)) for row in methods] == [("best", 2), ("last", 2)]


def test_fuse_scores_the_mean_of_the_cameras_logits(world):
    run = world.train(probe="linear")
    test = run.predictions().to_pandas().query("part == 'test'")
    means = test.groupby(["event", "label"]).logits.apply(lambda logits: run.classes[np.mean(list(logits), 0).argmax()])
    scored = world.json("evaluate", run.folder, "--fuse", "--device", "cpu")
    fused, right = scored["fused"], means == means.index.get_level_values("label")
    assert (fused["clips"], fused["joined"], fused["top5"]) == (12, 12, 100)
    assert (fused["top1"], fused["balanced"]) == pytest.approx(
        (100 * right.mean(), 100 * right.groupby("label").mean().mean())
    )
    assert fused["gain"] == pytest.approx(
        fused["balanced"] - max(view["balanced"] for view in scored["test"]["views"].values())
    )
    exported = tc.export_predictions(run, world.root / "other.parquet").file
    assert world.json("evaluate", "--predictions", exported, "--fuse")["fused"] == fused
    assert "nothing to join" in world.cli("evaluate", run.folder, "--fuse", "--view", "side").stderr


def test_fused_folds_are_pooled_over_everyone(fresh_world):
    world = fresh_world
    rows = [
        f"{view}/s{n}.mp4,{LABELS[k]},{view},p{n}{person},{n}{person}{k},{start},{start + 10}"
        for view in ("front", "side")
        for n in (4, 5)
        for person in range(2)
        for k in range(3)
        for start in [(3 * person + k) * 20]
    ]
    world.csv.write_text("\n".join(["video,label,view,subject,event,start_frame,end_frame", *rows]))
    tc.import_csv(world.csv, world.workspace, folds=4, replace=True)
    world.extract(split="all")
    linear = ["--probe", "linear", "--epochs", 2, "--train-view", "front", "--device", "cpu"]
    run = world.json("train-probe", *linear, "--split", "all")["runs"][0]["run"]
    scored = world.json("evaluate", run, "--split", "all", "--fuse", "--device", "cpu")
    folds, pooled = [one["fused"] for one in scored["splits"]], scored["intervals"]["fused"]["top1"]
    assert pooled["people"] == 4 and sum(fold["clips"] for fold in folds) == 12
    assert pooled["value"] == pytest.approx(sum(fold["top1"] * fold["clips"] for fold in folds) / 12)
