import functools

import pytest

from tests.backbones.tiny import from_transformers
from tests.finetune.networks.tiny import CLASSES, tiny_clip
from tmask_cache.finetune.networks import i3d, methods, tsm
from tmask_cache.finetune.networks.catalogue import build_network, check_network


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """By family: a tiny model's folder, and the library's own model."""
    clip, dinov2 = tmp_path_factory.mktemp("clip"), tmp_path_factory.mktemp("dinov2")
    model = from_transformers(dinov2, "Dinov2WithRegistersModel", num_register_tokens=2)
    return {"clip": (str(clip), tiny_clip(clip)), "dinov2": (str(dinov2), model.requires_grad_(False))}


@pytest.fixture
def shallow(monkeypatch):
    """The networks that train whole, with few and narrow blocks."""
    monkeypatch.setitem(methods.SWINS, "swin-t", (32, (2, 2)))
    monkeypatch.setattr(tsm, "DEPTHS", (2, 1, 1, 1))
    monkeypatch.setattr(i3d, "MIXED", dict.fromkeys(("3b", "4b", "5b"), (8, 8, 16, 4, 8, 8)))


@pytest.fixture
def tiny(libraries, shallow):
    """Builds "method" or "method family"."""

    def build(name, frames=4, size=32, classes=CLASSES):
        method, _, family = name.partition(" ")
        if methods.METHODS[method].frozen:
            start = _adapter_start(method, libraries[family or "clip"][0], frames, size)
        else:
            start = check_network(method, methods.METHODS[method].backbones[-1], "random", frames, size)
        build.start = start
        return build_network(start, classes)

    return build


@functools.cache
def _adapter_start(method, folder, frames, size):
    return check_network(method, folder, None, frames, size)
