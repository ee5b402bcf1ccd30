from collections import Counter

import numpy as np
import pytest

import tmask_cache as tc
from tests.worlds import LABELS
from tmask_cache.manifest.store import load_manifest
from tmask_cache.runs.current import Present
from tmask_cache.runs.predictions import vectors
from tmask_cache.sweep.pipeline import Pipeline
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


def test_views_take_turns_alone_and_left_out_even_where_one_lacks_a_class(world):
    on_views(world, 4)
    swept, views = tc.run_sweep("views", world.workspace, CPU, overrides=QUICK), [f"cam{n}" for n in range(4)]
    assert trained_on(swept) == sorted([[v] for v in views] + [[o for o in views if o != v] for v in views])
    assert all(run.chosen and set(run.test.views) == set(views) for run in swept.runs)
    lacking = tc.load_run(swept.runs[0])
    assert "blink" not in lacking.classes
    assert lacking.test.views["cam1"].unknown_labels == 1

    two = tc.run_sweep("views", world.workspace, CPU, overrides=QUICK.changed(train_view=views[:2]))
    assert (trained_on(two), {run.status for run in two.runs}) == ([["cam0"], ["cam1"]], {"reused"})


def test_one_view_cannot_take_turns(world):
    with pytest.raises(tc.UserError, match="at least two need training clips, and here there is only front"):
        tc.run_sweep("views", world.workspace, CPU)


def drawn(world, run):
    clips = Present(Workspace(world.workspace)).trained_on(tc.load_run(run)).train.clips.table
    return set(zip(*(clips[name].to_pylist() for name in ("video", "start_frame", "label")), strict=True))


def test_shots_are_seeded_nested_and_current_side_by_side(world):
    swept = tc.run_sweep("shots", world.workspace, CPU, overrides=QUICK)
    runs = {(run.settings["seed"], run.settings["shots"]): run for run in swept.runs}
    assert set(runs) == {(seed, shots) for seed in range(3) for shots in (1, 2, 4, 6)}
    clips = {key: drawn(world, run) for key, run in runs.items()}
    for (seed, shots), some in clips.items():
        assert Counter(label for *_, label in some) == dict.fromkeys(LABELS, shots)
        assert tc.load_run(runs[seed, shots]).class_counts == [shots] * 3
        assert all(some < more for (other, count), more in clips.items() if other == seed and count > shots)
    assert len({frozenset(clips[seed, 2]) for seed in range(3)}) == 3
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
