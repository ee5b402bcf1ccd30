"""Labelling a new video with a trained probe."""
