"""Benchmarks, with the textbook forms that are both their baselines and the tests' oracles."""
