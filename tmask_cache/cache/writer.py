"""Adding to a token cache, beside any number of other writers.

A writer takes the next shard number, publishes the frames that it will put there (a claim) and holds that claim's
lock. It writes the arrays, then the shard's index, and only then drops the claim. So every shard number has a claim
or an index, and a claim whose lock is free belonged to a process that died.
"""

import shutil
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from tmask_cache.cache.index import Index, KeyLookup
from tmask_cache.cache.layout import REPAIR, Layout, Measured
from tmask_cache.cache.shards import Damage
from tmask_cache.cache.videos import Video, Videos, write_videos
from tmask_cache.errors import CacheError, UserError, some
from tmask_cache.settings import Sampling
from tmask_cache.system.files import PARTIAL, clear_partials, sync


def create_cache(layout: Layout) -> None:
    """Make the empty cache unless it exists. It appears whole or not at all."""
    parent = layout.path.parent
    parent.mkdir(parents=True, exist_ok=True)
    with FileLock(parent / ".lock"):
        if layout.path.exists():
            return
        draft = Layout(parent / f".new{PARTIAL}", layout.identity, layout.shard_rows)
        shutil.rmtree(draft.path, ignore_errors=True)
        draft.resize(0)
        write_videos(draft.videos, [])
        draft.write()
        draft.path.rename(layout.path)
        sync(parent)


def register(
    path: Path,
    videos: Iterable[Video],
    sampling: Sampling,
    forget: Container[str] = (),
    measured: Mapping[str, Measured] | None = None,
) -> None:
    """Record videos under their names, the views' ranges, and a served sampling. Writes only what is new."""

    def described() -> Layout:
        served = Layout.read(path).serving(sampling)
        return served if measured is None else served.with_measured(measured)

    def facts(video: Video | None) -> object:
        return video and (video.stamp, video.reading)

    layout = Layout.read(path)
    known = Videos(layout.videos)
    changed = {video.name: video for video in videos if facts(known.get(video.name)) != facts(video)}
    forgotten = {name for name in known if name in forget}
    if not changed and not forgotten and described() == layout:
        return
    with layout.lock():
        # First, since it has the format's version.
        described().write()
        if changed or forgotten:
            merged = {**Videos(layout.videos), **changed}
            write_videos(layout.videos, [video for video in merged.values() if video.name not in forgotten])


def record_depth(layout: Layout) -> None:
    """Let an early cache of the last block be found by that block's number."""
    with layout.lock():
        Layout.read(layout.path).with_depth(layout.identity.blocks).write()


def discard_shard(layout: Layout, shard: int) -> None:
    """Remove a shard's files and record it as empty. Its number is never used again."""
    for array in (*layout.arrays.values(), layout.index):
        clear_partials(array.folder, array.file(shard).name)
    # Removing comes first, so that there is room for the record on a full disk.
    for array in layout.arrays.values():
        array.file(shard).unlink(missing_ok=True)
    layout.index.record(shard, layout.index.empty(0))


@dataclass
class Claim:
    """The right to write one shard."""

    layout: Layout
    shard: int
    keys: np.ndarray

    def __post_init__(self) -> None:
        self._file = self.layout.claims / f"{self.shard}.npy"
        self._lock = FileLock(self._file.with_suffix(".lock"), thread_local=False)

    def hold(self) -> bool:
        """Take the claim's lock unless a living process has it."""
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return False
        return True

    def publish(self) -> None:
        """Under the cache's lock. Only a living writer's claim is ever read, so its content needs no sync."""
        np.save(self._file, self.keys, allow_pickle=False)

    def published(self) -> np.ndarray:
        return np.asarray(np.load(self._file, allow_pickle=False))

    def commit(self, keys: np.ndarray, arrays: dict[str, np.ndarray]) -> None:
        """Write these rows, which are the claimed frames or some of them, and drop the claim."""
        for rows in arrays.values():
            if rows.dtype.kind == "f" and not (finite := np.isfinite(rows).all(axis=(1, 2))).all():
                names = Videos(self.layout.videos).names_of(keys[~finite, 0].tolist())
                raise UserError(
                    f"The backbone gave tokens that are not finite, or too large to store, for frames "
                    f"{some(keys[~finite, 2])} of {some(names, 3)}. They were not written. Check the weights; in "
                    "float16, extract with --precision bfloat16 or float32."
                )
        if len(keys):
            checksums = [array.write(self.shard, arrays[name]) for name, array in self.layout.arrays.items()]
            self.layout.index.record(self.shard, np.column_stack([keys, *checksums]))
        with self.layout.lock():
            self.settle()

    def settle(self) -> None:
        """Under the cache's lock: keep the shard if its index was written, else discard it, and drop the claim."""
        index = self.layout.index
        try:
            if self.shard < index.shards() and not index.file(self.shard).exists():
                discard_shard(self.layout, self.shard)
            self._file.unlink(missing_ok=True)
            self._file.with_suffix(".lock").unlink(missing_ok=True)
        finally:
            self.release()

    def release(self) -> None:
        self._lock.release()


