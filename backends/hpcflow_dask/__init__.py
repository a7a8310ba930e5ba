"""The Dask backend. The head never imports Dask: only the cluster manager and other child processes do."""


def __getattr__(name: str) -> type:
    """`Backend` is imported on first use, since reading a site file needs only `site_keys`."""
    if name != "Backend":
        raise AttributeError(name)
    from hpcflow_dask.backend import DaskBackend

    return DaskBackend
