"""Stage two: batches, training, evaluation and sweeps."""
