import pytest

from tmask_cache.system.fast_path import FastPath


@pytest.mark.parametrize(("agrees", "note"), [(lambda: True, ""), (lambda: False, "differs"), (lambda: 1 / 0, "Zero")])
def test_the_first_check_decides_and_a_failure_is_noted_once(caplog, agrees, note):
    path = FastPath("Flying")
    with caplog.at_level("INFO", "tmask_cache"):
        assert [path.usable(agrees), path.usable(pytest.fail)] == [not note] * 2
    assert len(caplog.records) == bool(note) and note in caplog.text
