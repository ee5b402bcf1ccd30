from pathlib import Path

import pytest

from tmask_cache.runs.choice import choose_on_validation
from tmask_cache.runs.metrics import Scores
from tmask_cache.runs.record import Run


def chosen(setting, scores, clips, probe="tempo"):
    runs = [
        Run(
            folder=Path(str(value)),
            settings={"probe": probe, "lr": 1e-3, setting: value},
            classes=[],
            class_counts=[],
            manifest={},
            validation=Scores(balanced=score, top1=score, top5=100, clips=clips),
        )
        for value, score in scores.items()
    ]
    (run,) = choose_on_validation(runs)
    return run.settings[setting]


@pytest.mark.parametrize(
    ("setting", "scores", "clips", "expected"),
    [
        ("lr", {3e-4: 75, 1e-3: 67, 3e-3: 83}, 12, 1e-3),
        ("lr", {3e-4: 75, 1e-3: 67, 3e-3: 83}, 60, 3e-3),
        ("lr", {3e-4: 75, 1e-3: 50, 3e-3: 83}, 12, 3e-3),
        ("lr", {1e-3: 67, 3e-3: 67.1}, 100, 3e-3),
        ("lr", {1e-5: 75, 2e-3: 67}, 12, 2e-3),
        ("delta", {0.0: 75, 0.1: 67, 0.2: 70}, 12, 0.1),
        ("tau", {0.1: 70, 0.2: 75}, 12, 0.2),
    ],
)
def test_few_validation_clips_leave_the_default_unless_it_is_clearly_beaten(setting, scores, clips, expected):
    assert chosen(setting, scores, clips) == expected


def test_the_default_rate_is_the_probes_own():
    assert chosen("lr", {3e-4: 67, 1e-3: 75}, 12, probe="attn") == 3e-4
