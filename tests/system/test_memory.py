import pytest

from tests.system.stand_ins import GIB, pretend_cuda
from tmask_cache.parallel.worker import Worker
from tmask_cache.parallel.workers import open_device
from tmask_cache.system.memory import Budget


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_workers_that_start_together_on_one_gpu_share_what_is_free(monkeypatch, tmp_path, workers):
    memory = pretend_cuda(monkeypatch, [89])
    memory.free = 18 * GIB
    device = open_device(Worker(tmp_path, "worker", 0, "cuda:0", 8, workers))
    assert Budget.measure(device, None).on_device == pytest.approx(0.85 * 18 * GIB / workers)
    memory.free, memory.reserved = 16 * GIB, 2 * GIB
    assert Budget.measure(device, None).on_device == pytest.approx(0.85 * (18 / workers - 2) * GIB)
