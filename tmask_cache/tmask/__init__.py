"""T-Mask: distances between frames, their threshold, and masks."""
