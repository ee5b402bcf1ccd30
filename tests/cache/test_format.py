import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st

from tmask_cache import CacheError, UserError, open_cache
from tmask_cache.cache import layout
from tmask_cache.cache.index import KeyLookup
from tmask_cache.cache.quantise import dequantise, quantise

VIDEO = "front/s0.mp4"


@pytest.mark.parametrize("storage", ["uint8", "float16"])
def test_plain_zarr_and_parquet_read_the_cache(fresh_world, storage, monkeypatch):
    monkeypatch.setattr(layout, "_MOST_SHARD_ROWS", 50)
    path = fresh_world.extract(storage=storage).cache
    group = zarr.open(path, mode="r")
    videos = pq.read_table(path / "records/videos.parquet").to_pydict()
    index = group["index"][:]
    rows = np.flatnonzero(index[:, 0] == videos["id"][videos["name"].index(VIDEO)])
    tokens = group["tokens"][:][rows].astype(np.float32)
    if storage == "uint8":
        scale = group["scale"][:][rows].astype(np.float32)
        tokens = scale[:, :1] + scale[:, 1:] * tokens
    cache = open_cache(path)
    np.testing.assert_array_equal(cache.frames(VIDEO), index[rows, 2])
    np.testing.assert_allclose(cache.tokens(VIDEO, index[rows, 2]), tokens, atol=1e-6)
    np.testing.assert_array_equal(cache.pooled(VIDEO, index[rows, 2]), group["pooled"][:][rows])
    np.testing.assert_allclose(cache.pooled(VIDEO, index[rows, 2])[:, 1], tokens.mean(1), atol=0.01)
    assert group["tokens"].metadata.dimension_names == ("frames", "patches", "dim")
    assert (group["tokens"].shards, group["tokens"].chunks) == ((50, 16, 128), (1, 16, 128))
    assert sorted(group.array_keys()) == sorted(["index", *cache.layout.arrays])


def test_frames_come_back_in_the_order_asked(world):
    cache = open_cache(world.cache)
    tokens = cache.tokens(VIDEO, [8, 0, 8, 4])
    assert (tokens.dtype, tokens.shape) == (np.float32, (4, 16, 128))
    np.testing.assert_array_equal(tokens, cache.tokens(VIDEO, [0, 4, 8])[[2, 0, 2, 1]])
    assert cache.tokens(VIDEO, []).shape == (0, 16, 128)
    np.testing.assert_allclose(cache.seconds(VIDEO, [0, 30]), [0, 1])


@pytest.mark.parametrize(
    ("video", "frames"), [(VIDEO, [1]), (VIDEO, [-1]), (VIDEO, [2**32]), (VIDEO, [0.5]), ("no.mp4", [0])]
)
def test_what_is_not_cached_raises_and_names_the_video(world, video, frames):
    with pytest.raises(CacheError, match=video):
        open_cache(world.cache).tokens(video, frames)


def test_a_later_format_is_refused(world):
    described = json.loads((world.cache / "zarr.json").read_text())["attributes"]
    del described["checksum"]
    (world.cache / "zarr.json").write_text(json.dumps(layout._group({**described, "format_version": 4})))
    with pytest.raises(UserError, match="format version 4"):
        open_cache(world.cache)


@given(st.floats(-100, 100), st.sampled_from([0, 1e-6, 1e-3, 1, 300]), st.integers(0, 1000))
def test_quantising_errs_by_half_a_step_and_bfloat16_rounds_once(offset, spread, seed):
    tokens = offset + spread * torch.randn(2, 16, 8, generator=torch.Generator().manual_seed(seed))
    codes, scale = quantise(tokens)
    restored = dequantise(codes, scale)
    assert ((restored - tokens).abs() <= 0.51 * scale[:, 1:].float() + 1e-5).all()
    span = tokens.amax(1) - tokens.amin(1) + 0.012 * tokens.amin(1).abs()
    assert (scale[:, 1].float() <= (1.02 * span / 255).clamp(min=2**-14)).all()
    assert torch.equal(dequantise(codes, scale, torch.empty_like(tokens, dtype=torch.bfloat16)), restored.bfloat16())


KEYS = st.lists(st.tuples(st.sampled_from([5 << 56, 77 << 50]), st.sampled_from([0, 12345]), st.integers(0, 5)))


@given(KEYS, KEYS)
def test_key_lookup_agrees_with_a_list(held, asked):
    lookup = KeyLookup(np.array(held, np.int64).reshape(-1, 3))
    found = lookup.find(np.array(asked, np.int64).reshape(-1, 3))
    assert found.tolist() == [held.index(key) if key in held else -1 for key in asked]
    assert [held[place] for place in lookup.distinct()] == list(dict.fromkeys(held))
