"""A synthetic cabin, and the whole pipeline run on it."""
