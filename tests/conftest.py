import os
from collections import Counter

import pytest
import torch
from hypothesis import settings

from tests import worlds
from tmask_cache.system.progress import log

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(
        report.longrepr[2].removeprefix("Skipped: ") for report in terminalreporter.stats.get("skipped", ())
    )
    for reason, count in reasons.items():
        terminalreporter.write_line(f"Skipped {count}: {reason}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        (pytest.fail if os.environ.get("TMASK_REQUIRE_GPU") else pytest.skip)("there is no CUDA device")


@pytest.fixture(autouse=True)
def _no_ambient_workspace(monkeypatch):
    monkeypatch.delenv("TMASK_WORKSPACE", raising=False)


@pytest.fixture(autouse=True)
def _own_backbone_notes(tmp_path_factory, monkeypatch):
    """`export model` writes in the user's cache folder. Moving all of that would hide models and fonts."""
    folder = tmp_path_factory.getbasetemp() / "backbone-notes"
    monkeypatch.setattr("tmask_cache.predict.backbone_names.notes_folder", lambda: folder)


@pytest.fixture(autouse=True)
def _notes_reach_caplog(monkeypatch):
    """The command line takes the logger over for the rest of its process."""
    monkeypatch.setattr(log, "propagate", True)
    monkeypatch.setattr(log, "handlers", [])


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    """The folder of a tiny DINOv2 with random weights."""
    return str(worlds.tiny_backbone(tmp_path_factory.mktemp("models") / "tiny"))


@pytest.fixture(scope="session")
def _extracted(tmp_path_factory, backbone):
    world = worlds.make_world(tmp_path_factory.mktemp("world"), backbone)
    world.extract()
    return world


@pytest.fixture
def world(_extracted, tmp_path):
    """A private copy of a small synthetic dataset, imported and extracted. See `worlds.World`."""
    return _extracted.copy(tmp_path / "world")


@pytest.fixture
def fresh_world(world):
    """The same, imported but not extracted."""
    return world.without_caches()
