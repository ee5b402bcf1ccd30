import json

import pytest


def test_training_and_evaluating_print_intervals_around_their_own_scores(world):
    trained = json.loads(world.cli("train-probe", "--probe", "linear", "--json").stdout)
    for options in (None, (), ("--view", "side"), ("--part", "val"), ("--centre",)):
        found = (
            trained if options is None else json.loads(world.cli("evaluate", trained["run"], *options, "--json").stdout)
        )
        scores = found.get("test") or found["centred_test"]
        assert set(found["intervals"]) == {scope for scope in ("trained_view", "cross_view") if scores[scope]}
        for scope, by_metric in found["intervals"].items():
            for metric, interval in by_metric.items():
                assert interval["value"] == pytest.approx(scores[scope][metric])
                assert 0 <= interval["low"] <= interval["value"] <= interval["high"] <= 100
    assert "95% intervals over" in world.cli("evaluate", trained["run"]).stdout
