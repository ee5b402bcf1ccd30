import pytest

from tmask_cache.system.fast_path import FastPath


@pytest.mark.parametrize(("agrees", "note"), [(lambda: True, ""), (lambda: False, "differs"), (lambda: 1 / 0, "Zero")])
def test_the_first_check_decides_and_a_failure_is_noted_once(caplog, agrees, note):
    path = FastPath("Flying")
    with caplog.at_level("INFO", "tmask_cache"):
        assert [path.usable(agrees), path.usable(pytest.fail)] == [not note] * 2
    assert len(caplog.records) == bool(note) and note in caplog.text


def test_running_out_of_memory_is_no_verdict_and_is_tried_ever_less_often(caplog):
    path, checks = FastPath("Flying"), []

    def agrees():
        checks.append(True)
        if len(checks) < 4:
            raise RuntimeError("MPS backend out of memory")
        return True

    with caplog.at_level("INFO", "tmask_cache"):
        assert [path.usable(agrees) for _ in range(20)] == [False] * 7 + [True] * 13
    assert len(checks) == 4 and not caplog.records
