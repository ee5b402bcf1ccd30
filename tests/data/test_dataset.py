"""The cache as a PyTorch dataset."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import tmask_cache as tc


@pytest.mark.parametrize(("window", "first"), [("first", 32), ("middle", 36), ("last", 44), (None, 36)])
def test_an_item_is_a_window_of_its_clip_and_its_label(world, window, first):
    dataset = tc.ClipDataset("test", workspace=world.workspace, views=["side"], window=window)
    tokens, label = dataset[1]  # Frames 30 to 60, of which every fourth from 32 is on the grid.
    assert (len(dataset), dataset.classes[label], dataset.clips["start_frame"][1].as_py()) == (12, "right", 30)
    expected = tc.open_cache(world.cache).tokens("side/s4.mp4", range(first, first + 16, 4))
    np.testing.assert_array_equal(tokens, expected)
    assert len(list(dataset)) == 12


def test_training_windows_are_drawn_from_all_of_the_clip_and_follow_the_seed(world):
    dataset, cache = tc.ClipDataset(workspace=world.workspace), tc.open_cache(world.cache)
    windows = {cache.tokens("front/s0.mp4", range(first, first + 16, 4)).tobytes() for first in range(0, 17, 4)}
    torch.manual_seed(0)
    assert {dataset[0][0].numpy().tobytes() for _ in range(60)} == windows

    def epoch(seed):
        torch.manual_seed(seed)
        return torch.cat([tokens for tokens, _ in DataLoader(dataset, 6, num_workers=1)])

    assert epoch(0).equal(epoch(0)) and not epoch(0).equal(epoch(1))


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("spawn", 1)])
def test_workers_give_what_the_parent_gives_after_it_has_read(world, method, workers):
    dataset = tc.ClipDataset("test", workspace=world.workspace)
    expected = list(DataLoader(dataset, 5))
    found = list(DataLoader(dataset, 5, num_workers=workers, multiprocessing_context=method, timeout=120))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_pickle_holds_nothing_of_the_caches_index(world):
    dataset = tc.ClipDataset("val", workspace=world.workspace)
    tokens, sent = dataset[0][0], pickle.dumps(dataset)
    assert len(sent) < 6000 < dataset.cache.index.entries.nbytes
    assert pickle.loads(sent)[0][0].equal(tokens)


def test_what_is_absent_raises(world):
    with pytest.raises(tc.UserError, match="no part 'dev'"):
        tc.ClipDataset("dev", workspace=world.workspace)
    with pytest.raises(tc.UserError, match="no window 'random'"):
        tc.ClipDataset("val", workspace=world.workspace, window="random")
    with pytest.raises(tc.UserError, match="no extracted val clips"):
        tc.ClipDataset("val", workspace=world.workspace, views=["side"])
    dataset = tc.ClipDataset(workspace=world.workspace)
    for shard in world.cache.glob("tokens/c.*"):
        shard.unlink()
    with pytest.raises(tc.CacheError, match="is missing"):
        dataset[0]
