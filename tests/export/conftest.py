import pytest


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    """`export model` notes a local backbone's folder there."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache-home"))
