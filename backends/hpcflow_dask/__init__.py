"""The Dask backend. The head never imports Dask: only the cluster manager and other child processes do."""

from hpcflow_dask.backend import DaskBackend as Backend

__all__ = ["Backend"]
