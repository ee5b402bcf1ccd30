"""One job on several processes or Slurm jobs."""
