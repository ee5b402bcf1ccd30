import errno
import fcntl
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st

from tests.system.stand_ins import GIB, pretend_cuda
from tmask_cache.bench.synthetic import token_workspace
from tmask_cache.cache.reader import TokenCache
from tmask_cache.cache.shards import RowArray
from tmask_cache.data.clips import CachedClips
from tmask_cache.data.store import RowStore
from tmask_cache.errors import CacheError
from tmask_cache.settings import DataSettings
from tmask_cache.system.memory import Budget
from tmask_cache.system.prefetch import prefetched

CPU, GPU, MPS = torch.device("cpu"), torch.device("cuda:0"), torch.device("mps")
PRETEND_GPU = torch.device("cpu:0")
"""Not equal to the CPU, so it takes an accelerator's path through the store, with real values."""
NAMES = ["tokens", "scale"]
ROWS = np.delete(np.arange(300), np.s_[::7])


class SeparateBudget(Budget):
    """Whatever the device is, it has memory of its own."""

    on_device = property(lambda self: self.accelerator)

    def reserve(self, size):
        self.accelerator -= size


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A cache of two shards, its arrays as zarr-python reads them, and a row's size."""
    cache = CachedClips(
        token_workspace(tmp_path_factory.mktemp("store"), {"v": {"train": 16}}, 4, 8), DataSettings()
    ).cache
    plain = {name: torch.from_numpy(zarr.open_array(cache.path / name, mode="r")[:300]) for name in NAMES}
    return SimpleNamespace(cache=cache, plain=plain, row_bytes=sum(rows[0].nbytes for rows in plain.values()))


def split(stored, device, on_device, in_ram):
    sizes = in_ram * stored.row_bytes, on_device * stored.row_bytes
    budget = Budget(CPU, sizes[0]) if device == CPU else SeparateBudget(device, *sizes)
    return RowStore(stored.cache, NAMES, np.r_[ROWS[::-1], -1, ROWS], device, budget)


def assert_plain(found, stored, rows):
    assert found.keys() == stored.plain.keys()
    assert all(torch.equal(found[name].cpu(), stored.plain[name][rows]) for name in found)


@pytest.mark.parametrize("device", [CPU, PRETEND_GPU, pytest.param(GPU, marks=pytest.mark.gpu)], ids=str)
@given(on_device=st.integers(0, 300), in_ram=st.integers(0, 300), seed=st.integers(0, 99))
def test_any_split_gives_what_a_plain_read_does(stored, device, on_device, in_ram, seed):
    store, random = split(stored, device, on_device, in_ram), np.random.default_rng(seed)
    near = in_ram if device == CPU else on_device
    assert store.on_device == (near >= len(ROWS))
    slots = random.integers(len(ROWS) - 16, size=(6, 1)) + np.arange(16)
    for rows in (ROWS[slots], random.choice(ROWS, 40), ROWS[:0]):
        assert_plain(store.fetch(rows), stored, rows)
    for clip in slots:
        view = store.in_place(ROWS[clip])
        assert bool(view) == (clip[-1] < near)
        if view:
            assert_plain(view, stored, ROWS[clip])
        assert store.in_place(ROWS[clip[::2]]) is None


def test_only_rows_that_are_not_held_are_read_again(stored, monkeypatch):
    store, read, plain = split(stored, PRETEND_GPU, 100, 100), [], stored.cache.read
    monkeypatch.setattr(stored.cache, "read", lambda name, rows, *how: read.extend(rows) or plain(name, rows, *how))
    store.fetch(ROWS)
    assert sorted(read) == sorted(ROWS[200:].tolist() * len(NAMES))
    assert store.place == "39% on the device, 39% in RAM, 22% streamed from disk"


@pytest.mark.parametrize(("full", "place"), [([PRETEND_GPU], "in RAM"), ([PRETEND_GPU, CPU], "streamed from disk")])
def test_a_failed_allocation_falls_back_to_the_next_place(stored, monkeypatch, full, place):
    empty = torch.empty

    def tight(shape, dtype, device):
        if device in full:
            raise torch.OutOfMemoryError
        return empty(shape, dtype=dtype, device=device)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda shape, dtype, device=None, **_: tight(shape, dtype, device))
        store = split(stored, PRETEND_GPU, 200, 300)
    assert store.place == place
    assert_plain(store.fetch(ROWS), stored, ROWS)


