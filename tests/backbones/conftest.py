import pytest

from tmask_cache.system.progress import log


@pytest.fixture
def notes(caplog):
    """A fast path that steps aside says so here."""
    caplog.set_level("INFO", log.name)
    return caplog
