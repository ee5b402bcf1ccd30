import shutil

import pytest

import tmask_cache as tc
from tests.cache.contents import contents, leftovers
from tmask_cache.cache import layout

ROWS = 64


def flip(place):
    def damage(file):
        data = bytearray(file.read_bytes())
        data[int(place * (len(data) - 1))] ^= 0x04
        file.write_bytes(data)

    return damage


DAMAGES = {
    "deleted": lambda file: file.unlink(),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "first bit flipped": flip(0),
    "middle bit flipped": flip(0.5),
    "last bit flipped": flip(1),
}


@pytest.fixture
def sharded(fresh_world, monkeypatch):
    monkeypatch.setattr(layout, "_MOST_SHARD_ROWS", ROWS)
    fresh_world.extract()
    return fresh_world


def check_found_and_mended(world, clean, frames_lost):
    assert world.cli("verify").exit_code == 1
    assert world.json("verify", "--repair")["repaired"]
    assert world.extract().frames_encoded == frames_lost
    assert world.json("verify")["faults"] == []
    assert contents(world.cache) == clean
    assert not leftovers(world.cache)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("file", ["tokens/c.0.0.0", "scale/c.0.0.0", "pooled/c.0.0.0", "index/c.0.0"])
def test_a_damaged_shard_raises_is_found_and_alone_is_encoded_again(sharded, file, damage):
    clean, cache = contents(sharded.cache), tc.open_cache(sharded.cache)
    wanted = {video: cache.frames(video) for video in ("front/s0.mp4", "front/s1.mp4")}
    DAMAGES[damage](sharded.cache / file)
    cache = tc.open_cache(sharded.cache)
    with pytest.raises(tc.CacheError, match=r"front/s[01].mp4.*verify --repair"):
        for video, frames in wanted.items():
            cache.tokens(video, frames), cache.pooled(video, frames)
    assert len(cache.tokens("side/s5.mp4", [0])) == 1
    check_found_and_mended(sharded, clean, ROWS)


@pytest.mark.parametrize("damage", ["deleted", "truncated", "middle bit flipped"])
@pytest.mark.parametrize(
    "file", ["zarr.json", "records/zarr.json", "index/zarr.json", "tokens/zarr.json", "records/videos.parquet"]
)
def test_damaged_bookkeeping_is_found_and_costs_no_encoding(sharded, file, damage):
    clean = contents(sharded.cache)
    DAMAGES[damage](sharded.cache / file)
    check_found_and_mended(sharded, clean, 0)


def test_a_sound_shard_in_the_wrong_place_is_damage(sharded):
    shutil.copy(sharded.cache / "tokens/c.1.0.0", sharded.cache / "tokens/c.0.0.0")
    with pytest.raises(tc.CacheError, match="checksum"):
        tc.open_cache(sharded.cache).tokens("front/s0.mp4", [0])


def test_the_last_shard_cannot_vanish_unnoticed(sharded):
    clean, index = contents(sharded.cache), tc.open_cache(sharded.cache).index
    for file in sharded.cache.glob(f"*/c.{index.shards - 1}.*"):
        file.unlink()
    check_found_and_mended(sharded, clean, index.counts[-1])


@pytest.mark.parametrize("file", ["tokens/c.0.0.0", "index/c.0.0"])
def test_neither_extraction_nor_training_passes_over_a_lost_file(sharded, file):
    (sharded.cache / file).unlink()
    for work in (sharded.extract, lambda: sharded.train(exclude_missing=True)):
        with pytest.raises(tc.CacheError, match="verify --repair"):
            work()