@pytest.mark.parametrize("allowed", [True, False])
def test_tokens_far_larger_than_ram_bypass_the_file_cache_and_are_still_checked(stored, tmp_path, monkeypatch, allowed):
    cache, control, asked = TokenCache(shutil.copytree(stored.cache.path, tmp_path / "cache")), fcntl.fcntl, set()

    def file_system(descriptor, command, flags):
        asked.add(flags)
        if flags and not allowed:
            raise OSError(errno.EINVAL, "Invalid argument")
        control(descriptor, command, flags)

    monkeypatch.setattr(fcntl, "fcntl", file_system)
    RowStore(cache, NAMES, ROWS, CPU, None).fetch(ROWS)
    assert not asked
    monkeypatch.setattr("tmask_cache.data.store.free_memory", lambda: 1000)
    store, rows = RowStore(cache, NAMES, np.arange(300), CPU, None), np.r_[0:300, ROWS[::-1]]
    assert_plain(store.fetch(rows), stored, rows)
    assert getattr(os, "O_DIRECT", 0) in asked
    with cache.layout.arrays["tokens"].file(0).open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(CacheError, match="checksum in row 0"):
        store.fetch(rows)


def driveact_store(monkeypatch, budget):
    """One view's training tokens in DINOv2-B, 28 GB, placed but not read. Also returns the tensors that it made."""
    made, empty = [], torch.empty

    def hollow(shape, dtype, device):
        made.append((device, empty(shape, dtype=dtype, device="meta")))
        return made[-1][1]

    monkeypatch.setattr(torch, "empty", hollow)
    monkeypatch.setattr(RowStore, "_load", lambda self: None)
    kinds = {"tokens": ((256, 768), "uint8"), "scale": ((2, 768), "float16")}
    arrays = {name: RowArray(None, *kind, (), 256) for name, kind in kinds.items()}
    cache = SimpleNamespace(layout=SimpleNamespace(arrays=arrays))
    return RowStore(cache, NAMES, np.arange(140_000), budget.device, budget), made


@pytest.mark.parametrize(
    ("card_gib", "ram_gib", "place"),
    [
        (12, 16, "30% on the device, 49% in RAM, 21% streamed from disk"),
        (12, 64, "30% on the device, 70% in RAM"),
        (24, 32, "69% on the device, 31% in RAM"),
        (24, 1, "69% on the device, 31% streamed from disk"),
        (80, 16, "on the device"),
    ],
)
def test_usual_cards_hold_what_they_can_of_driveact(monkeypatch, card_gib, ram_gib, place):
    memory, step_bytes = pretend_cuda(monkeypatch, [89], card_gib), 2 * GIB
    monkeypatch.setattr("tmask_cache.system.memory.free_memory", lambda cap: ram_gib * GIB)
    budget = Budget.measure(GPU, None)
    budget.reserve(step_bytes)
    store, made = driveact_store(monkeypatch, budget)
    assert store.place == place and store.on_device == (card_gib == 80)
    for home, room in ((GPU, memory.free - step_bytes), (CPU, ram_gib * GIB)):
        assert sum(tensor.nbytes for device, tensor in made if device == home) < 0.85 * room


def test_a_device_that_the_step_already_overfills_holds_nothing(monkeypatch):
    assert driveact_store(monkeypatch, Budget(GPU, 64 * GIB, -GIB))[0].place == "in RAM"


def test_mps_gets_no_tensor_that_it_would_index_wrongly(monkeypatch):
    store, made = driveact_store(monkeypatch, Budget(MPS, 64 * GIB))
    assert store.on_device and max(tensor.numel() for _, tensor in made) < 2**31


@pytest.mark.gpu
def test_fetching_ahead_neither_waits_for_queued_work_nor_overwrites_what_it_reads(stored):
    store, requests = split(stored, GPU, 80, 80), np.random.default_rng(0).choice(ROWS, (24, 64))

    def copies():
        # Each batch is freed while its copy is still queued.
        return [
            {name: rows.clone() for name, rows in found.items()} for _, found in prefetched(store.fetch, requests, 2)
        ]

    copies()  # Loading a kernel for its first use waits for the whole device.
    torch.cuda._sleep(10**10)
    found = copies()
    assert not torch.cuda.default_stream(GPU).query()
    for batch, rows in zip(found, requests, strict=True):
        assert_plain(batch, stored, rows)


@pytest.mark.gpu
def test_a_gpu_with_less_room_than_was_measured_falls_back(stored):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0, GPU)
    try:
        # More rows than could fit in memory that PyTorch already holds. They are never read.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RowStore, "_load", lambda self: None)
            store = RowStore(stored.cache, NAMES, np.arange(2**24), GPU, Budget(GPU, 0, 2**40))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)
    assert store.place == "streamed from disk"
    assert_plain(store.fetch(ROWS), stored, ROWS)
