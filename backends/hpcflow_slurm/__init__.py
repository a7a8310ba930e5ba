"""The Slurm backend."""


def __getattr__(name: str) -> type:
    """`Backend` is imported on first use, since reading a site file needs only `site_keys`."""
    if name != "Backend":
        raise AttributeError(name)
    from hpcflow_slurm.backend import SlurmBackend

    return SlurmBackend
