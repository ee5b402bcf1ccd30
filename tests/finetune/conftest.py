"""The small world with a pixel cache, and a backbone deep enough for an adapter to matter."""

import pytest

from tests import worlds


@pytest.fixture(scope="session")
def _with_pixels(tmp_path_factory):
    root = tmp_path_factory.mktemp("pixels")
    world = worlds.make_world(root / "world", str(worlds.tiny_backbone(root / "tiny", blocks=2)))
    world.extract(backbone=(world.backbone, "pixels"))
    return world


@pytest.fixture
def pixel_world(_with_pixels, tmp_path):
    return _with_pixels.copy(tmp_path / "world")
