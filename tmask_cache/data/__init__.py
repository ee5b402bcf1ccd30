"""Choosing clips, and turning them into batches."""
