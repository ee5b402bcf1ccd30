"""Frozen models by name, with one file for each library."""
