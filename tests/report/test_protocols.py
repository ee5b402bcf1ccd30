"""The matrix of cameras, the few-shot curve, fused cameras, adapted runs, training curves and --runs."""

import csv

import numpy as np
import pytest

import tmask_cache as tc
from tests.report.made import Made, by_heading, column
from tmask_cache.report.contents import _across_cameras
from tmask_cache.report.render.document import Plot
from tmask_cache.report.sections.accuracy import accuracy_section
from tmask_cache.report.sections.adapted import adapted_section
from tmask_cache.report.sections.cameras import cameras_section
from tmask_cache.report.sections.curves import curves_section
from tmask_cache.report.sections.fused import fused_section
from tmask_cache.report.sections.shots import shots_section
from tmask_cache.report.study import read_records
from tmask_cache.runs.adaptation import name_of_adapted
from tmask_cache.runs.fusion import fused_scores
from tmask_cache.runs.record import write_curve
from tmask_cache.runs.scores import part_of

VIEWS = ["<b>$a$", "b", "c", "d"]


def knows(counts):
    """Right on the first so many of the four classes, by view."""
    return lambda clip: "abcd".index(clip["label"]) < counts[clip["view"]]


def sweep_views(made, **settings):
    """Alone, view n knows n classes of the other views. All but view n know min(n + 1, 3) classes of it."""
    for n, view in enumerate(VIEWS):
        made.run(knows(dict.fromkeys(VIEWS, n) | {view: 4}), train_view=view, keep_epoch="last", **settings)
        others = [other for other in VIEWS if other != view]
        made.run(
            knows(dict.fromkeys(VIEWS, 4) | {view: min(n + 1, 3)}), train_view=others, keep_epoch="best", **settings
        )


def test_a_sweep_over_four_cameras_is_one_chapter_with_its_matrix_and_means(tmp_path):
    made = Made(tmp_path, views=VIEWS)
    sweep_views(made)
    report = tc.build_report(made.workspace)
    page = report.page.read_text(encoding="utf-8")
    assert (page.count("<h2>"), page.count("<table>"), page.count("<b>")) == (1, 4, 0)
    with (report.page.parent / "tables/matrix.csv").open(encoding="utf-8") as file:
        rows = {
            row["Trained on"]: [round(float(row[n])) for n in (*VIEWS, "Mean, unseen") if row[n]]
            for row in csv.DictReader(file)
        }
    assert list(rows)[:8] == [*VIEWS, *(f"all but {view}" for view in VIEWS)]
    assert rows["b"] == [25, 100, 25, 25, 25] and rows["all but b"] == [100, 50, 100, 100, 50]
    assert rows["Same camera"] == [100] * 4
    assert rows["Another camera"] == [50, 42, 33, 25, 38]
    assert rows["Leave one camera out"] == [25, 50, 75, 75, 56]


def test_the_heat_map_has_the_tables_scores_and_the_means_count_each_person_once(tmp_path):
    made = Made(tmp_path, views=VIEWS)
    sweep_views(made)
    ((matrices, _),) = read_records(made.workspace).across_cameras
    means, plot, table, _ = cameras_section(matrices)
    drawn = plot.figure.axes[0].collections[0].get_array()[::2, ::2]
    np.testing.assert_allclose(drawn[:8, :4], [[cell.value for cell in row[1:5]] for row in table.rows[:8]])
    assert [(cell.value, cell.interval.people) for cell in means.rows[0][2::2]] == [(100, 3), (37.5, 3), (56.25, 3)]


def test_a_view_keeps_its_chapter_for_runs_that_the_matrix_lacks(tmp_path):
    made = Made(tmp_path, views=VIEWS)
    sweep_views(made)
    sweep_views(made, probe="attn")
    assert not read_records(made.workspace).with_chapters
    made.run(train_view="b", probe="linear")
    made.run(lambda clip: False, train_view="c", seed=1, keep_epoch="last")
    records = read_records(made.workspace)
    assert [experiment.train_views for experiment in records.with_chapters] == [["b"], ["c"]]
    assert [(m.name, m.mean("Same camera").value) for m in records.across_cameras[0][0]] == [
        ("Attention", 100),
        ("STEP", 100),
    ]


def test_the_chapter_across_cameras_fuses_a_view_that_has_its_own_chapter_too(tmp_path):
    made = Made(tmp_path, views=VIEWS)
    made.store([row | {"event": f"{row['subject']} {row['start_frame']}"} for row in made.rows])
    sweep_views(made)
    made.run(train_view="b", probe="linear")
    records = read_records(made.workspace)
    ((matrices, told),) = records.across_cameras
    sections = {section.title: section.blocks for section in _across_cameras(matrices, told, "").sections}
    assert len(sections["Fused cameras"][0].rows) == 8


def test_a_stray_run_on_one_fold_takes_no_fold_from_the_matrix(tmp_path):
    made = Made(tmp_path, views=VIEWS, splits=2)
    for split in (0, 1):
        sweep_views(made, split=split)
    made.run(train_view=VIEWS)
    records = read_records(made.workspace)
    (((matrix,), _),) = records.across_cameras
    assert matrix.mean("Same camera").interval.people == 6
    assert [experiment.train_views for experiment in records.with_chapters] == [VIEWS]


