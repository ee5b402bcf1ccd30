"""What is not like for like is never averaged, subtracted or chosen between."""

import pytest

from tests.report.made import Made, column
from tmask_cache import UserError
from tmask_cache.report.sections.ablations import ablations_section
from tmask_cache.report.sections.accuracy import accuracy_section
from tmask_cache.report.sections.differences import differences_section
from tmask_cache.report.study import read_records
from tmask_cache.runs.choice import choose_on_validation


def wrong(clip):
    return False


@pytest.fixture
def made(tmp_path):
    return Made(tmp_path, splits=2)


def headline(made, heading="Cross-view: Balanced"):
    return column(made.table(accuracy_section, "accuracy"), heading)


def unused(made):
    return read_records(made.workspace).unused


@pytest.mark.parametrize(
    "other",
    [
        {"epochs": 5},
        {"frames": 8},
        {"fps": 5},
        {"sampling": "spread"},
        {"encoding": {"weights": "other"}},
        {"layer": 6},
        {"probe_option": {"width": 8}},
        {"train_queries": 64},
        {"balance": True},
        {"augment": 2},
        {"min_frames": 32},
        {"batch_size": 4},
        {"precision": "float32"},
    ],
    ids=lambda other: next(iter(other)),
)
def test_other_settings_make_another_row_with_a_name_of_its_own_and_no_pair(made, other):
    made.run()
    made.run(wrong, seed=1, **other)
    rows = made.table(accuracy_section, "accuracy")
    assert sorted(column(rows, "Cross-view: Balanced")) == [0, 100]
    assert len({(row["Setup"], row["Method"]) for row in rows}) == 2
    made.run(mask="tmask", **other)
    assert column(made.table(differences_section, "differences"), "Top-1: Difference") == [100, 100]


def test_each_training_view_and_task_is_a_chapter(made):
    made.store(made.rows + [row | {"task": "coarse"} for row in made.rows])
    made.run()
    made.run(train_view="side")
    made.task = "coarse"
    made.run()
    chapters = [(e.task, e.train_views, len(e.methods)) for e in read_records(made.workspace).experiments]
    assert chapters == [("default", ["front"], 1), ("default", ["side"], 1), ("coarse", ["front"], 1)]


def test_methods_on_other_splits_are_under_another_heading(made):
    for probe, split in (("step", 0), ("step", 1), ("attn", 1)):
        made.run(probe=probe, split=split)
    assert headline(made, "Setup") == ["dinov2-base, splits 0, 1", "dinov2-base, splits 1"]


def test_a_method_that_lacks_a_view_gets_no_cross_view_mean(made):
    made.run(probe="attn", views=["front", "side"])
    made.run(probe="step")
    assert headline(made) == [None, 100]
    assert "not scored on all of side, top" in made.text(accuracy_section)


def test_a_view_that_few_methods_have_is_in_nobodys_mean(made):
    for probe in ("linear", "attn"):
        made.run(probe=probe, views=["front", "side"])
    made.run(lambda clip: clip["view"] != "top")
    assert headline(made) == [100, 100, 100]


def test_runs_on_different_clips_are_not_subtracted(made):
    made.run()
    made.run(mask="tmask", keep=lambda clip: (clip["view"], clip["label"]) != ("top", "a"))
    assert "nothing to subtract" in made.text(differences_section)
    assert "same clips of top" in made.text(accuracy_section)


def test_a_pair_uses_the_seeds_that_both_sides_have(made):
    made.run()
    made.run(wrong, seed=1)
    made.run(mask="tmask")
    assert column(made.table(differences_section, "differences"), "Top-1: Difference") == [0, 0]


def test_changed_annotations_outdate_a_run(made):
    old = made.run(probe="attn")
    made.store([row | {"label": "a"} if row["view"] == "top" else row for row in made.rows])
    with pytest.raises(UserError, match="annotations of top have changed"):
        read_records(made.workspace)
    made.run()
    assert headline(made, "Method") == ["STEP"]
    assert list(unused(made)) == [old.name]


def test_a_newer_run_with_the_same_settings_supersedes_a_better_one(made):
    old = made.run(mask="tmask", validation=99)
    new = made.run(wrong, mask="tmask", record={"tau": 0.25})
    assert headline(made) == [0]
    assert new.name in unused(made)[old.name]


def test_of_one_training_scored_on_several_sets_of_views_the_widest_is_shown(made):
    made.run()
    narrow = made.run(wrong, test_view=["front", "side"], views=["front", "side"])
    assert (headline(made, "Method"), headline(made)) == (["STEP"], [100])
    assert list(unused(made)) == [narrow.name]


