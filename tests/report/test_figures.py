"""Each table's figures, on runs whose mistakes are known."""

import csv
import itertools
import math
import re

import numpy as np
import pytest

from tests.report.made import Made, column
from tmask_cache.manifest.poses import Pose
from tmask_cache.report.contents import SECTIONS
from tmask_cache.report.render.document import Chapter, Plot, Section
from tmask_cache.report.render.page import write_report
from tmask_cache.report.render.tables import as_csv, as_latex
from tmask_cache.report.sections.ablations import ablations_section
from tmask_cache.report.sections.accuracy import accuracy_section
from tmask_cache.report.sections.classes import classes_section, confusion
from tmask_cache.report.sections.differences import differences_section
from tmask_cache.report.sections.layers import layers_section
from tmask_cache.report.sections.masks import dimmed, masks_section
from tmask_cache.report.sections.published import published_section
from tmask_cache.report.sections.views import views_section
from tmask_cache.report.strips import Strip
from tmask_cache.report.study import read_records
from tmask_cache.runs.chance import leads_over_guessing


def knows(labels):
    """Right on the training view, and elsewhere on these classes."""
    return lambda clip: clip["view"] == "front" or clip["label"] in labels


def test_splits_weigh_the_same_however_many_seeds_they_have(tmp_path):
    made = Made(tmp_path, splits=2)
    for split, seed, labels in ((0, 0, "a"), (0, 1, "abc"), (1, 0, "abcd")):
        made.run(knows(labels), split=split, seed=seed)
    cell = made.blocks(accuracy_section)[0].rows[0][4]
    assert (cell.value, cell.spread) == pytest.approx((75, np.std([25, 75, 100], ddof=1)))
    (row,) = made.table(accuracy_section, "spread")
    assert row["Cross-view: Over seeds"] == row["Cross-view: Over splits"] == pytest.approx(50 / math.sqrt(2))


def test_drop_its_change_and_the_distance_of_each_view(tmp_path):
    quarter_turn = (math.sqrt(0.5), 0, 0, math.sqrt(0.5))
    made = Made(tmp_path, poses={"front": Pose((1, 0, 0), (1, 0, 0, 0)), "side": Pose((1, 3, 4), quarter_turn)})
    made.run(knows("a"))
    made.run(lambda clip: clip["label"] in ("abc" if clip["view"] == "front" else "ab"), mask="tmask")
    front, side, top = made.table(views_section, "drop-top1")
    assert [front["SE(3)"], side["SE(3)"], top["SE(3)"]] == [0, pytest.approx(math.hypot(5, math.pi / 2)), None]
    assert [side["Baseline: Drop"], side["T-Mask: Drop"], side["Change in drop"]] == [-75, -25, 50]
    assert "no camera pose for top" in made.text(views_section)


def test_common_classes_are_those_with_most_training_clips(tmp_path):
    made = Made(tmp_path)
    made.run(knows("acd"))
    (row,) = made.table(classes_section, "common-rare")
    assert (row["Cross-view: Common"], row["Cross-view: Rare"]) == (100, 50)
    recalls = made.table(classes_section, "recall-cross-view")
    assert [list(row.values()) for row in recalls] == [["d", 4, 100], ["c", 3, 100], ["b", 2, 0], ["a", 1, 100]]


def test_confusion_has_true_classes_in_rows_and_averages_the_views_that_have_the_class(tmp_path):
    made = Made(tmp_path)
    made.run(
        lambda clip: clip["view"] == "top", keep=lambda c: c["label"] != "d" and (c["label"], c["view"]) != ("b", "top")
    )
    (experiment,) = read_records(made.workspace).experiments
    matrix = confusion(experiment, experiment.methods[0], experiment.cross, list("abcd"))
    np.testing.assert_allclose(matrix, [[50, 50, 0, 0], [0, 0, 100, 0], [0, 0, 50, 50], [np.nan] * 4])


