"""The Dask backend. Only the keeper and the probe, each a process of its own, import Dask."""

from hpcflow_dask.backend import DaskBackend as Backend

__all__ = ["Backend"]