def clear_dead_claims(layout: Layout, spare: Iterable[int] = ()) -> None:
    """Under the cache's lock: settle what killed writers left."""
    begun = {int(file.stem) for file in layout.claims.glob("[0-9]*")}
    for shard in begun - set(spare):
        if (claim := Claim(layout, shard, np.empty(0))).hold():
            claim.settle()


class Writer:
    """Hands out claims until each of `keys` is in the cache, by this writer's work or another's."""

    def __init__(self, path: Path, keys: np.ndarray, wanted: np.ndarray | None = None) -> None:
        self.layout = Layout.read(path)
        self._keys, self._lookup = keys, KeyLookup(keys)
        self._claims: dict[int, Claim] = {}
        self._others: dict[int, np.ndarray] = {}
        """For each shard that another writer has in hand, the places of our keys in it."""
        self.unwanted = np.zeros(len(keys), bool) if wanted is None else ~wanted
        self._next = 0
        self.done_by_others = 0
        with self.layout.lock():
            for folder in (path, path / "records", self.layout.claims):
                clear_partials(folder)
            for array in (*self.layout.arrays.values(), self.layout.index):
                clear_partials(array.folder, "zarr.json")
            index = Index(self.layout)
            index.refuse_damage("Nothing can be added to this cache")
            self._taken = index.rows(keys) >= 0
            self._seen = index.shards
            self._others = {s: np.empty(0, np.int64) for s in index.claimed if s < index.shards and not index.counts[s]}
            self._catch_up()

    def claim(self) -> Claim | None:
        """The next frames that nobody has in hand, or None when there are none just now."""
        with self.claiming():
            places = self.free_places(self.layout.shard_rows)
            return self.take(places) if len(places) else None

    @contextmanager
    def claiming(self) -> Iterator[None]:
        """Hold the cache's lock for `free_places` and `take`. The arrays grow once, by all that was taken."""
        with self.layout.lock():
            self._catch_up()
            first = self._seen
            try:
                yield
                if self._seen > first:
                    sync(self.layout.claims)
                    self.layout.resize(self._seen)
            except BaseException:
                # Before the cache's lock goes: the next writer may be given the same numbers.
                for shard in self._claims.keys() & range(first, self._seen):
                    self._claims.pop(shard).release()
                raise

    def free_places(self, most: int) -> np.ndarray:
        """The first places in `keys` that are neither in the cache nor in anyone's hand."""
        found, start = np.empty(0, np.int64), self._next
        while len(found) < most and start < len(self._keys):
            ahead = slice(start, start + 4 * most)
            found = np.append(found, start + np.flatnonzero(~(self._taken[ahead] | self.unwanted[ahead])))
            start = ahead.stop
            self._next = int(found[0]) if len(found) else start
        return found[:most]

    def take(self, places: np.ndarray) -> Claim:
        claim = self._claims[self._seen] = Claim(self.layout, self._seen, self._keys[places])
        self._seen += 1
        self._taken[places] = True
        self.layout.claims.mkdir(exist_ok=True)
        claim.hold()
        claim.publish()
        return claim

    @property
    def depends_on_others(self) -> bool:
        return any(not self.unwanted[places].all() for places in self._others.values())

    def close(self) -> None:
        """Discard the claims that were not committed."""
        try:
            for claim in self._claims.values():
                claim.release()
            with self.layout.lock():
                clear_dead_claims(self.layout)
        except OSError:
            pass  # On a full disk this can fail too. The next writer clears the claims, and the first error is shown.

    def _catch_up(self) -> None:
        try:
            claimed = self.layout.claimed()
            self._claims = {shard: claim for shard, claim in self._claims.items() if shard in claimed}
            clear_dead_claims(self.layout, spare=self._claims)
            claimed, shards = self.layout.claimed(), self.layout.index.shards()
            self._others |= {shard: np.empty(0, np.int64) for shard in range(self._seen, shards)}
            self._seen = shards
            for shard, places in list(self._others.items()):
                if shard in claimed:
                    self._others[shard] = self._mark_taken(Claim(self.layout, shard, np.empty(0)).published())
                    continue
                del self._others[shard]
                self._taken[places] = False
                self._next = int(places.min(initial=self._next))
                self.done_by_others += len(self._mark_taken(self.layout.index.entries(shard)[:, :3]))
        except Damage as damage:
            raise CacheError(f"{damage}. {REPAIR}") from None

    def _mark_taken(self, keys: np.ndarray) -> np.ndarray:
        places = self._lookup.find(keys)
        self._taken[places[places >= 0]] = True
        return places[places >= 0]
