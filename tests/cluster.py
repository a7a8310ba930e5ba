"""Fixtures that start the real Slurm test cluster."""
