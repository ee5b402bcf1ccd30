import numpy as np

from tmask_cache import open_cache


def contents(path):
    """Everything that a cache holds, by (video id, variant, frame), whichever rows hold it."""
    cache = open_cache(path)
    keys = [tuple(key) for key in cache.index.entries[cache.index.used, :3].tolist()]
    assert len(set(keys)) == len(keys), "a frame is stored twice"
    arrays = (
        [cache.read(name, cache.index.used).reshape(len(keys), -1).view(np.uint8) for name in cache.layout.arrays]
        if keys
        else []
    )
    return {key: b"".join(array[row].tobytes() for array in arrays) for row, key in enumerate(keys)}


def leftovers(path):
    """Temporary files, claims, and shards that the index does not vouch for."""
    counts = open_cache(path).index.counts
    shards = [
        file for file in path.glob("*/c.*") if file.parent.name != "index" and not counts[int(file.name.split(".")[1])]
    ]
    return [*path.parent.rglob("*.partial"), *path.glob("records/claims/*"), *shards]
