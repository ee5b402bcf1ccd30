"""Run records and metrics."""