def test_the_few_shot_curve_rises_with_the_clips(tmp_path):
    made = Made(tmp_path)
    for shots, known in ((10, 3), (None, 4), (1, 1), (2, 2)):
        made.run(
            knows(dict.fromkeys(made.views, known)),
            shots=shots,
            keep_epoch="last" if shots else "best",
            record={"class_counts": [shots or 20] * 4},
        )
    plot, table = made.blocks(shots_section)
    assert [(row["Shots"], row["Cross-view: Balanced"]) for row in by_heading(table)] == [
        (1, 25),
        (2, 50),
        (10, 75),
        ("all", 100),
    ]
    assert np.array(plot.figure.axes[0].lines[0].get_data(), float).tolist() == [[1, 2, 10, 20], [25, 50, 75, 100]]
    assert column(made.table(accuracy_section, "accuracy"), "Method") == ["STEP"]


def test_all_clips_and_as_many_shots_share_one_tick(tmp_path):
    made = Made(tmp_path)
    for shots in (1, 5, None):
        made.run(shots=shots, record={"class_counts": [shots or 5] * 4})
    plot, _ = made.blocks(shots_section)
    assert [tick.get_text() for tick in plot.figure.axes[0].get_xticklabels()] == ["1", "all"]


def test_a_few_shot_curve_does_not_join_points_that_were_tested_on_other_people(tmp_path):
    made = Made(tmp_path, splits=2)
    for shots, split in ((1, 0), (2, 0), (2, 1), (4, 0), (4, 1)):
        made.run(shots=shots, split=split)
    assert column(made.table(shots_section, "shots"), "Shots") == [2, 4]


def test_fused_cameras_outvote_each_views_own_mistake_as_in_evaluate(tmp_path):
    made = Made(tmp_path)

    def section(experiment):
        return fused_section(experiment.headline, experiment.manifest)

    made.run()
    assert not made.blocks(section)
    made.store([row | {"event": f"{row['subject']} {row['start_frame']}"} for row in made.rows])
    run = made.run(lambda clip: clip["label"] not in {"front": "ab", "side": "c", "top": "ad"}[clip["view"]])
    scores = fused_scores(part_of(run.predictions(), "test"), run.classes)
    (row,) = made.table(section, "fused")
    assert list(row.values())[2:] == [12, 75, 75, "side", 75, 75, 0]
    assert (scores.balanced, scores.best_view, scores.gain) == (75, "side", 0)


def test_an_adapted_run_is_set_against_its_base_and_is_in_no_other_table(tmp_path):
    made = Made(tmp_path)
    base = made.run(knows({"front": 4, "side": 1, "top": 1}), keep_epoch="best")
    identity = base.identity.changed(kind="adapted", adapted_view=["side"], adapted_pairs="x", keep_epoch="last")
    adapted = {"kind": "adapted", "settings": identity.recorded()}
    run = made.run(knows({"front": 4, "side": 3, "top": 2}), record=adapted, validation=99)
    run = tc.load_run(run.folder.rename(run.folder.with_name(name_of_adapted(identity, base, None))))
    assert column(made.table(accuracy_section, "accuracy"), "Cross-view: Balanced") == [25]
    made.run(keep_epoch="last")
    assert [list(row.values())[1:] for row in made.table(adapted_section, "adapted")] == [
        ["Trained on: front", 100, 100, 0],
        ["Adapted to: side", 25, 75, 50],
        ["Unseen: top", 25, 50, 25],
    ]
    alone = tc.build_report(made.workspace, runs=run.name)
    assert {file.stem for file in alone.files} == {"report", "adapted", "settings", "runs"}
    found = tc.compare_runs("kind=adapted", base, made.workspace)
    assert found.cross_view.balanced.difference == 37.5 and "not the paper's protocol" in " ".join(found.notes)


def test_training_curves_are_averaged_over_seeds(tmp_path):
    made = Made(tmp_path)
    for seed in (0, 1):
        curve = [{"epoch": n, "train_loss": (1 + 2 * seed) / n, "val_balanced": 10.0 * n} for n in (1, 2)]
        write_curve(made.run(seed=seed).folder, curve)
    made.run(probe="attn")
    (plot,) = made.blocks(lambda experiment: curves_section(experiment.headline))
    assert isinstance(plot, Plot)
    assert [[line.get_ydata().tolist() for line in axes.lines] for axes in plot.figure.axes] == [[[2, 1]], [[10, 20]]]


def test_patterns_select_runs_by_probe_label_wildcard_and_setting(tmp_path):
    made = Made(tmp_path)
    runs = [
        made.run(),
        made.run(mask="tmask"),
        made.run(probe="attn", layer=8),
        made.run(probe="self-attn", train_view=["top", "side"]),
    ]
    chosen = {
        "step": [0, 1],
        "STEP": [0],
        "STEP + T-Mask": [1],
        "step + t-mask": [1],
        "Attention; dinov2-base, layer 8": [2],
        "attn": [2],
        "*attention": [2, 3],
        "tmask-*": [1],
        "step, mask=none": [0],
        "layer=12,lr=1e-3": [0, 1, 3],
        "train-view=side+top": [3],
        str(runs[1].folder): [1],
    }
    for pattern, numbers in chosen.items():
        found = {run.name for method in read_records(made.workspace, [pattern]).methods for run in method.runs}
        assert found == {runs[n].name for n in numbers}, pattern
    assert len(read_records(made.workspace, ["attn", "STEP"]).methods) == 2
    calibrated = made.calibrate(runs[2])
    for pattern, run in (("attn,balance=false", runs[2]), ("base_probe=attn,balance=false", calibrated)):
        assert [method.first.name for method in read_records(made.workspace, [pattern]).methods] == [run.name]
    for pattern, message in (("tempo", "probe=attn.* Attention"), ("", "fits ''"), ("layr=8", "setting 'layr'")):
        with pytest.raises(tc.UserError, match=message):
            read_records(made.workspace, [pattern])
