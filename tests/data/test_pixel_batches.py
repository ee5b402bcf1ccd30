import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import functional as vision

import tmask_cache as tc
from tmask_cache.data.clips import CachedClips
from tmask_cache.data.pixel_batches import Augmentation, PixelBatches
from tmask_cache.system.memory import Budget
from tmask_cache.workspace import Workspace

SIZE = 20
SEEDS = st.integers(0, 2**32 - 1)


def ramps():
    """Red grows to the right and green downwards, and blue is even. So a result shows its own crop and gain."""
    steps = 8 * torch.arange(SIZE)
    return torch.stack(torch.broadcast_tensors(steps, steps[:, None], torch.tensor(190)), -1).byte()


@pytest.mark.parametrize("seed", range(8))
def test_every_frame_of_a_clip_gets_the_same_crop_and_gain_as_from_torchvision(seed, device):
    noise = torch.randint(256, (2, SIZE, SIZE, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    clip = torch.cat([ramps()[None], noise])
    found = Augmentation().apply(clip.to(device), seed).cpu().float()
    gain = found[0, 0, 0, 2].item() / 190
    (left, top), (right, bottom) = ((found[0, at, at, :2] / gain / 8).round().int().tolist() for at in (0, -1))
    assert 0.7 - 0.01 < gain < 1.3 + 0.01 and 0.7 * SIZE <= right - left + 1 == bottom - top + 1
    lit = vision.adjust_brightness(clip.permute(0, 3, 1, 2) / 255, gain)
    expected = vision.resized_crop(lit, top, left, bottom - top + 1, right - left + 1, [SIZE, SIZE], antialias=False)
    torch.testing.assert_close(found, 255 * expected.permute(0, 2, 3, 1), atol=2.5, rtol=0)


@given(SEEDS)
def test_nothing_is_changed_that_was_not_asked_for(seed):
    clip = ramps()[None]
    assert torch.equal(Augmentation(1, 0).apply(clip, seed), clip)
    assert (Augmentation().apply(clip, seed)[..., 0].int().diff() >= 0).all()


def test_flip_mirrors_about_half():
    mirrored = [Augmentation(flip=True).apply(ramps()[None], seed)[0, 0, :, 0].argmin() > 0 for seed in range(200)]
    assert 80 < sum(mirrored) < 120


def test_only_training_is_augmented_and_the_store_stays_as_it_was(fresh_world, device):
    fresh_world.extract(backbone="pixels", image_size=SIZE)
    data, device = (
        CachedClips(Workspace(fresh_world.workspace), tc.DataSettings(backbone="pixels")),
        torch.device(device),
    )
    clips, results = data.train.clips, []
    for budget in (None, Budget.measure(device, None)):
        source = PixelBatches(data.cache, clips, Augmentation(), device, budget)
        middle, _ = source.scored(0, True, 0)
        requests = [source.epoch(0, 0), source.epoch(0, 1), source.scored(0, True, 1)[0], middle]
        results.append([batch.tokens.cpu() for batch in source.load(requests)])
    first, second, variant, plain = results[0]
    assert all(map(torch.equal, *results)) and not torch.equal(first, second)
    assert (variant != plain).flatten(1).any(1).all()
    for pixels, name, start in zip(plain, clips.table["video"].to_pylist(), middle.starts, strict=True):
        np.testing.assert_array_equal(pixels, data.cache.pixels(name, clips.pools.frames[start : start + 4]))
