"""Models that read pixels, and their training."""
