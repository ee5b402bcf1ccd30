"""Settings for spreading work over several devices or a Slurm cluster."""

from tmask_cache.settings import Compute


class Cluster(Compute):
    """Where work runs, with several workers."""
