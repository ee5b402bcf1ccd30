from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest

from tmask_cache import CacheError
from tmask_cache.cache.videos import Video, Videos, write_videos

RELEASED = next((Path(__file__).parents[1] / "release/v1").rglob("videos.parquet"))


def values(path):
    return [[np.asarray(value).tolist() for value in astuple(video)] for video in Videos(path).values()]


def flipped(sound, path, step):
    random = np.random.default_rng(0)
    for place in range(0, len(sound), step):
        data = bytearray(sound)
        data[place] ^= 1 << random.integers(8)
        path.write_bytes(data)
        yield path


def test_no_flipped_bit_in_the_list_of_videos_changes_a_value_unnoticed(tmp_path):
    file = tmp_path / "videos.parquet"
    write_videos(file, [Video(f"é{n}", 2**62 + n, n, "stamp", np.arange(n) * 33_333, b"seek" * n) for n in (1, 9, 4)])
    sound, noticed = values(file), 0
    assert [video[:3] for video in sound] == [[f"é{n}", 2**62 + n, n] for n in (1, 4, 9)]
    for damaged in flipped(file.read_bytes(), file, 1):
        try:
            assert values(damaged) == sound
        except CacheError as error:
            noticed += "verify --repair" in str(error)
    assert noticed > file.stat().st_size / 2


def test_a_list_of_format_1_opens_and_is_checked_whole(tmp_path):
    assert values(RELEASED)
    for damaged in flipped(RELEASED.read_bytes(), tmp_path / "videos.parquet", 7):
        with pytest.raises(CacheError, match="verify --repair"):
            Videos(damaged)