def test_a_seed_trained_on_videos_that_were_since_replaced_is_not_averaged_in(made):
    old = made.run(record={"training_data": "before"})
    made.run(wrong, seed=1, record={"training_data": "after"})
    assert headline(made) == [0]
    assert "other training videos" in unused(made)[old.name]


def test_diverged_and_unscored_runs_are_named_and_never_scored(made):
    made.run(wrong)
    lucky = made.run(lr=1, validation=99)
    diverged = made.run(lr=1, seed=1, record={"status": "diverged", "test": None})
    unscored = made.run(probe="attn", record={"test": None})
    assert headline(made) == [0]
    reasons = unused(made)
    assert "Diverged" in reasons[diverged.name] and "Not scored" in reasons[unscored.name]
    assert lucky.name in reasons


def test_values_that_diverged_on_one_seed_are_not_in_the_threshold_table_either(made):
    for delta in (0.1, 0.2):
        made.run(wrong, mask="tmask", delta=delta)
    made.run(mask="tmask", delta=0.2, lr=1, validation=99)
    made.run(mask="tmask", delta=0.2, lr=1, seed=1, record={"status": "diverged", "test": None})
    assert column(made.table(ablations_section, "thresholds"), "Cross-view: Top-1") == [0, 0]


def test_each_split_chooses_on_its_own_validation_clips_whatever_the_test_says(made):
    chosen = [made.run(wrong, split=0, lr=0.1, validation=80), made.run(wrong, split=1, lr=0.2, validation=61)]
    others = [made.run(split=0, lr=0.2, validation=20), made.run(split=1, lr=0.1, validation=60)]
    assert choose_on_validation(chosen + others) == chosen
    assert headline(made) == [0]


def test_candidates_are_compared_on_shared_seeds_and_else_on_their_own(made):
    lucky = [made.run(lr=0.1, seed=0, validation=50), made.run(lr=0.1, seed=1, validation=99)]
    steady = made.run(lr=0.2, seed=0, validation=60)
    assert choose_on_validation([*lucky, steady]) == [steady]
    assert choose_on_validation([lucky[1], steady]) == [lucky[1]]


def test_without_validation_clips_only_the_default_threshold_is_taken(made):
    runs = [made.run(mask="tmask", delta=delta, validation=None) for delta in (0, 0.1, 0.2)]
    assert choose_on_validation(runs) == [runs[1]]
    assert choose_on_validation(runs[::2]) == []


def test_own_probes_are_methods_like_any_other(made):
    for probe in ("mine:Probe", "tempo", "linear"):
        made.run(probe=probe)
    assert headline(made, "Method") == ["Linear", "Tempo", "mine:Probe"]


@pytest.mark.parametrize(
    ("other", "names"),
    [
        ({"layer": 6}, ["layer 6", "layer 12"]),
        ({"encoding": {"fit": "pad"}}, ["fit crop", "fit pad"]),
        ({"encoding": {"image_size": 112}}, ["112 px", "224 px"]),
    ],
)
def test_setups_are_named_by_what_their_caches_differ_in(made, other, names):
    made.run()
    made.run(**other)
    assert headline(made, "Setup") == [f"dinov2-base, {name}" for name in names]


@pytest.mark.parametrize("differing", [{"tau": 0.5}, {"code": ", mask version 2"}, {"test_data": "other"}])
def test_seeds_that_differ_in_tau_code_or_test_videos_are_not_averaged(made, differing):
    old = made.run(mask="tmask")
    new = made.run(wrong, mask="tmask", seed=1, record=differing)
    assert headline(made) == [0] and "Runs: 1." in made.blocks(accuracy_section)[0].caption
    assert new.name in unused(made)[old.name]


def test_of_seeds_scored_on_different_clips_the_one_with_most_is_shown(made):
    made.run()
    fewer = made.run(wrong, seed=1, keep=lambda clip: clip["subject"] != "s0-0")
    assert (headline(made), list(unused(made))) == ([100], [fewer.name])


def test_old_code_is_neither_averaged_over_splits_nor_a_candidate_nor_a_baseline(made):
    mine = {"probe": "mine:Probe"}
    old = [made.run(**mine, **other, validation=99, record={"code": "old"}) for other in ({"split": 1}, {"lr": 1})]
    made.run(**mine, mask="topk", record={"code": "old"})
    made.run(wrong, **mine, record={"code": "new"})
    assert sorted(headline(made)) == [0, 100] and set(unused(made)) == {run.name for run in old}
    assert "nothing to subtract" in made.text(differences_section)


def test_runs_on_replaced_videos_are_not_subtracted_though_no_cache_can_tell(made):
    made.run(record={"test_data": "before"})
    made.run(mask="tmask", record={"test_data": "after"})
    assert "nothing to subtract" in made.text(differences_section)
