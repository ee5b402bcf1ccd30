"""TransDARC: calibrating clip embeddings towards the common classes, and its head."""