def test_splits_pool_their_subjects_into_a_verdict(tmp_path):
    made = Made(tmp_path, splits=3)
    for split in range(3):
        made.run(knows("b"), split=split)
    for split in range(2):
        made.run(knows("ab"), split=split, mask="tmask")
    assert column(made.table(differences_section, "differences"), "Balanced: Verdict") == [
        "within noise",
        "T-Mask better",
    ]
    assert "only 6 test people" in made.blocks(differences_section)[0].caption
    assert list(made.table(differences_section, "differences-by-subject")[1].values())[3:] == [25] * 6

    made.run(knows("ab"), split=2, mask="tmask")
    trained, cross = made.table(differences_section, "differences")
    assert trained["Balanced: Verdict"] == "within noise"
    margin = 1.959964 * 100 * math.sqrt(0.25 * 0.75 / 72)  # All people agree, so the 72 clips set the width.
    assert list(cross.values())[3:8] == pytest.approx([9, 25, 25 - margin, 25 + margin, "T-Mask better"])
    short = made.table(differences_section, "short-clips")[1]
    assert list(short.values())[3:] == [54, 20, 0, 18, 40, 100]


def test_clips_without_subjects_get_an_interval_over_clips_and_no_verdict(tmp_path):
    made = Made(tmp_path, subjects=9)
    made.store([row | {"subject": None} for row in made.rows])
    made.run(knows("a"))
    made.run(mask="tmask")
    people, difference, low, high, verdict = list(made.table(differences_section, "differences")[1].values())[3:8]
    assert (people, difference, verdict) == (None, 75, "no verdict") and 60 < low < 75 < high < 90
    assert "name no subject" in made.blocks(differences_section)[0].caption


def test_the_random_mask_stands_beside_t_mask_at_its_own_threshold(tmp_path):
    made = Made(tmp_path)
    made.run(knows("a"))
    made.run(knows("abc"), mask="tmask", delta=0.1, validation=60)
    made.run(knows("abcd"), mask="tmask", delta=0.2, validation=90)
    made.run(knows("ab"), mask="random", delta=0.1, validation=10)
    made.run(knows(""), mask="random", delta=0.3, validation=99)
    rows = made.table(ablations_section, "masking")
    assert [(row["Mask"], row["tau"], row["Cross-view: Top-1"]) for row in rows] == [
        ("no mask", None, 25),
        ("random mask", 0.2, 50),
        ("T-Mask", 0.2, 75),
    ]
    assert column(made.table(accuracy_section, "accuracy"), "Method") == ["STEP", "STEP + T-Mask"]
    assert column(made.table(ablations_section, "thresholds"), "Chosen for split") == [None, None, "0"]


def test_a_threshold_that_masks_nothing_is_pointed_out(tmp_path):
    made = Made(tmp_path)
    made.run(mask="tmask", tau=0.001, validation=90)
    made.run(mask="tmask", tau=0.3)
    assert "without a mask: tau 0.001. " in made.text(ablations_section)
    assert "masks next to nothing" in made.text(accuracy_section)


def test_a_view_that_lacks_a_class_in_all_splits_is_pointed_out_in_the_latex(tmp_path):
    made = Made(tmp_path, splits=2)
    for split, lacking in enumerate(("ab", "ac")):
        made.run(split=split, keep=lambda clip, lacking=lacking: clip["view"] != "top" or clip["label"] not in lacking)
    for section in (accuracy_section, views_section):
        assert "lack test clips of some classes: top (a)." in as_latex(made.blocks(section)[0], "")


def test_a_score_that_is_not_above_guessing_is_marked_in_every_form(tmp_path):
    made = Made(tmp_path)
    leads = leads_over_guessing(made.run(knows("a")))
    assert leads["trained_view"] > 0 >= leads["cross_view"]
    table = made.blocks(accuracy_section)[0]
    assert r"& ${}^\dagger25$ {" in as_latex(table, "")
    assert "Not above guessing" in as_latex(table, "") and "Cross-view: Balanced (not above guessing)" in as_csv(table)
    made.run(knows("abcd"))
    assert "guessing" not in as_latex(made.blocks(accuracy_section)[0], "")


