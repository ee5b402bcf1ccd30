import numpy as np
import pytest

from tests.manifest.datasets import imported, said, write
from tmask_cache.errors import UserError
from tmask_cache.manifest.leaks import shared_frames

SPANS = "video,label,part,start_frame,end_frame,start_seconds,end_seconds\n"


def test_shared_frames_agrees_with_comparing_sets_of_frames():
    rng, found = np.random.default_rng(0), 0
    for _ in range(500):
        count = rng.integers(0, 14)
        videos, starts, part = rng.integers(0, 3, count), rng.integers(0, 25, count), rng.integers(0, 3, count)
        ends = starts + rng.integers(0, 12, count)
        frames = [{(videos[n], frame) for frame in range(starts[n], ends[n])} for n in range(count)]
        pairs = [(a, b) for a in np.flatnonzero(part == 0) for b in np.flatnonzero(part == 1) if frames[a] & frames[b]]
        assert shared_frames(videos, starts, ends, part == 0, part == 1) in (pairs or [None])
        found += bool(pairs)
    assert 100 < found < 400


@pytest.mark.parametrize(("a", "b"), [("train", "test"), ("train", "val"), ("val", "test")])
@pytest.mark.parametrize(
    ("one", "other"), [("0,10,,", "9,20,,"), (",,0,2.5", ",,2.4,"), (",,,", "500,600,,"), (",,1,2", ",,,")]
)
def test_the_same_frames_in_two_parts_are_refused(tmp_path, a, b, one, other):
    with pytest.raises(UserError, match=r"row 3\).*row 4\) share frames of a.mp4"):
        imported(tmp_path, f"{SPANS}z.mp4,x,train\na.mp4,x,{a},{one}\na.mp4,x,{b},{other}\n")


@pytest.mark.parametrize(("one", "other"), [("0,10,,", "10,,,"), (",,,2.5", ",,2.5,3"), ("0,10,,", ",,5,6")])
def test_spans_that_touch_or_cannot_be_compared_pass(tmp_path, one, other):
    assert len(imported(tmp_path, f"{SPANS}a.mp4,x,train,{one}\na.mp4,x,test,{other}\n").table) == 2


@pytest.mark.parametrize("spelling", ["./v/a.mp4", "v//a.mp4", "v/../v/a.mp4", "{}/v/a.mp4", "link.mp4", "w/a.mp4"])
def test_two_spellings_of_a_path_are_one_video(tmp_path, spelling):
    (tmp_path / "link.mp4").symlink_to(write(tmp_path / "v/a.mp4"))
    (tmp_path / "w").symlink_to("v")
    with pytest.raises(UserError, match="share frames"):
        imported(tmp_path, f"video,label,part\nv/a.mp4,x,train\n{spelling.format(tmp_path)},x,test\n")


def test_an_event_in_two_parts_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"event 'e' is in train .*row 3.* and in test .*row 4"):
        imported(tmp_path, "video,label,part,event\nz.mp4,x,train,\na.mp4,x,train,e\nb.mp4,x,test,e\nc.mp4,x,test,\n")


@pytest.mark.parametrize("part", ["test", "val"])
def test_a_label_that_training_never_saw_is_refused(tmp_path, part):
    with pytest.raises(UserError, match="row 3: the label 'wvae'"):
        imported(tmp_path, f"video,label,part\na.mp4,wave,train\nb.mp4,wvae,{part}\n")


def test_a_subject_in_train_and_test_is_stated(tmp_path):
    manifest = imported(tmp_path, "video,label,part,subject\na.mp4,x,train,ana\nb.mp4,x,test,ana\nc.mp4,x,test,ben\n")
    assert "both train and test, so test accuracy does not measure new people: ana." in said(manifest)
