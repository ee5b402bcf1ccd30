import random
from collections import Counter, defaultdict

import pytest

from tests.manifest.datasets import imported, rows, said
from tmask_cache.errors import UserError


def table(header, clips):
    return "\n".join([header, *(",".join(map(str, clip)) for clip in clips)])


def parts_of(clips, column):
    found = defaultdict(set)
    for value, part in rows(clips, column, "part"):
        found[value].add(part)
    return found


PEOPLE = [(f"{person}_{label}.mp4", label, f"p{person}") for person in range(10) for label in "abc"]


def test_people_are_split_by_seed_whatever_the_row_order(tmp_path):
    def split(clips, seed):
        manifest = imported(tmp_path, table("video,label,subject", clips), seed=seed)
        assert f"split by subject with seed {seed}: 21 train, 3 val, 6 test" in said(manifest)
        return parts_of(manifest.table, "subject")

    assert all(len(parts) == 1 for parts in split(PEOPLE, 0).values())
    assert split(PEOPLE, 0) == split(PEOPLE[::-1], 0) != split(PEOPLE, 1)


def test_videos_are_stratified_by_class(tmp_path):
    sizes = {"common": 60, "rare": 5, "pair": 2, "lone": 1}
    clips = [(f"{label}{n}.mp4", label) for label, size in sizes.items() for n in range(size)]
    counts = Counter(rows(imported(tmp_path, table("video,label", clips)).table, "label", "part"))
    found = [[counts[label, part] for part in ("train", "val", "test")] for label in sizes]
    assert found == [[40, 8, 12], [3, 1, 1], [1, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("folds", [None, 3])
def test_drawn_parts_keep_groups_whole_and_every_class_in_training(tmp_path, seed, folds):
    rng = random.Random(seed)
    unit = rng.choice(["subject", "event", "video"])
    # Each class occurs in just two groups, which is the hardest case that can be met.
    pairs = [(group, label) for label in range(8) for group in rng.sample(range(12), 2)]
    clips = [
        (f"{group}.mp4", label, group if unit == "subject" else "", group if unit == "event" else "", n, n + 1)
        for n, (group, label) in enumerate(pairs)
    ]
    text = table("video,label,subject,event,start_frame,end_frame", clips)
    manifest = imported(tmp_path, text, seed=seed, folds=folds)
    assert f"by {unit} with seed {seed}" in said(manifest)
    for split in range(folds or 1):
        chosen = manifest.select("default", split)
        assert len(chosen) == len(clips)
        assert "test" in chosen["part"].to_pylist()
        assert all(len(parts) == 1 for parts in parts_of(chosen, unit).values())
        assert all("train" in parts for parts in parts_of(chosen, "label").values())
    tested = [start for start, part in rows(manifest.table, "start_frame", "part") if part == "test"]
    assert not folds or sorted(tested) == list(range(len(clips)))


def test_folds_override_parts_and_take_validation_people_from_the_rest(tmp_path):
    manifest = imported(tmp_path, table("video,label,subject,part", [(*clip, "test") for clip in PEOPLE]), folds=5)
    assert manifest.splits("default") == [0, 1, 2, 3, 4]
    for split in range(5):
        assert Counter(manifest.select("default", split)["part"].to_pylist()) == {"train": 21, "val": 3, "test": 6}


@pytest.mark.parametrize("seed", range(5))
def test_people_who_share_an_event_or_frames_stay_together(tmp_path, seed):
    clips = [(f"{n // 2}.mp4", "x", f"p{n}", "", n % 2 * 5, 10) for n in range(6)]
    clips += [(f"{n}.mp4", "x", f"p{n}", f"e{n // 2}", 0, 10) for n in range(6, 12)]
    text = table("video,label,subject,event,start_frame,end_frame", clips)
    parts = imported(tmp_path, text, seed=seed).table["part"].to_pylist()
    assert parts[::2] == parts[1::2]


def test_one_person_is_split_by_video_and_that_is_stated(tmp_path):
    notes = said(imported(tmp_path, table("video,label,subject", [(f"{n}.mp4", "x", "me") for n in range(5)])))
    assert "split by video" in notes
    assert "both train and test" in notes


@pytest.mark.parametrize(
    ("clips", "options", "message"),
    [
        (PEOPLE, {"folds": 11}, "10 independent"),
        (PEOPLE, {"folds": 1}, "from 2"),
        (PEOPLE, {"seed": -1}, "seed"),
        (PEOPLE[:1], {}, "a split needs at least 2"),
        ([*PEOPLE, ("z.mp4", "z", "p0")], {"folds": 2}, "one subject only.*'z'"),
        ([("a.mp4", "a", "p0"), ("b.mp4", "b", "p1")], {}, "one subject only"),
    ],
)
def test_impossible_splits_are_refused(tmp_path, clips, options, message):
    with pytest.raises(UserError, match=message):
        imported(tmp_path, table("video,label,subject", clips), **options)


@pytest.mark.parametrize("seed", range(5))
def test_one_span_and_label_on_two_cameras_is_one_moment(tmp_path, seed):
    clips = [(f"{view}{n}.mp4", "x", view, n, n + 2) for n in range(8) for view in ("front", "side")]
    manifest = imported(tmp_path, table("video,label,view,start_seconds,end_seconds", clips), seed=seed)
    assert sorted(map(len, parts_of(manifest.table, "start_seconds").values())) == [1] * 8
    assert len(parts_of(manifest.table, "part")) == 3