def test_the_main_table_has_no_column_that_says_nothing_and_its_caption_has_the_setup(tmp_path):
    made = Made(tmp_path / "four")
    for probe in ("attn", "step"):
        made.run(probe=probe, epochs=7)
    table = made.blocks(accuracy_section)[0]
    assert [name for _, name in table.headings] == ["Setup", "Method", *["Balanced", "Top-1"] * 2]
    for words in ("16 frames of 224 px", "7 epochs", "Parameters: 1,234.", "only 3 test people"):
        assert words in table.caption
    ten = Made(tmp_path / "ten", classes="abcdefghij")
    ten.run()
    assert "Cross-view: Top-5" in ten.table(accuracy_section, "accuracy")[0]


def test_the_caption_says_once_what_setups_share_and_repeats_none_of_their_names(tmp_path):
    made = Made(tmp_path)
    for epochs in (3, 7):
        made.run(epochs=epochs)
    made.run(epochs=3, backbone="clip-vit-b16", encoding={"image_size": 112})
    caption = made.blocks(accuracy_section)[0].caption
    assert "16 frames, window sampling at 7.5 fps, split 0. dinov2-base: 224 px. clip-vit-b16: 112 px." in caption
    assert "epochs" not in caption


@pytest.mark.parametrize(("subjects", "best"), [(3, "75"), (60, "75.0")])
def test_the_best_score_is_bold_with_as_many_decimals_as_its_interval_bears(tmp_path, subjects, best):
    made = Made(tmp_path, subjects=subjects)
    made.run(knows("abc"), probe="attn")
    made.run(knows("a"))
    table = made.blocks(accuracy_section)[0]
    assert re.findall(r"mathbf\{(.*?)\}", as_latex(table, "")) == [best] * 2
    page, *_ = write_report(tmp_path / "report", "", [], [Chapter("", "", [Section("", [table])])])
    assert re.findall(r'"n"><strong>(.*?)</strong>', page.read_text(encoding="utf-8")) == [best] * 2
    row = next(csv.DictReader(as_csv(table).splitlines()))
    assert float(row["Cross-view: Balanced (low)"]) < 75 < float(row["Cross-view: Balanced (high)"])


def test_folds_are_pooled_even_where_their_validation_clips_gave_them_other_rules_for_the_epoch(tmp_path):
    made = Made(tmp_path, splits=2)
    made.run(knows("abcd"), keep_epoch="best")
    made.run(knows(""), split=1, keep_epoch="last", keep=lambda clip: clip["subject"] in ("v", "s1-0"))
    (row,) = made.blocks(accuracy_section)[0].rows
    assert (row[4].value, row[4].interval.people) == (75, 4)
    assert column(made.table(accuracy_section, "spread"), "Cross-view: Mean of splits") == [50]
    assert column(made.table(classes_section, "recall-cross-view"), "dinov2-base: STEP") == [75] * 4


def test_confusion_is_drawn_for_the_method_that_validates_best_whatever_the_test_says(tmp_path):
    made = Made(tmp_path)
    made.run(mask="tmask", validation=60)
    made.run(knows("a"), probe="tempo", validation=70)
    plots = [block for block in made.blocks(classes_section) if isinstance(block, Plot)]
    assert [plot.figure.axes[0].get_title() for plot in plots] == ["Tempo"] * 2


def test_views_keep_the_manifests_order_whichever_was_trained_on(tmp_path):
    made = Made(tmp_path)
    made.run(train_view="top", mask="tmask")
    assert list(made.table(views_section, "views")[0])[2:] == made.manifest.views
    assert column(made.table(views_section, "views-in-full"), "View") == made.manifest.views
    titles = [axes.get_title().split()[0] for axes in made.blocks(masks_section)[0].figure.axes[:3]]
    assert titles == made.manifest.views


