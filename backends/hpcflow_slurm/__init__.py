"""The Slurm backend."""

from hpcflow_slurm.backend import SlurmBackend as Backend

__all__ = ["Backend"]
