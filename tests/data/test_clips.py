"""Which clips are used, and what is refused."""

import shutil

import numpy as np
import pytest

import tmask_cache as tc
from tests import worlds
from tmask_cache.data.clips import CachedClips
from tmask_cache.train.thresholds import choose_clips
from tmask_cache.workspace import Workspace


def test_a_view_with_nothing_extracted_is_skipped_and_scored_later_without_training_again(fresh_world):
    fresh_world.extract(view="front")
    run = fresh_world.train()
    assert (run.test.skipped_views, run.test.cross_view) == (["side"], None)
    written = (run.folder / "weights.safetensors").stat().st_mtime_ns
    fresh_world.extract()
    later = fresh_world.train()
    assert (later.test.cross_view.views, later.test.trained_view) == (["side"], run.test.trained_view)
    assert (later.folder / "weights.safetensors").stat().st_mtime_ns == written


def test_validation_clips_that_were_not_extracted_are_refused_with_the_command(fresh_world):
    fresh_world.extract(part=["train", "test"])
    with pytest.raises(tc.UserError, match=r"6 of 6 val clips of front .* `tmask-cache extract .*--view front"):
        fresh_world.train()


def test_a_changed_test_label_changes_the_score(world):
    before = world.train(epochs=20)
    world.edit_manifest(
        lambda text: text.replace("mp4,blink,front,s4", "mp4,left,front,s4").replace(
            "mp4,blink,side,s4", "mp4,left,side,s4"
        )
    )
    assert world.train(epochs=20).test.trained_view.top1 < before.test.trained_view.top1


def test_a_copy_of_a_training_video_among_the_test_clips_is_refused(world):
    shutil.copy(world.data / "front/s0.mp4", world.data / "front/s5.mp4")
    world.extract()
    with pytest.raises(tc.UserError, match=r"same frames are in the train clip front/s0.mp4 .* test clip front/s5.mp4"):
        world.train()


def test_a_minimum_length_leaves_clips_out_and_counts_them(world):
    run = world.train(min_frames=20)
    assert (run.left_out["train"].too_short, run.test.views["side"].left_out.too_short) == (3, 2)
    assert (sum(run.class_counts), run.test.views["side"].clips) == (15, 10)


def test_several_training_views_must_be_chosen_between(world):
    world.edit_manifest(lambda text: text.replace(",s4,test,", ",s4,train,"))
    world.extract()
    with pytest.raises(tc.UserError, match="Give --train-view"):
        world.train()
    run = world.train(train_view="all")
    assert (run.test.trained_view.views, run.test.cross_view, sum(run.class_counts)) == (["front", "side"], None, 30)


def test_a_run_is_refused_with_another_cache(world):
    run, first = world.train(), world.cache
    other = world.extract(storage="float16").cache
    assert tc.evaluate_run(run.folder) == run.test
    with pytest.raises(tc.UserError, match=f"trained on the cache {first.name}"):
        tc.evaluate_run(run.folder, cache=other.name)


def test_the_latest_threshold_is_used_but_only_for_its_own_sampling(world):
    world.json("fit-threshold", "--delta", 0.3)
    latest = world.json("fit-threshold", "--delta", 0.2, "--videos", 5)
    assert world.train().tau == latest["tau"]
    assert world.train(delta=0.05).tau == latest["mode"] + 0.05
    assert world.train(tau=0.5).tau == 0.5
    world.extract(sampling="spread")
    assert world.train(sampling="spread").settings["delta"] == 0.1


def test_threshold_clips_are_full_and_spread_over_the_recordings(world):
    clips = CachedClips(Workspace(world.workspace), tc.DataSettings()).train.clips
    chosen = choose_clips(clips, 6, seed=3)
    assert np.unique(clips.videos[chosen], return_counts=True)[1].tolist() == [2, 2, 2]
    assert not clips.pools.short[choose_clips(clips, 100, seed=3)].any()


def test_repeated_frames_do_not_pull_the_mode_to_zero(world):
    world.extract(sampling="spread", frames=120)
    repeated = world.json("fit-threshold", "--frames", 120)
    assert repeated["mode"] > 0.3 * world.json("fit-threshold", "--frames", 4)["mode"]


def test_videos_without_any_change_are_named_as_the_cause(tmp_path, backbone):
    world = worlds.World(tmp_path, backbone)
    for shade in (60, 200):
        worlds.write_video(world.data / f"{shade}.mp4", [np.full((56, 56, 3), shade, np.uint8)] * 20)
    world.csv.write_text("video,label,part\n60.mp4,dark,train\n200.mp4,light,train\n")
    tc.import_csv(world.csv, world.workspace)
    world.extract()
    with pytest.raises(tc.UserError, match="every frame equals the one before"):
        world.train()
    assert world.train(tau=0.2).status == "done"