def test_the_layer_is_chosen_on_validation_clips_whatever_the_test_says(tmp_path):
    made = Made(tmp_path)
    made.run(validation=70, encoding={"blocks": None})
    assert not made.blocks(layers_section)
    made.run(knows("ab"), layer=8, validation=60)
    made.run(knows("a"), layer=8, lr=0.1, validation=90)
    made.run(knows("abc"), layer=4, validation=80)
    made.run(layer=4, probe="attn")
    rows = made.table(layers_section, "layers")
    headings = "Method", "Layer", "Validation: Balanced", "Test, cross-view: Balanced", "Chosen"
    assert [column(rows, heading) for heading in headings] == [
        ["STEP; dinov2-base"] * 3,
        [4, 8, 12],
        [80, 90, 70],
        [75, 25, 100],
        [None, "in split 0", None],
    ]
    (axes,) = made.blocks(layers_section)[0].figure.axes
    drawn = [np.array(line.get_data(), float).round().tolist() for line in axes.lines]
    assert drawn == [[[4, 8, 12], y] for y in ([80, 90, 70], [100] * 3, [75, 25, 100])]
    assert [band.get_center()[0] for band in axes.patches] == pytest.approx([8])


def test_every_rule_is_paired_with_no_mask_and_told_apart_by_its_options(tmp_path):
    made = Made(tmp_path, subjects=8)
    made.run(knows("ab"))
    made.run(knows("a"), mask="topk", mask_option={"k": 2})
    made.run(knows("abc"), mask="topk", mask_option={"k": 4})
    made.run(mask="mine:rule")
    rows = made.table(differences_section, "differences")[1::2]
    assert [(row["Method"], row["Top-1: Difference"], row["Top-1: Verdict"]) for row in rows] == [
        ("STEP + mine:rule", 50, "Mask better"),
        ("STEP + topk(k=2)", -25, "Mask worse"),
        ("STEP + topk(k=4)", 25, "Mask better"),
    ]
    assert column(made.table(accuracy_section, "accuracy"), "Masked %") == [None, 31.25, 31.25, 31.25]
    assert len({block.name for block in made.blocks(masks_section) if isinstance(block, Plot)}) == 3


def test_one_view_one_seed_and_one_probe_give_what_they_can(tmp_path):
    made = Made(tmp_path, views=["front"], subjects=1)
    made.run(probe="linear")
    said = " ".join(made.text(section) for section in SECTIONS.values())
    for missing in ("no cross-view figures", "one seed", "both with and without a mask", "no silhouette score"):
        assert missing in said
    assert not any(isinstance(block, Plot) for block in made.blocks(views_section))


@pytest.mark.parametrize(
    ("classes", "kind", "quoted"), [(34, "driveact", True), (6, "driveact", False), (34, "csv", False)]
)
def test_the_paper_is_quoted_only_on_its_own_task(tmp_path, classes, kind, quoted):
    names = [f"c{number}" for number in range(classes)]
    made = Made(tmp_path, names, ["nir_front_top", "nir_back"], subjects=1, kind=kind, default_task="midlevel")
    plain = made.run()
    assert bool(made.blocks(published_section)) == quoted
    if quoted:
        for method, backbone in (("aim", "clip-vit-b16"), ("aim", "dinov2-base"), ("tsm", "resnet50")):
            settings = plain.settings | {
                "probe": method,
                "method": method,
                "backbone": backbone,
                "weights": "published",
            }
            counts = {"parameters": 9_000_000, "frozen_parameters": 7_000_000}
            made.run(probe=method, backbone=backbone, record={"kind": "finetuned", "settings": settings, **counts})
        rows = made.table(published_section, "published")
        pairs = [
            (above["Source"].split()[1], above["Method"], row["Method"], row["Parameters, M"])
            for above, row in itertools.pairwise(rows)
            if above["Source"].startswith("Quoted") and row["Source"].startswith("Measured")
        ]
        assert pairs[0][:3] == ("probes", "STEP", "STEP") and rows[-1]["Source"].startswith("Measured")
        assert pairs[1:3] == [("adapters", "AIM", "AIM", 2), ("full", "TSM*", "TSM", 2)]
        assert {row["Method"]: row["Cross-view: Top-1"] for row in rows}["M2-CLIP"] == 24.52


def test_a_strip_dims_exactly_the_masked_patches():
    keep = np.array([[True, False, True, True]])
    changed = dimmed(Strip("", "", "", [0], np.full((1, 4, 4, 3), 200, np.uint8), keep))[0, ..., 0] < 200
    assert np.argwhere(changed).tolist() == [[0, 2], [0, 3], [1, 2], [1, 3]]
