import itertools

import pytest

from tmask_cache.system.prefetch import prefetched


@pytest.mark.parametrize("threads", [0, 1, 4])
def test_results_come_in_order_and_only_a_few_ahead(threads):
    source = itertools.count()
    found = list(itertools.islice(prefetched(lambda number: -number, source, threads), 5))
    assert found == [(number, -number) for number in range(5)] and next(source) == 5 + threads


def test_an_error_surfaces_at_its_item():
    results = prefetched(lambda number: 1 / number, [1, 0, 2], 2)
    assert next(results) == (1, 1)
    with pytest.raises(ZeroDivisionError):
        next(results)
