"""`compare`, on runs whose mistakes are known."""

import json
import re
import shlex
import zlib

import numpy as np
import pytest
from scipy import stats
from typer.testing import CliRunner

import tmask_cache as tc
from tests.report.made import Made
from tmask_cache.cli.main import app
from tmask_cache.report.sections.differences import differences_section


def by_luck(seed):
    """Each person has a skill of their own."""

    def right(clip):
        skill, draw = (zlib.crc32(repr([seed, key]).encode() * 3) for key in (clip["subject"], clip))
        return np.random.default_rng(draw).random() < np.random.default_rng(skill).random()

    return right


def test_two_methods_pool_their_folds_and_seeds_into_the_paired_t_interval_over_people(tmp_path):
    made, people = Made(tmp_path, splits=2), {}
    for mask, sign in (("tmask", 1), ("none", -1)):
        for split, seed in np.ndindex(2, 2):
            made.run(right := by_luck((mask, 0)), mask=mask, split=split, seed=seed)
        for run in (run for run in map(tc.load_run, made.workspace.runs.glob(f"{mask}-*"))):
            for clip in run.predictions().select(range(8)).to_pylist():
                if clip["part"] == "test" and clip["view"] != "front":
                    people[clip["subject"]] = people.get(clip["subject"], 0) + sign * 100 * right(clip) / 16
    result = CliRunner().invoke(app, ["compare", "STEP + T-Mask", "step,mask=none", "--json", "--workspace", tmp_path])
    found, gains = json.loads(result.stdout), list(people.values())
    expected = [np.mean(gains), *stats.ttest_1samp(gains, 0).confidence_interval()]
    for metric in ("balanced", "top1"):
        assert [found["cross_view"][metric][key] for key in ("difference", "low", "high")] == pytest.approx(expected)
    assert found["cross_view"]["by_person"] == pytest.approx(people) and len(found["a"]["runs"]) == 4
    assert "only 6 test people" in found["notes"][0]
    for row, scope in zip(made.table(differences_section, "differences"), ("trained_view", "cross_view"), strict=True):
        assert row["Balanced: Low"] == pytest.approx(found[scope]["balanced"]["low"], abs=1e-5)


def test_only_the_seeds_that_both_have_count_as_in_the_report(tmp_path):
    made = Made(tmp_path, splits=2)
    for mask, split, seed in [("none", 0, 0), ("tmask", 0, 0), ("tmask", 0, 1), ("none", 1, 0), ("tmask", 1, 1)]:
        made.run(by_luck((mask, seed)), mask=mask, split=split, seed=seed)
    found, (_, row) = (
        tc.compare_runs("mask=tmask", "mask=none", tmp_path),
        made.table(differences_section, "differences"),
    )
    assert found.cross_view.balanced.difference == pytest.approx(row["Balanced: Difference"], abs=1e-5)
    assert len(found.a.runs) == len(found.b.runs) == 2 and "leaves out 1 of the runs" in found.notes[0]


def test_two_runs_differ_by_their_scores_either_way_round_and_a_run_not_from_itself(tmp_path):
    made = Made(tmp_path)
    one, other = made.run(by_luck(0)), made.run(by_luck(1), seed=1)
    forth, back = (tc.compare_runs(*pair).cross_view.balanced for pair in ((one, other), (other, one.name)))
    assert (forth.a, forth.b) == pytest.approx((one.test.cross_view.balanced, other.test.cross_view.balanced))
    assert (forth.difference, forth.low, forth.high) == pytest.approx((forth.a - forth.b, -back.high, -back.low))
    same = tc.compare_runs(one, one).trained_view.top1
    assert (same.difference, same.low, same.high) == (0, 0, 0)
    shown = CliRunner().invoke(app, ["compare", str(one.folder), str(other.folder)]).stdout
    assert forth.shown() in shown and "only 3 test people" in shown


def test_only_shared_clips_count_and_a_view_that_one_side_trained_on_is_in_no_mean(tmp_path):
    made = Made(tmp_path)
    one = made.run(lambda clip: clip["subject"] != "s0-0")
    other = made.run(lambda clip: False, train_view="side", keep=lambda clip: clip["subject"] != "s0-0")
    found = tc.compare_runs(one, other)
    assert found.trained_view is None and list(found.views) == made.views
    assert (found.cross_view.views, found.cross_view.clips, found.cross_view.top1.difference) == (["top"], 8, 100)
    assert "Of the 36 test clips" in found.notes[0] and "trained on front, side" in found.notes[1]


def test_an_ambiguous_name_lists_patterns_that_each_name_one_method(tmp_path):
    made = Made(tmp_path, views=["front", "a, [b]*"])
    others = {}, {"mask": "tmask"}, {"layer": 8}, {"train_view": made.views[1]}, {"encoding": {"weights": "other"}}
    others += {"probe_option": {"k": [1, 2]}}, {"keep_epoch": "last"}, {"shots": 2}
    runs = [made.run(**other) for other in others]
    with pytest.raises(tc.UserError, match="fits 8 methods") as refusal:
        tc.compare_runs("step", runs[0], made.workspace)
    patterns = re.findall(r"\n  (.*?)    ", str(refusal.value))
    named = [tc.compare_runs(*shlex.split(pattern), runs[0], made.workspace).a.runs for pattern in patterns]
    assert sorted(named) == sorted([run.name] for run in runs)
    assert tc.compare_runs("step", "STEP", made.workspace, runs="layer=8").a.runs == [runs[2].name]


def test_what_cannot_be_paired_is_refused(tmp_path):
    made = Made(tmp_path, splits=2)
    made.store(made.rows + [row | {"task": "coarse"} for row in made.rows])
    run = made.run(views=["front"])
    refused = {
        "tested on other clips": made.run(split=1),
        "no test clip in common": made.run(seed=1, views=["top"]),
        "It diverged": made.run(seed=2, record={"status": "diverged", "test": None}),
        "outdated": made.run(seed=3, record={"manifest": {"front": "old"}}),
        "fits 'tempo'": "tempo",
    }
    made.task = "coarse"
    for message, other in (refused | {"Different labels": made.run()}).items():
        with pytest.raises(tc.UserError, match=message):
            tc.compare_runs(run, other)


def test_centring_one_side_gives_what_evaluate_centre_gains(tmp_path):
    run = Made(tmp_path).run(by_luck(0))
    gain = tc.centred_results(run).cross_view.balanced - run.test.cross_view.balanced
    assert tc.compare_runs(run, run, centre=True).cross_view.balanced.difference == pytest.approx(gain)
