"""A write that fails gives a clear message, loses nothing, and works when it is repeated."""

import resource
from contextlib import contextmanager

import pytest


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "command",
    [
        "train-probe --probe attn --epochs 1 --seed 1",
        "calibrate RUN --epochs 1 --rare-samples 4 --common-samples 4",
        "fit-threshold",
        "export pooled --out out.h5",
        "export embeddings RUN --out out.h5",
        "export predictions RUN --out out.parquet",
        "predict RUN data/front/s4.mp4 --out out.csv --overlay out.mp4",
    ],
)
def test_a_full_disk(world, monkeypatch, command):
    monkeypatch.chdir(world.root)
    words = command.replace("RUN", world.train(probe="linear", epochs=1).name).split()
    if "--epochs" not in words:
        world.json(*words)

    def contents():
        return {path: path.read_bytes() for path in world.root.rglob("*") if path.is_file()}

    before = contents()
    with files_limited_to(3000):
        result = world.cli(*words)
    assert result.exit_code == 1 and "Free some space" in result.stderr
    assert before.items() <= contents().items() and not list(world.root.rglob("*.partial"))
    world.json(*words)
    assert world.json("verify")["faults"] == []
